"""Photographs, and the options that every source of them shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.core.errors import InputError, at_least, require, some
from bodhi_exp.core.identity import digest, file_digest
from bodhi_exp.core.progress import warn_once
from bodhi_exp.core.streams import stream
from bodhi_exp.data.images import (
    MAX_PIXELS,
    Page,
    Source,
    UnreadableImageError,
    load_image,
    page_count,
    upright_size,
)
from bodhi_exp.data.regions import Annotation

ADD_ANNOTATIONS = "add plant=code, give a data set that is annotated with them, or change concepts"


def source_digest(source: Source) -> str:
    """Return a fingerprint of a picture's file and, in a stack, of its place."""
    if isinstance(source, Page):
        return digest(file_digest(source.path), source.index)
    return xxhash.xxh3_128_hexdigest(source) if isinstance(source, bytes) else file_digest(source)


@dataclass(frozen=True)
class Photo:
    """A picture that is read on demand, from a file, a page of one or the bytes of one."""

    name: str
    source: Source
    annotation: Annotation | None = None
    max_pixels: int = MAX_PIXELS

    def load(self) -> Image.Image:
        """Return the picture upright and in 8-bit RGB."""
        return load_image(self.source, max_pixels=self.max_pixels)

    def upright_size(self) -> tuple[int, int]:
        """Return the width and height that `load` would give, from the header where possible."""
        return upright_size(self.source, self.max_pixels)

    @property
    def original(self) -> "Photo":
        """The photograph before anything was planted in it."""
        return self

    def mask(self, concepts: Sequence[str]) -> NDArray[np.bool_] | None:
        """Return the annotated pixels of the concepts, or None where nobody looked for them."""
        return self.annotation.mask(concepts) if self.annotation else None

    @cached_property
    def digest(self) -> str:
        """A fingerprint of the file's content."""
        return source_digest(self.source)

    def check_header(self) -> None:
        """Raise if the file is missing, too large, or not the size that its annotation describes."""
        width, height = self.upright_size()
        if self.annotation and (width, height) != (self.annotation.width, self.annotation.height):
            raise InputError(
                f"{self.name} is {width} x {height} when upright, but is annotated as "
                f"{self.annotation.width} x {self.annotation.height}: correct its size or its EXIF rotation."
            )


@dataclass(frozen=True)
class LazyPhotos(Sequence[Photo]):
    """A listing that makes each photograph from its name, only when it is taken."""

    names: Sequence[str]
    make: Callable[[str], Photo]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        names = self.names[index]
        return LazyPhotos(names, self.make) if isinstance(index, slice) else self.make(names)


def require_annotated(photos: Sequence[Photo], concepts: Sequence[str], setting: str) -> None:
    """Raise unless every photograph was searched for all of the concepts."""
    bare = {p.name for p in photos if not p.annotation or not p.annotation.covers(concepts)}
    problem = f"{setting} needs the regions of {', '.join(concepts)}, and {len(bare)} images have none"
    require((not bare, f"{problem}: {ADD_ANNOTATIONS}."))


@dataclass(frozen=True, kw_only=True)
class PhotoSource(ABC):
    """A data set of photographs. A subclass lists them; this class selects and checks them.

    Args:
        limit: Use at most this many images.
        folds: Deal the images into this many fixed, disjoint subsets.
        fold: The subset to use, counted from 0.
        skip_unreadable: Skip and count missing or damaged images in place of stopping.
        max_pixels: Refuse larger images.
    """

    limit: int | None = None
    folds: int = 1
    fold: int = 0
    skip_unreadable: bool = False
    max_pixels: int = MAX_PIXELS

    def __post_init__(self) -> None:
        require(
            at_least("dataset.limit", 1 if self.limit is None else self.limit, 1),
            at_least("dataset.folds", self.folds, 1),
            (0 <= self.fold < max(self.folds, 1), f"dataset.fold={self.fold} must be from 0 to folds - 1."),
            at_least("dataset.max_pixels", self.max_pixels, 1),
        )

    @abstractmethod
    def listing(self) -> Sequence[Photo]:
        """Return every photograph, in a stable order."""

    def check_concepts(self, concepts: Sequence[str]) -> None:  # noqa: B027
        """Raise if the data set has a fixed list of labels that lacks one of the concepts."""

    def counts(self) -> dict[str, int]:
        """Return what was skipped or repaired, for the run's metrics."""
        files = [photo.source for photo in self.photos() if isinstance(photo.source, Path)]
        unread = sum(page_count(file) - 1 for file in files if file.suffix.lower() not in (".jpg", ".jpeg"))
        return {"images_skipped": self._selection[1], "pages_left_out": unread}

    def photos(self) -> list[Photo]:
        """Return the photographs in the chosen fold and within the limit, with their headers checked."""
        return self._selection[0]

    def fingerprint(self) -> str:
        """Return a digest of the chosen photographs' names, files and annotated regions."""
        return self._fingerprint

    def _limited(self, indices: Sequence[int]) -> Sequence[int]:
        return indices[: self.limit]

    @cached_property
    def _selection(self) -> tuple[list[Photo], int]:
        listed = self.listing()
        dealt = stream(0, "folds").permutation(len(listed))[self.fold :: self.folds]
        readable, skipped = [], []
        for photo in (listed[index] for index in self._limited(sorted(dealt))):
            try:
                photo.check_header()
                if self.skip_unreadable:
                    photo.load()
                readable.append(photo)
            except UnreadableImageError:
                if not self.skip_unreadable:
                    raise
                skipped.append(photo.name)
        require((readable, "The data set has no readable image: check dataset.root and dataset.folds."))
        if skipped:
            warn_once(f"Unreadable images are skipped: {some(skipped)}.")
        return readable, len(skipped)

    @cached_property
    def _fingerprint(self) -> str:
        return digest(
            [(p.name, p.digest, p.annotation and repr(p.annotation.regions)) for p in self.photos()]
        )
