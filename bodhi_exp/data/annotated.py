"""What the COCO and YOLO readers share: a split, its images, and the objects that are outlined in them.

A relative `annotations` or `images` is tried from the current folder, and then from the root.
"""

import re
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from bodhi_exp.core.concepts import require_known
from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.files import existing_folder, is_junk
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.photos import Photo, PhotoSource

_USUAL_SPLITS = ("val2017", r"val(id|idation)?", ".*")  # in order of preference


def matching_files(root: Path, pattern: str) -> list[Path]:
    """Return the files below a folder that match a pattern, but for those that an archiver or a system added."""
    return [
        path for path in sorted(root.glob(pattern)) if not any(map(is_junk, path.relative_to(root).parts))
    ]


@dataclass(frozen=True, kw_only=True)
class AnnotatedSource(PhotoSource):
    """A data set below `root`, in one of the layouts that annotation tools export.

    Args:
        split: By default the validation split, or the only one.
        annotations, images: Where they are, if they are not found. A relative path may start at `root`.
        regions: Take "masks" or "boxes" as the ground truth, or "none" to ignore the annotations.
        encoding: That of the annotations' text, if it is not UTF-8.
        max_file_gb: Refuse a larger annotation file.
    """

    root: str
    split: str | None = None
    annotations: str | None = None
    images: str | None = None
    regions: Literal["masks", "boxes", "none"] = "masks"
    encoding: str | None = None
    max_file_gb: float = 2.0

    @abstractmethod
    def splits(self) -> Collection[str]:
        """Return the names of the splits below `root`."""

    @abstractmethod
    def _concepts(self) -> Collection[str]:
        """Return every name that can be a concept."""

    @property
    @abstractmethod
    def _unlisted(self) -> list[str]:
        """The pictures that lie among the split's own, and are no part of it."""

    def photos(self) -> list[Photo]:
        photos = super().photos()
        if self._unlisted:  # never an error: a file may describe a subset on purpose
            warn_once(f"Pictures that this split does not list are left out: {some(self._unlisted, 3)}.")
        return photos

    def check_concepts(self, concepts: Sequence[str]) -> None:
        if self.regions != "none":
            remedy = " To audit it without ground truth, set dataset.regions=none."
            require_known(concepts, self._concepts(), f"This {type(self).__name__.upper()} data set", remedy)

    def counts(self) -> dict[str, int]:
        annotations = [photo.annotation for photo in self.photos() if photo.annotation]
        regions = [region for annotation in annotations for region in annotation.regions]
        boxes = sum(region.outline is None for region in regions) if self.regions == "masks" else 0
        return {**super().counts(), "images_unlisted": len(self._unlisted), "box_fallbacks": boxes}

    @cached_property
    def _root(self) -> Path:
        return existing_folder(self.root, "dataset.root")

    def _located(self, setting: str, value: str, kind: Literal["file", "folder"]) -> Path:
        for path in (Path(value).expanduser(), self._root / value):
            if path.is_file() if kind == "file" else path.is_dir():
                return path
        raise InputError(
            f"dataset.{setting}={value} is not a {kind}, here or in {self._root}: check the path."
        )

    def _chosen(self, splits: Collection[str]) -> str:
        advice = f"Set dataset.split to {some(sorted(splits), 12).replace(', ', ' or ')}."
        if self.split is not None:
            require((self.split in splits, f"{self._root} has no split '{self.split}'. {advice}"))
            return self.split
        for pattern in _USUAL_SPLITS:
            matches = [name for name in splits if re.fullmatch(pattern, name, re.IGNORECASE)]
            if len(matches) == 1:
                return matches[0]
        raise InputError(f"{self._root} has several splits. {advice}")
