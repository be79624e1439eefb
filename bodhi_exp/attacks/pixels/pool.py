"""The public images that a decoder learns from: a fold's, a folder of the attacker's own, and views of both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from bodhi_exp.core.geometry import render
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.content import content_of

_SMALLEST_CROP, _COLOUR_CHANGE = 0.65, 0.1
# A copy that was resized or compressed again keeps this share of a thumbnail's values within so many levels.
_THUMBNAIL, _SAME_SHARE, _SAME_LEVELS = (32, 32), 0.9, 6


@dataclass(frozen=True, kw_only=True)
class Augmented(Photo):
    """A crop of a photograph, with slightly other colours. Those with an odd number are also mirrored.

    A view depends only on the pixels and its number, so its cached tokens serve every run.
    """

    base: Photo
    number: int

    @cached_property
    def digest(self) -> str:
        return digest(self.base.digest, "view", self.number)

    @property
    def original(self) -> Photo:
        return self.base.original

    def _cropped(self, image: Image.Image) -> tuple[Image.Image, np.random.Generator]:
        rng = stream(0, "view", content_of(self.base), self.number)
        width, height = (max(1, round(side * rng.uniform(_SMALLEST_CROP, 1))) for side in image.size)
        left, top = int(rng.integers(image.width - width + 1)), int(rng.integers(image.height - height + 1))
        image = image.crop((left, top, left + width, top + height))
        return ImageOps.mirror(image) if self.number % 2 else image, rng

    def upright_size(self) -> tuple[int, int]:
        return self.load().size

    def mask(self, concepts: Sequence[str]) -> NDArray[np.bool_] | None:
        whole = self.base.mask(concepts)
        return None if whole is None else np.array(self._cropped(Image.fromarray(whole))[0])

    def load(self) -> Image.Image:
        image, rng = self._cropped(self.base.load())
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Color):
            image = enhancer(image).enhance(1 + rng.uniform(-_COLOUR_CHANGE, _COLOUR_CHANGE))
        return image


def _thumbnail(photo: Photo) -> Tensor:
    return render(photo.original.load(), _THUMBNAIL).flatten().short()


def unlike(photos: Sequence[Photo], victims: Sequence[Photo]) -> list[Photo]:
    """Return the distinct photographs that are no copy of a victim's, even at another size or compression."""
    if not photos:
        return []
    theirs = torch.stack([_thumbnail(victim) for victim in victims])

    def is_copy(photo: Photo) -> bool:
        close = (theirs - _thumbnail(photo)).abs() <= _SAME_LEVELS
        return bool(close.float().mean(dim=1).max() >= _SAME_SHARE)

    return list({content_of(photo): photo for photo in photos if not is_copy(photo)}.values())


def pooled(public: Sequence[Question], own: Sequence[Photo], views: int, seed: int) -> list[Question]:
    """Return a fold's public images and the attacker's own, which borrow their questions.

    Each is followed by its views, so that a leading part of the list shares next to nothing with the rest.
    """
    borrowed = [replace(q, id=p.name, photo=p, attributes={}) for p, q in zip(own, cycle(public))]
    images = [*public, *borrowed]
    if borrowed:
        images = [images[index] for index in stream(seed, "pool").permutation(len(images))]
    return [
        replace(q, photo=Augmented(q.photo.name, q.photo.source, base=q.photo, number=n)) if n else q
        for q in images
        for n in range(1 + views)
    ]
