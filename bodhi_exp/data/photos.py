"""Photographs, and the options that every source of them shares."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image
from pydantic import AfterValidator, Field

from bodhi_exp.core.constraints import Checked, Count, CountOrZero
from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.identity import digest, file_digest
from bodhi_exp.core.progress import track, warn_once
from bodhi_exp.core.streams import stream
from bodhi_exp.data.decoders import Samples, as_samples
from bodhi_exp.data.images import (
    MAX_PIXELS,
    OversizedImageError,
    Source,
    StackPage,
    UnreadableImageError,
    open_header,
    open_picture,
    pages_of,
    read_image,
    upright_size,
)
from bodhi_exp.data.parquet import ImageCell
from bodhi_exp.data.regions import Annotation
from bodhi_exp.data.scales import Extent, Scale, measured, range_in_use, storage

ADD_ANNOTATIONS = "add plant=code, give a data set that is annotated with them, or change concepts"
_DARK = 1 / 8  # of the range, for the brightest pixel of a typical picture


def _black_and_white(values: Sequence[float]) -> Sequence[float]:
    if len(values) != 2 or values[0] >= values[1]:
        raise ValueError
    return values


ValueRange = Annotated[
    Literal["each"] | Annotated[Sequence[float], AfterValidator(_black_and_white)] | None,
    Field(description="be a range from black to white, as [0,4095], or each"),
]


def source_digest(source: Source) -> str:
    """Return a fingerprint of a picture's file and, in a stack, of its place."""
    if isinstance(source, StackPage):
        return digest(file_digest(source.path), source.index)
    if isinstance(source, ImageCell):
        return source.digest
    return xxhash.xxh3_128_hexdigest(source) if isinstance(source, bytes) else file_digest(source)


@dataclass(frozen=True)
class Photo:
    """A picture that is read on demand, from a file, a page of one, a cell of a table or bytes.

    Args:
        scale: If it has more than 8 bits, the values of black and white in its data set.
        in_dataset: Whether the `dataset` settings apply to it, so that its errors may advise them.
    """

    name: str
    source: Source
    annotation: Annotation | None = None
    max_pixels: int = MAX_PIXELS
    scale: Scale | None = field(default=None, kw_only=True)
    in_dataset: bool = field(default=True, kw_only=True, compare=False)

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Add to an error the setting that a data set has for it. A Python caller has no such setting."""
        try:
            yield
        except (UnreadableImageError, OversizedImageError) as error:
            if not self.in_dataset:
                raise
            too_large = isinstance(error, OversizedImageError)
            advice = "raise dataset.max_pixels" if too_large else "set dataset.skip_unreadable=true"
            raise type(error)(f"{error} Or {advice}.") from None

    def load(self) -> Image.Image:
        """Return the picture upright and in 8-bit RGB."""
        with self._advising():
            return read_image(self.source, self.max_pixels, self.scale)

    def upright_size(self) -> tuple[int, int]:
        """Return the width and height that `load` would give, from the header where possible."""
        with self._advising():
            return upright_size(self.source, self.max_pixels)

    def is_deep(self) -> bool:
        """Tell from its header whether it has more than 8 bits. One that cannot be opened has not."""
        if isinstance(self.source, Path) and self.source.suffix.lower() in (".jpg", ".jpeg"):
            return False
        with (
            suppress(UnreadableImageError, OversizedImageError),
            open_header(self.source, self.max_pixels) as opened,
        ):
            return opened.deep
        return False

    def stored_samples(self) -> Samples | None:
        """Return its values as they are stored, if it has more than 8 bits and can be read."""
        if not self.is_deep():
            return None
        with (
            suppress(UnreadableImageError, OversizedImageError),
            open_picture(self.source, self.max_pixels) as opened,
        ):
            decoded = as_samples(opened.decode())
            return decoded if isinstance(decoded, Samples) else None
        return None

    @property
    def original(self) -> "Photo":
        """The photograph before anything was planted in it."""
        return self

    def mask(self, concepts: Sequence[str]) -> NDArray[np.bool_] | None:
        """Return the annotated pixels of the concepts, or None where nobody looked for them."""
        return self.annotation.mask(concepts) if self.annotation else None

    @cached_property
    def digest(self) -> str:
        """A fingerprint of the file's content, and of any scale on which it is read."""
        stored = source_digest(self.source)
        return digest(stored, vars(self.scale)) if self.scale else stored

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


def judged_scale(photos: Sequence[Photo]) -> Scale:
    """Return the scale that some photographs' values need. This decodes those of more than 8 bits."""
    found = defaultdict[str, list[tuple[str, Extent]]](list)
    for photo in track(photos, "Finding the range of values", len(photos)):
        samples = photo.stored_samples()
        if samples is not None and (kind := storage(samples)):
            found[kind].append((photo.name, Extent.of(measured(samples)[..., :3])))
    ranges = {}
    for kind, named in found.items():
        low, white = ranges[kind] = range_in_use([extent for _, extent in named])
        if median(extent.peak for _, extent in named) - low < _DARK * (white - low):
            brightest, extent = max(named, key=lambda pair: pair[1].peak)
            warn_once(
                f"Most pictures are nearly black on the scale of {low:g} to {white:g}, which {brightest} needs "
                f"for its value of {extent.peak:g}. That can hide a leak: leave it out, or state the range."
            )
    return Scale(**ranges)


