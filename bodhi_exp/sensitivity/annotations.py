"""Scores from a data set's own masks or boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import coverage
from bodhi_exp.data.photos import Photo
from bodhi_exp.sensitivity.base import Subject


def annotated_mask(photo: Photo, concepts: Sequence[str], setting: str) -> NDArray[np.bool_]:
    """Return the concepts' pixels, shape (height, width). Without annotations, raise and blame `setting`."""
    if (mask := photo.mask(concepts)) is None:
        advice = "use dataset=coco, yolo or mot"
        raise InputError(f"{setting} needs {photo.name} to be annotated for {', '.join(concepts)}: {advice}.")
    return mask


@dataclass(frozen=True)
class Annotations:
    """Sensitivity scores from the data set's own annotations of the concepts."""

    def score(self, subject: Subject, concepts: Sequence[str]) -> list[Tensor]:
        """Return the share of each cell that the annotations cover: one tensor (cells,) per layer."""
        mask = annotated_mask(subject.photo, concepts, "sensitivity=annotations")
        return [coverage(mask, layer.grid).clamp(0, 1) for layer in subject.features.layers]
