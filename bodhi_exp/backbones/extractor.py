"""Features of photographs, encoded in batches and at most once."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from bodhi_exp.backbones.base import Backbone
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.layers import Features
from bodhi_exp.core.progress import batches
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
        return digest(
            identity_of(self.backbone), code_digest(Photo, Features, methods=("load", "to_tensors"))
        )

    @property
    def batch_size(self) -> int:
        return int(getattr(self.backbone, "batch_size", 8))

    def key(self, photo: Photo) -> str:
        return digest(self.identity, photo.digest)

    def features(self, photos: Iterable[Photo]) -> Iterator[Features]:
        """Yield each photograph's features in order, holding one batch at a time."""
        for batch in batches(photos, self.batch_size):
            yield from self._batch(batch)

    def _stored(self, photos: Iterable[Photo]) -> dict[str, Features]:
        entries = {photo.digest: self.cache.get("features", self.key(photo)) for photo in photos}
        return {content: Features.from_tensors(entry) for content, entry in entries.items() if entry}

    def _batch(self, photos: Sequence[Photo]) -> list[Features]:
        found = self._stored(photos)
        if missing := {photo.digest: photo for photo in photos if photo.digest not in found}:
            with self.cache.locked(self.key(photos[0])):
                found |= self._stored(missing.values())  # another process may have held the lock
                pending = [photo for content, photo in missing.items() if content not in found]
                encoded = self.backbone.encode([photo.load() for photo in pending]) if pending else []
                for photo, features in zip(pending, encoded, strict=True):
                    entry = self.cache.put("features", self.key(photo), features.to_tensors())
                    found[photo.digest] = Features.from_tensors(entry)
                self.encoded += len(pending)
        return [found[photo.digest] for photo in photos]
