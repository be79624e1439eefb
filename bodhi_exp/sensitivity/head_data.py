"""Labelled images for the sensitivity head. An image without a label is left out: it is not a negative."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from bodhi_exp.core.concepts import plain, require_known
from bodhi_exp.core.constraints import Checked, at_least
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import stream
from bodhi_exp.data.annotated import AnnotatedSource
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.images import MAX_PIXELS, UnreadableImageError
from bodhi_exp.data.photos import Photo, on_one_scale
from bodhi_exp.data.sample import Sample
from bodhi_exp.data.yolo import Yolo


@dataclass(frozen=True)
class Labelled:
    """A photograph, and whether it shows any of the sensitive concepts."""

    photo: Photo
    sensitive: bool


@contextmanager
def _own_settings() -> Iterator[None]:
    """The image readers name their settings `dataset.*`, which here would mislead."""
    try:
        yield
    except InputError as error:
        message = str(error).partition(" To audit it")[0]
        raise InputError(message.replace("dataset.", "sensitivity_data.")) from None


def _from_annotations(photos: Sequence[Photo], concepts: Sequence[str]) -> list[Labelled]:
    return [
        Labelled(photo, any(region.is_any(concepts) for region in photo.annotation.regions))
        for photo in photos
        if photo.annotation
    ]


@dataclass(frozen=True, kw_only=True)
class SensitivityData(Checked, ABC):
    """A source of labelled images.

    Args:
        limit: Use at most this many images, drawn at random, for training and as many for validation.
    """

    limit: Annotated[int, at_least(2)] | None = 2000
    skip_unreadable: bool = False
    max_pixels: int = MAX_PIXELS

    @abstractmethod
    def _training(self, concepts: Sequence[str]) -> list[Labelled]: ...

    def _validation(self, concepts: Sequence[str]) -> list[Labelled]:
        return []

    def read(self, concepts: Sequence[str]) -> tuple[list[Labelled], list[Labelled], int]:
        """Return the images for training, those for validation, and the number that were unreadable."""
        with _own_settings():
            parts = [self._drawn(self._training(concepts)), self._drawn(self._validation(concepts))]
            training, validation = (
                [image for image in part if self._is_readable(image.photo)] for part in parts
            )
        return training, validation, sum(map(len, parts)) - len(training) - len(validation)

    def _drawn(self, images: Sequence[Labelled]) -> list[Labelled]:
        return [
            images[i] for i in sorted(stream(0, "sensitivity_data").permutation(len(images))[: self.limit])
        ]

    def _is_readable(self, photo: Photo) -> bool:
        try:
            photo.check_header()
            photo.load()
        except UnreadableImageError:
            if not self.skip_unreadable:
                raise
            return False
        return True


@dataclass(frozen=True, kw_only=True)
class CocoLabels(SensitivityData):
    """Labelled images from COCO instance annotations, or without a `root` the built-in photographs.

    Args:
        validation: The split on which patch AUROC is measured, or None.
    """

    root: str | None = None
    split: str = "train2017"
    validation: str | None = "val2017"
    encoding: str | None = None
    max_file_gb: float = 2.0

    reader: ClassVar[type[AnnotatedSource]] = Coco

    def _source(self, root: str, split: str) -> AnnotatedSource:
        limits: dict[str, Any] = {"max_pixels": self.max_pixels, "max_file_gb": self.max_file_gb}
        return self.reader(root=root, split=split, encoding=self.encoding, **limits)

    def _training(self, concepts: Sequence[str]) -> list[Labelled]:
        if self.root is None:
            require_known(concepts, ["person"], "The built-in sample", " Set sensitivity_data.root.")
            return _from_annotations(Sample().listing(), concepts)
        return self._split(self.root, self.split, concepts)

    def _validation(self, concepts: Sequence[str]) -> list[Labelled]:
        if self.root is None or self.validation is None:
            return []
        try:
            return self._split(self.root, self.validation, concepts)
        except InputError as error:
            remedy = "\nTo train without validation, set sensitivity_data.validation=null."
            raise InputError(str(error).replace("dataset.split", "dataset.validation") + remedy) from None

    def _split(self, root: str, split: str, concepts: Sequence[str]) -> list[Labelled]:
        source = self._source(root, split)
        source.check_concepts(concepts)
        # An image with no annotation at all may never have been labelled.
        return _from_annotations(
            [p for p in on_one_scale(source.listing()) if p.annotation and p.annotation.regions], concepts
        )

    def fingerprint(self) -> str:
        """Return a digest of both splits' images and annotations."""
        splits = [split for split in (self.split, self.validation) if split and self.root]
        with _own_settings():
            photos = [photo for split in splits for photo in self._source(self.root or "", split).listing()]
        return digest(
            [(_stamp(photo), photo.annotation and repr(photo.annotation.regions)) for photo in photos]
        )


@dataclass(frozen=True, kw_only=True)
class YoloLabels(CocoLabels):
    """Labelled images from a data set in YOLO's format."""

    split: str = "train"
    validation: str | None = "val"

    reader = Yolo


@dataclass(frozen=True, kw_only=True)
class FolderLabels(SensitivityData):
    """Labelled images from one folder per label below `root`. Those named in `concepts` are sensitive."""

    root: str

    def _training(self, concepts: Sequence[str]) -> list[Labelled]:
        photos = on_one_scale(Folder(root=self.root, max_pixels=self.max_pixels).listing())
        labelled = [(plain(photo.name.partition("/")[0]), photo) for photo in photos if "/" in photo.name]
        if not labelled:
            raise InputError(
                f"sensitivity_data.root={self.root} has no label folders, such as person/ and other/."
            )
        require_known(concepts, {label for label, _ in labelled}, f"The folder {self.root}")
        # A picture that is filed under two labels is sensitive if either is.
        sensitive = {photo.digest for label, photo in labelled if label in concepts}
        distinct = {photo.digest: photo for _, photo in labelled}
        return [Labelled(photo, content in sensitive) for content, photo in distinct.items()]

    def fingerprint(self) -> str:
        """Return a digest of the images' content and paths, which hold their labels."""
        with _own_settings():
            return digest([_stamp(photo) for photo in Folder(root=self.root).listing()])


def _stamp(photo: Photo) -> tuple[str, str | None]:
    present = not isinstance(photo.source, Path) or photo.source.is_file()
    return photo.name, photo.digest if present else None
