"""A folder of the user's own pictures."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bodhi_exp.core.errors import require, some
from bodhi_exp.core.files import existing_folder
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.images import SUFFIXES, StackPage, pages_of, scan_images
from bodhi_exp.data.label_pictures import label_pictures
from bodhi_exp.data.photos import Photo, PhotoSource, on_one_scale


@dataclass(frozen=True)
class _Scan:
    """The pictures below a folder by relative name, and how many other files and masks were left out."""

    pictures: dict[str, Path]
    others: int
    masks: int

    @classmethod
    def of(cls, root: str, setting: str) -> "_Scan":
        found, others = scan_images(existing_folder(root, setting))
        masks = label_pictures(found)
        if masks:
            advice = "To use them as pictures, give their own folder."
            warn_once(f"In {root}, masks and label pictures are left out: {some(masks, 3)}. {advice}")
        for name in masks:
            del found[name]
        require((found, f"{setting}={root} holds no picture ({', '.join(sorted(SUFFIXES))})."))
        return cls(found, others, len(masks))


def photos_below(root: str, setting: str) -> list[Photo]:
    """Return a photograph for each picture file below a folder, sorted by path. An error names `setting`."""
    pictures = _Scan.of(root, setting).pictures
    return on_one_scale([Photo(name, path, in_dataset=False) for name, path in pictures.items()])


@dataclass(frozen=True, kw_only=True)
class Folder(PhotoSource):
    """Every picture below `root`, subfolders included. Each page of a stack is one, named like "scan.tif#2"."""

    root: str

    @cached_property
    def _scan(self) -> _Scan:
        return _Scan.of(self.root, "dataset.root")

    def listing(self) -> list[Photo]:
        photos = []
        for name, path in self._scan.pictures.items():
            for number, page in enumerate(pages_of(path), start=1):
                page_name = f"{name}#{number}" if isinstance(page, StackPage) else name
                photos.append(Photo(page_name, page, max_pixels=self.max_pixels))
        return photos

    def counts(self) -> dict[str, int]:
        counts = {**super().counts(), "files_left_out": self._scan.others}
        if self._scan.masks:
            counts["masks_left_out"] = self._scan.masks
        return counts