@dataclass(frozen=True)
class SharedScale:
    """Puts a data set's pictures of more than 8 bits on one scale, which is judged when the first is met.

    Args:
        listing: Returns the whole data set, so that the scale does not depend on a limit, a fold or a split.
    """

    listing: Callable[[], Sequence[Photo]]
    value_range: ValueRange = None

    @cached_property
    def _scale(self) -> Scale | None:
        if isinstance(self.value_range, str):
            return None
        if self.value_range is not None:
            return Scale(stated=(float(self.value_range[0]), float(self.value_range[1])))
        scale = judged_scale(self.listing())
        if scale == Scale():
            return None
        warn_once(f"Pictures of more than 8 bits are read on one scale, with black to white at {scale}.")
        return scale

    def __call__(self, photo: Photo) -> Photo:
        return replace(photo, scale=self._scale) if photo.is_deep() and self._scale else photo


def require_deep(value_range: ValueRange, photos: Iterable[Photo]) -> None:
    """Raise if a range is set, and none of the photographs has a use for it."""
    problem = "dataset.value_range is for pictures of more than 8 bits, and there are none: remove it."
    require((value_range is None or any(photo.is_deep() for photo in photos), problem))


def on_one_scale(photos: Sequence[Photo]) -> list[Photo]:
    """Return the photographs, with those of more than 8 bits on the scale that they need together."""
    return list(map(SharedScale(lambda: photos), photos))


def scale_metrics(photos: Iterable[Photo]) -> dict[str, str]:
    """Return the metric `value_range`, if any of the photographs is read on a shared scale."""
    scales = {str(photo.original.scale) for photo in photos if photo.original.scale}
    return {"value_range": "; ".join(sorted(scales))} if scales else {}


def require_annotated(photos: Sequence[Photo], concepts: Sequence[str], setting: str) -> None:
    """Raise unless every photograph was searched for all of the concepts."""
    bare = {p.name for p in photos if not p.annotation or not p.annotation.covers(concepts)}
    problem = f"{setting} needs the regions of {', '.join(concepts)}, and {len(bare)} images have none"
    require((not bare, f"{problem}: {ADD_ANNOTATIONS}."))


@dataclass(frozen=True, kw_only=True)
class PhotoSource(Checked, ABC):
    """A data set of photographs. A subclass lists them; this class selects and checks them.

    Args:
        limit: Use at most this many images.
        folds: Deal the images into this many fixed, disjoint subsets.
        fold: The subset to use, counted from 0.
        skip_unreadable: Skip and count missing or damaged images in place of stopping.
        max_pixels: Refuse larger images.
        value_range: The values of black and white in pictures of more than 8 bits. By default they are judged
            from the whole data set, and with "each" from each picture alone.
    """

    limit: Count | None = None
    folds: Count = 1
    fold: CountOrZero = 0
    skip_unreadable: bool = False
    max_pixels: Count = MAX_PIXELS
    value_range: ValueRange = None

    def conditions(self) -> list[tuple[object, str]]:
        return [(self.fold < self.folds, f"fold={self.fold} must be from 0 to folds - 1.")]

    @abstractmethod
    def listing(self) -> Sequence[Photo]:
        """Return every photograph, in a stable order."""

    def check_concepts(self, concepts: Sequence[str]) -> None:
        """Raise if the data set has a fixed list of labels that lacks one of the concepts."""

    def counts(self) -> dict[str, int]:
        """Return what was skipped or repaired, for the run's metrics."""
        files = [photo.source for photo in self.photos() if isinstance(photo.source, Path)]
        paged = [file for file in files if file.suffix.lower() not in (".jpg", ".jpeg")]
        unread = sum(len(pages_of(file, animations=True)) - 1 for file in paged)
        return {"images_skipped": self._selection[1], "pages_left_out": unread}

    def photos(self) -> list[Photo]:
        """Return the photographs in the chosen fold and within the limit, with their headers checked."""
        return self._selection[0]

    def fingerprint(self) -> str:
        """Return a digest of the chosen photographs' names, files and annotated regions."""
        return self._fingerprint

    def _limited(self, indices: Sequence[int]) -> Sequence[int]:
        return indices[: self.limit]

    def _check_range_used(self, photos: Sequence[Photo]) -> None:
        require_deep(self.value_range, photos)

    @cached_property
    def _selection(self) -> tuple[list[Photo], int]:
        listed = self.listing()
        dealt = stream(0, "folds").permutation(len(listed))[self.fold :: self.folds]
        readable, skipped, scaled = [], [], SharedScale(lambda: listed, self.value_range)
        for photo in (listed[index] for index in self._limited(sorted(dealt))):
            try:
                photo.check_header()
                if self.skip_unreadable:
                    photo.load()
                readable.append(scaled(photo))
            except UnreadableImageError:
                if not self.skip_unreadable:
                    raise
                skipped.append(photo.name)
        require((readable, "The data set has no readable image: check dataset.root and dataset.folds."))
        self._check_range_used(readable)
        if skipped:
            warn_once(f"Unreadable images are skipped: {some(skipped)}.")
        return readable, len(skipped)

    @cached_property
    def _fingerprint(self) -> str:
        return digest(
            [(p.name, p.digest, p.annotation and repr(p.annotation.regions)) for p in self.photos()]
        )
