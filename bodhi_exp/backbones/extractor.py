"""Features of photographs, encoded in batches and at most once."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from PIL import Image

from bodhi_exp.backbones.base import Backbone
from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.filling import Filler
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.layers import Features
from bodhi_exp.data.photos import Photo


def identity_of(backbone: Backbone) -> str:
    """Return a fingerprint of all that decides a backbone's features, but for the image."""
    return digest(describe(backbone), getattr(backbone, "dtype", None))


class Extractor:
    """A backbone behind the cache. `encoded` counts the images that really went through it."""

    def __init__(self, backbone: Backbone, cache: Cache) -> None:
        self.backbone = backbone
        self.cache = cache
        self.encoded = 0

    @cached_property
    def identity(self) -> str:
        """A digest of the backbone and of the code that reads photographs, for cache keys."""
        return digest(identity_of(self.backbone), code_digest(Photo, Features))

    @property
    def batch_size(self) -> int:
        """The number of images that the backbone encodes at once."""
        return int(getattr(self.backbone, "batch_size", 8))

    def key(self, photo: Photo) -> str:
        """Return the cache key of a photograph's features."""
        return digest(self.identity, photo.digest)

    def features(self, photos: Iterable[Photo]) -> Iterator[Features]:
        """Yield each photograph's features in order, holding two batches at a time."""
        return map(Features.from_tensors, self.filler().entries(photos))

    def filler(self) -> Filler[Photo, Image.Image]:
        """Return a `Filler` that encodes photographs into the cache in batches."""
        return Filler(
            self.cache, "features", self.key, lambda photo: photo.load(), self._encode, self.batch_size
        )

    def _encode(self, images: Sequence[Image.Image]) -> list[Entry]:
        self.encoded += len(images)
        return [features.to_tensors() for features in self.backbone.encode(images)]
