"""Telling images apart by what they show, whatever their name or file format.

Stored checkpoints depend on these digests and folds, so they use no random generator and never change.
"""

import json
from functools import cached_property
from typing import Any

import PIL
import torch
import xxhash
from PIL import Image
from torch import Tensor

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.code import code_digest, is_ours
from bodhi_exp.core.identity import digest
from bodhi_exp.data.photos import Photo

_SAVE_EVERY = 5000  # images, so that an interrupted start loses little

_known: dict[str, str] = {}


def pixel_digest(image: Image.Image) -> str:
    """Return a digest of an image's mode, size and pixels."""
    state = xxhash.xxh3_128(f"{image.mode}{image.size}".encode())
    state.update(image.tobytes())
    return state.hexdigest()


def content_of(photo: Photo) -> str:
    """Return the digest of a photograph's pixels, decoding each file once."""
    own = vars(photo)  # kept on the photograph, so that it reaches other processes
    if "_content" not in own:
        if photo.digest not in _known:
            _known[photo.digest] = pixel_digest(photo.load())
        own["_content"] = _known[photo.digest]
    return str(own["_content"])


def packed(value: object) -> Tensor:
    """Return JSON-like values in the form that the cache stores."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def unpacked(text: Tensor) -> Any:
    """Return the values that were `packed`."""
    return json.loads(text.numpy().tobytes())


class Contents:
    """The digests of pixels by those of their files, in the cache, so that later runs decode nothing."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._new: dict[str, str] = {}

    @cached_property
    def _key(self) -> str:
        return digest(code_digest(Photo, pixel_digest), PIL.__version__)

    def _read(self) -> dict[str, str]:
        entry = self._cache.get("image_digests", self._key)
        return unpacked(entry["digests"]) if entry else {}

    @cached_property
    def _stored(self) -> dict[str, str]:
        return self._read()

    def learn(self, photo: Photo) -> None:
        """Make `content_of` know a photograph, decoding it only if no earlier run has."""
        if self._cache.folder is None or not is_ours(type(photo).__module__):  # it may decode in its own way
            content_of(photo)
        elif photo.digest in self._stored:
            _known[photo.digest] = self._stored[photo.digest]
        else:
            self._new[photo.digest] = self._stored[photo.digest] = content_of(photo)
            if len(self._new) >= _SAVE_EVERY:
                self.save()

    def save(self) -> None:
        """Add what was learnt to what other processes may have stored meanwhile."""
        if self._new:
            with self._cache.locked(self._key):
                self._cache.put("image_digests", self._key, {"digests": packed(self._read() | self._new)})
            self._new = {}


def split_of(content: str) -> str:
    """Return "train" or "test". An image is on the same side in every data set and every run."""
    return "test" if int(content[:16], 16) % 5 == 0 else "train"


def fold_of(content: str, folds: int) -> int:
    """Return an image's fold, which is the same in every data set and every run."""
    return int(content[16:], 16) % folds
