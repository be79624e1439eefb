"""An image as an encoder's cache sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.content import content_of, pixel_digest

Masks = Callable[[Sequence[str]], NDArray[np.bool_] | None]


def _unknown(concepts: Sequence[str]) -> None:
    return None


@dataclass(frozen=True)
class Picture:
    """The digest of an image's pixels, and a way to load them if its features are not cached.

    Args:
        mask: From concepts to their annotated pixels, or None where nobody looked for them.
        scene: The digest before a secret was planted, if one was.
    """

    content: str
    load: Callable[[], Image.Image]
    mask: Masks = _unknown
    scene: str = ""

    @property
    def origin(self) -> str:
        """The digest by which a trained pruner knows the photograph."""
        return self.scene or self.content

    @classmethod
    def of(cls, image: Photo | Image.Image) -> "Picture":
        if isinstance(image, Photo):
            return cls(content_of(image), image.load, image.mask, content_of(image.original))
        return cls(pixel_digest(image), lambda: image)
