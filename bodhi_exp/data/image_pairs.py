"""Pictures before and after the user's own pipeline perturbed them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.files import existing_folder
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.images import (
    Source,
    StackPage,
    find_images,
    name_of_picture,
    open_picture,
    pages_of,
    upright_size,
)
from bodhi_exp.data.masks import marked_pixels
from bodhi_exp.data.photos import Photo, SharedScale, judged_scale, require_deep, source_digest
from bodhi_exp.data.scales import Scale

Partners = dict[str, list[Path | StackPage]]  # by the name of a clean picture
_RANGE = "set dataset.value_range to the values of black and white, such as [0,4095], [0,65535] or [0,1]"
_WHOLE = Scale(integers=(0, 65535), floats=(0, 1))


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

    def conditions(self) -> list[tuple[object, str]]:
        return [
            *super().conditions(),
            (self.masks or self.mask_background is None, "mask_background needs dataset.masks."),
            (self.value_range != "each", f"value_range=each would distort the noise: {_RANGE}."),
        ]

    def counts(self) -> dict[str, int]:
        return {**super().counts(), "images_unlisted": len(self._unpaired)}

    @cached_property
    def _unpaired(self) -> list[str]:
        stems = set(map(_stem, self._scan.pictures))
        observed = find_images(existing_folder(self.observed, "dataset.observed"))
        return [name for name in observed if _stem(name) not in stems]

    def _check_range_used(self, photos: Sequence[Photo]) -> None:
        """The perturbed pictures may be the ones that use it, so `_observed` checks this."""

    def _check_range_known(self, clean: Sequence[Photo], perturbed: Sequence[Photo]) -> None:
        """Noise is measured as a share of the range, and would itself change a range that is judged from it."""
        if self.value_range is not None:
            return
        scales = [judged_scale(clean), judged_scale(perturbed)]
        is_whole = all(
            s.integers in (None, _WHOLE.integers) and s.floats in (None, _WHOLE.floats) for s in scales
        )
        stored = (photo.stored_samples() for photo in (*self.photos(), *perturbed))
        has_window = any(samples.window for samples in stored if samples)
        problem = "Pictures of more than 8 bits do not say which range the noise's scale is a share of"
        require((is_whole and not has_window, f"{problem}: {_RANGE}."))

    def _is_lossy(self, source: Source) -> bool:
        with open_picture(source, self.max_pixels) as opened:
            return opened.lossy

    def _check_stems(self) -> None:
        counts = Counter(map(_stem, self._scan.pictures))
        twins = [name for name in self._scan.pictures if counts[_stem(name)] > 1]
        problem = (
            f"In dataset.root, {some(twins)} differ only in their suffix, and would share a perturbed picture"
        )
        require((not twins, f"{problem}: keep one, or rename them."))

    def _partners(self, role: str, folder: str) -> Partners:
        found, partners, pages = defaultdict(list), Partners(), cache(pages_of)
        for name, path in find_images(existing_folder(folder, f"dataset.{role}")).items():
            found[_stem(name)].append(path)
        for photo in self.photos():
            file_name = photo.name.rpartition("#")[0] if isinstance(photo.source, StackPage) else photo.name
            paths = found[_stem(file_name)]
            if len(paths) != 1:
                raise InputError(f"dataset.{role} has {len(paths)} pictures for {photo.name}: give it one.")
            own = pages(photo.source.path) if isinstance(photo.source, StackPage) else [photo.source]
            theirs = pages(paths[0], animations=role == "masks")
            # A mask may have a page for each object, or one page for a whole stack.
            fits = len(theirs) == len(own) or (role == "masks" and 1 in (len(theirs), len(own)))
            if not fits:
                raise InputError(
                    f"{paths[0]} has {len(theirs)} pages and its clean picture {len(own)}: give as many."
                )
            theirs = [theirs[list(own).index(photo.source)]] if len(theirs) == len(own) else theirs
            sizes = {upright_size(source, self.max_pixels) for source in (photo.source, *theirs)}
            if len(sizes) != 1:
                raise InputError(f"{paths[0]} is not the size of {photo.name}: give it without resizing.")
            partners[photo.name] = theirs
        return partners

    @cached_property
    def _observed(self) -> dict[str, Photo]:
        self._check_stems()
        sources = {name: pages[0] for name, pages in self._partners("observed", self.observed).items()}
        perturbed = [
            Photo(name, page, None, self.max_pixels, in_dataset=False) for name, page in sources.items()
        ]
        require_deep(self.value_range, [*self.photos(), *perturbed])
        self._check_range_known(self.listing(), perturbed)
        lossy = [name_of_picture(source) for source in sources.values() if self._is_lossy(source)]
        if lossy:
            warn_once(
                f"Lossy compression has changed the noise in {some(lossy)}, and may sway the verdict: use PNG."
            )
        if self._unpaired:
            warn_once(
                f"Pictures in dataset.observed without a clean one are left out: {some(self._unpaired)}."
            )
        scaled = SharedScale(list, self.value_range)
        return {p.name: scaled(p) if self.value_range else replace(p, scale=_WHOLE) for p in perturbed}

    @cached_property
    def _masks(self) -> Partners:
        return {} if self.masks is None else self._partners("masks", self.masks)

    def fingerprint(self) -> str:
        observed = [[source_digest(photo.source)] for photo in self._observed.values()]
        masks = [list(map(source_digest, pages)) for pages in self._masks.values()]
        return digest(super().fingerprint(), observed + masks)

    def perturbed(self, photo: Photo) -> Image.Image:
        """Return the picture after the user's pipeline."""
        return self._observed[photo.name].load()

    def declared(self, photo: Photo) -> NDArray[np.bool_]:
        """Return the pixels that are said to have noise."""
        if self.masks is None:
            return np.ones(photo.upright_size()[::-1], dtype=bool)
        marks = [
            marked_pixels(page, self.max_pixels, self.mask_background) for page in self._masks[photo.name]
        ]
        return np.asarray(np.any(marks, axis=0))
