"""An image as an encoder's cache sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.content import content_of, pixel_digest


@dataclass(frozen=True)
class Picture:
    """The digest of an image's pixels, and a way to load them if its features are not cached."""

    content: str
    load: Callable[[], Image.Image]

    @classmethod
    def of(cls, image: Photo | Image.Image) -> "Picture":
        if isinstance(image, Photo):
            return cls(content_of(image), image.load)
        return cls(pixel_digest(image), lambda: image)
