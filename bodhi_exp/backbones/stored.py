"""Features that the user computed beforehand, as an encoder that knows only those images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bodhi_exp.backbones.encoder import EncodedImage
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.rows import SQUARE, to_rows
from bodhi_exp.data.feature_files import features_of
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture

_TITLE = "known only by its stored features"


@dataclass(frozen=True)
class StoredFeatures:
    """An encoder that looks up precomputed tokens by the digest of an image's pixels."""

    images: Mapping[str, EncodedImage]
    device: torch.device
    frame: Grid = SQUARE
    title: str = _TITLE

    @classmethod
    def of(
        cls,
        features: Any,
        photos: Sequence[Photo],
        device: torch.device,
        frame: Grid = SQUARE,
        name: str | None = None,
    ) -> "StoredFeatures":
        """Pair each photograph with its features: (C, h, w), (tokens, dim) or (dim,)."""
        outputs = features_of(features, [photo.name for photo in photos])
        images: dict[str, EncodedImage] = {}
        for photo, output in zip(photos, outputs, strict=True):
            if not 0 < output.ndim < 4 or not output.numel():
                raise InputError("A row of encoder must be (C, h, w), (tokens, dim) or (dim,).")
            if not output.double().isfinite().all():
                raise InputError("encoder holds NaN or infinity: replace those values.")
            image = EncodedImage.of(*to_rows(output, frame=frame), output.ndim + 1, tuple(output.shape))
            images.setdefault(Picture.of(photo).content, image)
        if len({image.tokens.shape[1] for image in images.values()}) > 1:
            raise InputError("The rows of encoder differ in width.")
        return cls(images, device, frame, name or _TITLE)

    def encoded(self, picture: Picture, cache: Cache) -> EncodedImage:
        """Return a picture's stored tokens, or raise if there are none."""
        if picture.content not in self.images:
            raise InputError("Stored features cannot encode other images: give the encoder itself.")
        return self.images[picture.content]
