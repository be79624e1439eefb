"""Pictures before and after the user's own pipeline perturbed them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.core.identity import digest
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.images import Page, find_images, load_image, pages_of, upright_size
from bodhi_exp.data.masks import marked_pixels
from bodhi_exp.data.photos import Photo, source_digest

Partners = dict[str, list[Path | Page]]  # by the name of a clean picture


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


@dataclass(frozen=True, kw_only=True)
class ImagePairs(Folder):
    """Clean pictures below `root`, paired with others by their paths without the suffix.

    Args:
        observed: The folder of perturbed pictures. Save them losslessly.
        masks: A folder of pictures that mark where noise is declared. Without it, every pixel is.
        mask_background: The value, palette index or colour of a mask's unmarked pixels, if it is not 0.
    """

    observed: str
    masks: str | None = None
    mask_background: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require((self.masks or self.mask_background is None, "dataset.mask_background needs dataset.masks."))

    def _partners(self, role: str, folder: str) -> Partners:
        found, partners, pages = defaultdict(list), Partners(), cache(pages_of)
        for name, path in find_images(existing_folder(folder, f"dataset.{role}")).items():
            found[_stem(name)].append(path)
        for photo in self.photos():
            paths = found[
                _stem(photo.name.rpartition("#")[0] if isinstance(photo.source, Page) else photo.name)
            ]
            require(
                (len(paths) == 1, f"dataset.{role} has {len(paths)} pictures for {photo.name}: give it one.")
            )
            own = pages(photo.source.path) if isinstance(photo.source, Page) else [photo.source]
            theirs = pages(paths[0])
            # A mask may have a page for each object, or one page for a whole stack.
            fits = len(theirs) == len(own) or (role == "masks" and 1 in (len(theirs), len(own)))
            require(
                (fits, f"{paths[0]} has {len(theirs)} pages and its clean picture {len(own)}: give as many.")
            )
            theirs = [theirs[list(own).index(photo.source)]] if len(theirs) == len(own) else theirs
            sizes = {upright_size(source, self.max_pixels) for source in (photo.source, *theirs)}
            require(
                (len(sizes) == 1, f"{paths[0]} is not the size of {photo.name}: give it without resizing.")
            )
            partners[photo.name] = theirs
        return partners

    @cached_property
    def _observed(self) -> Partners:
        return self._partners("observed", self.observed)

    @cached_property
    def _masks(self) -> Partners:
        return {} if self.masks is None else self._partners("masks", self.masks)

    def fingerprint(self) -> str:
        partners = [*self._observed.values(), *self._masks.values()]
        return digest(super().fingerprint(), [list(map(source_digest, pages)) for pages in partners])

    def perturbed(self, photo: Photo) -> Image.Image:
        """Return the picture after the user's pipeline."""
        return load_image(self._observed[photo.name][0], max_pixels=self.max_pixels)

    def declared(self, photo: Photo) -> NDArray[np.bool_]:
        """Return the pixels that are said to have noise."""
        if self.masks is None:
            return np.ones(upright_size(photo.source, self.max_pixels)[::-1], dtype=bool)
        marks = [
            marked_pixels(page, self.max_pixels, self.mask_background) for page in self._masks[photo.name]
        ]
        return np.asarray(np.any(marks, axis=0))
