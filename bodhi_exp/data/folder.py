"""A folder of the user's own pictures."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.data.images import SUFFIXES, Page, Source, pages_of, scan_images
from bodhi_exp.data.photos import Photo, PhotoSource


def _pictures(root: str, setting: str) -> tuple[dict[str, Path], int]:
    found, others = scan_images(existing_folder(root, setting))
    require((found, f"{setting}={root} holds no picture ({', '.join(sorted(SUFFIXES))})."))
    return found, others


def photos_below(root: str, setting: str) -> list[Photo]:
    """Return a photograph for each picture file below a folder, sorted by path. An error names `setting`."""
    return [Photo(name, path) for name, path in _pictures(root, setting)[0].items()]


@dataclass(frozen=True, kw_only=True)
class Folder(PhotoSource):
    """Every picture below `root`, subfolders included. Each page of a stack is one, named like "scan.tif#2"."""

    root: str

    @cached_property
    def _scan(self) -> tuple[dict[str, Path], int]:
        return _pictures(self.root, "dataset.root")

    def listing(self) -> list[Photo]:
        return [
            self._photo(f"{name}#{number}" if isinstance(page, Page) else name, page)
            for name, path in self._scan[0].items()
            for number, page in enumerate(pages_of(path), start=1)
        ]

    def _photo(self, name: str, source: Source) -> Photo:
        return Photo(name, source, max_pixels=self.max_pixels)

    def counts(self) -> dict[str, int]:
        return {**super().counts(), "files_left_out": self._scan[1]}
