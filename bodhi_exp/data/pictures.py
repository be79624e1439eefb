"""An image as an encoder's cache sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import Colour, mask_to_square, to_square
from bodhi_exp.core.identity import digest
from bodhi_exp.data.photos import ADD_ANNOTATIONS, Photo
from bodhi_exp.data.vqa.content import content_of, pixel_digest

Masks = Callable[[Sequence[str]], NDArray[np.bool_] | None]


def _unknown(concepts: Sequence[str]) -> None:
    return None


@dataclass(frozen=True)
class Picture:
    """The digest of an image's pixels, and a way to load them if its features are not cached.

    Args:
        mask: From concepts to their annotated pixels, or None where nobody looked for them.
        scene: The digest before a secret was planted or anything was blanked, if it differs.
        is_padded: Whether it and its masks have been padded to a square.
    """

    content: str
    load: Callable[[], Image.Image]
    mask: Masks = _unknown
    scene: str = ""
    is_padded: bool = False

    @property
    def origin(self) -> str:
        """The digest by which a trained pruner knows the photograph."""
        return self.scene or self.content

    def annotated(self, concepts: Sequence[str], setting: str) -> NDArray[np.bool_]:
        """Return the annotated pixels that a setting cannot do without."""
        if (mask := self.mask(concepts)) is None:
            raise InputError(f"{setting} needs the image's annotations: {ADD_ANNOTATIONS}.")
        return mask

    def padded(self, colour: Colour) -> "Picture":
        """Return the picture and its masks in the middle of a square of one colour."""
        if self.is_padded:
            return self

        def mask(concepts: Sequence[str]) -> NDArray[np.bool_] | None:
            own = self.mask(concepts)
            return None if own is None else mask_to_square(own)

        content = digest(self.content, "padded", colour)
        return Picture(content, lambda: to_square(self.load(), colour), mask, self.origin, is_padded=True)

    @classmethod
    def of(cls, image: Photo | Image.Image) -> "Picture":
        """Return the picture for a data set's photograph, or for an open image with no annotations."""
        if isinstance(image, Photo):
            return cls(content_of(image), image.load, image.mask, content_of(image.original))
        return cls(pixel_digest(image), lambda: image)
