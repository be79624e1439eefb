"""A folder of the user's own pictures."""

from dataclasses import dataclass

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.data.images import SUFFIXES, find_images
from bodhi_exp.data.photos import Photo, PhotoSource


@dataclass(frozen=True, kw_only=True)
class Folder(PhotoSource):
    """Every picture below `root`, subfolders included."""

    root: str

    def listing(self) -> list[Photo]:
        found = find_images(existing_folder(self.root, "dataset.root"))
        require((found, f"dataset.root={self.root} holds no picture ({', '.join(sorted(SUFFIXES))})."))
        return [Photo(name, path, max_pixels=self.max_pixels) for name, path in found.items()]
