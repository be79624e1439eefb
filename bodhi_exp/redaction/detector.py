"""Redaction by an object detector."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from bodhi_exp.backbones.base import DetectionHead
from bodhi_exp.backbones.detr import Detr
from bodhi_exp.backbones.extractor import identity_of
from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.concepts import concept_list, plain, require_known
from bodhi_exp.core.constraints import Fraction
from bodhi_exp.core.identity import digest, name_of
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.redaction.base import Redaction


@dataclass(frozen=True, kw_only=True)
class Detector(Redaction):
    """Blanks the boxes in which a detector sees any of `concepts`.

    Args:
        model: A backbone with a detection head: DETR or YOLO.
        threshold: The least confidence that counts. A miss costs more than a false alarm, so it is low.
    """

    model: Any = field(default_factory=Detr)
    concepts: str | Sequence[str] = ("person",)
    threshold: Fraction = 0.1
    margin: float = 0.03

    def conditions(self) -> list[tuple[object, str]]:
        problem = f"redaction.model is a {name_of(self.model)}, which detects nothing: give detr or yolo."
        return [(isinstance(self.model, DetectionHead), problem)]

    def fingerprint(self) -> str:
        """Return a digest of the detector's weights, for cache keys."""
        return str(self.model.fingerprint())

    @cached_property
    def _columns(self) -> list[int]:
        names, labels = concept_list(self.concepts), self.model.labels()
        require_known(names, labels, "The detector", " Set redaction.concepts to what it should blank.")
        return [index for index, label in enumerate(labels) if plain(label) in names]

    @cached_property
    def _identity(self) -> str:
        return identity_of(self.model)

    def check(self, photos: Sequence[Photo]) -> None:
        """Raise if the detector has no class for one of the concepts."""
        self._columns  # noqa: B018

    def find(self, picture: Picture, cache: Cache) -> Tensor:
        def detect() -> Entry:
            (features,) = self.model.encode([picture.load()])
            return {name: features.extras[name] for name in ("boxes", "confidences")}

        found = cache.fetch("detections", digest(self._identity, picture.content), detect)
        # A sum, since a detector that cannot decide between two of the concepts has still seen one.
        return found["boxes"][found["confidences"][:, self._columns].sum(dim=1) >= self.threshold]
