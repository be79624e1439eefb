"""The public images from which a codec or a stage takes its statistics."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

from PIL import Image

from bodhi_exp.client.views import random_view, shipped_photos
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import stream
from bodhi_exp.data.folder import photos_below
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.sample import Sample

_MOST, _MOST_WITH_VIEWS = 64, 512
# Left, top, right and bottom, as shares of the sides. The built-in photographs are few, so parts count too.
_WINDOWS = ((0, 0, 1, 1), (0, 0, 0.6, 0.6), (0.4, 0.1, 1, 0.7), (0.2, 0.4, 0.8, 1))


def _part(image: Image.Image, window: tuple[float, ...]) -> Image.Image:
    (left, top, right, bottom), (width, height) = window, image.size
    return image.crop(
        (round(left * width), round(top * height), round(right * width), round(bottom * height))
    )


@cache
def _built_in_pictures() -> tuple[Picture, ...]:
    """They are read once in a process, and lent as copies, which an encoder may change."""
    images = [photo.load() for photo in Sample().photos()]
    parts = [_part(image, window) for image in images for window in _WINDOWS]
    return tuple(replace(Picture.of(part), load=part.copy) for part in parts)


@dataclass(frozen=True)
class PublicImages:
    """Images that anyone may see: up to 64 from the folder `root`, or else the built-in photographs."""

    root: str | None = None

    @cached_property
    def photos(self) -> list[Photo]:
        """The photographs. Of a larger folder, the same 64 are drawn in every run."""
        if self.root is None:
            return Sample().photos()
        found = photos_below(self.root, "public_images")
        require((len(found) > 1, f"public_images={self.root} must hold two pictures or more."))
        return [found[index] for index in sorted(stream(0, "public").permutation(len(found))[:_MOST])]

    def pictures(self, wanted: int = 0) -> list[Picture]:
        """Return the images to fit on. Each built-in photograph gives itself and three crops.

        Args:
            wanted: Random views are added until there are so many images, or 512.
        """
        pictures = list(_built_in_pictures() if self.root is None else map(Picture.of, self.photos))
        lacking = min(wanted, _MOST_WITH_VIEWS) - len(pictures)
        return pictures + self._views(lacking) if lacking > 0 else pictures

    def _views(self, count: int) -> list[Picture]:
        """The photographs take turns, so that any number of views is spread over them."""
        sources = self.photos if self.root is not None else shipped_photos() + self.photos
        views = []
        for first in range(min(count, len(sources))):
            image = sources[first].load()
            for number in range(first, count, len(sources)):
                views.append(Picture.of(random_view(image, stream(0, "public view", number))))
        return views

    def fingerprint(self) -> str:
        """Return a digest of the photographs' content, for cache keys and checkpoints."""
        return "built-in" if self.root is None else digest([photo.digest for photo in self.photos])
