"""Pictures before and after the user's own pipeline perturbed them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.core.identity import digest, file_digest
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.images import find_images, load_image, upright_size
from bodhi_exp.data.photos import Photo


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


@dataclass(frozen=True, kw_only=True)
class ImagePairs(Folder):
    """Clean pictures below `root`, paired with others by their paths without the suffix.

    Args:
        observed: The folder of perturbed pictures. Save them losslessly.
        masks: A folder of pictures that are bright where noise is declared. Without it, every pixel is.
    """

    observed: str
    masks: str | None = None

    @cached_property
    def _partners(self) -> dict[tuple[str, str], Path]:
        partners = {}
        for role, folder in (("observed", self.observed), ("masks", self.masks)):
            if folder is None:
                continue
            found: dict[str, list[Path]] = {}
            for name, path in find_images(existing_folder(folder, f"dataset.{role}")).items():
                found.setdefault(_stem(name), []).append(path)
            for photo in self.photos():
                paths = found.get(_stem(photo.name), [])
                require(
                    (
                        len(paths) == 1,
                        f"dataset.{role} has {len(paths)} pictures for {photo.name}: give it one.",
                    )
                )
                same_size = upright_size(paths[0], self.max_pixels) == upright_size(
                    photo.source, self.max_pixels
                )
                require((same_size, f"{paths[0]} is not the size of {photo.name}: give it without resizing."))
                partners[role, photo.name] = paths[0]
        return partners

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), [file_digest(path) for path in self._partners.values()])

    def perturbed(self, photo: Photo) -> Image.Image:
        return load_image(self._partners["observed", photo.name], max_pixels=self.max_pixels)

    def declared(self, photo: Photo) -> NDArray[np.bool_]:
        if self.masks is None:
            return np.ones(upright_size(photo.source, self.max_pixels)[::-1], dtype=bool)
        levels = np.asarray(load_image(self._partners["masks", photo.name], max_pixels=self.max_pixels)).max(
            axis=2
        )
        return np.asarray(levels > levels.max() / 2)  # masks come as 0 and 255, or as 0 and 1
