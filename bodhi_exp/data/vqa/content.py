"""Telling images apart by what they show, whatever their name or file format.

Stored checkpoints depend on these digests and folds, so they use no random generator and never change.
"""

import xxhash
from PIL import Image

from bodhi_exp.data.photos import Photo

_known: dict[str, str] = {}


def pixel_digest(image: Image.Image) -> str:
    state = xxhash.xxh3_128(f"{image.mode}{image.size}".encode())
    state.update(image.tobytes())
    return state.hexdigest()


def content_of(photo: Photo) -> str:
    """Return the digest of a photograph's pixels, decoding each file once."""
    if photo.digest not in _known:
        _known[photo.digest] = pixel_digest(photo.load())
    return _known[photo.digest]


def split_of(content: str) -> str:
    """Return "train" or "test". An image is on the same side in every data set and every run."""
    return "test" if int(content[:16], 16) % 5 == 0 else "train"


def fold_of(content: str, folds: int) -> int:
    """Return an image's fold, which is the same in every data set and every run."""
    return int(content[16:], 16) % folds
