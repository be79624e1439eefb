"""Features that the user computed beforehand, as an encoder that knows only those images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bodhi_exp.backbones.encoder import EncodedImage
from bodhi_exp.core.arrays import as_tensor
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import require
from bodhi_exp.core.rows import to_rows
from bodhi_exp.data.pictures import Picture


@dataclass(frozen=True)
class StoredFeatures:
    """An encoder that looks up precomputed tokens by the digest of an image's pixels."""

    images: Mapping[str, EncodedImage]
    device: torch.device

    title = "stored features"

    @classmethod
    def of(cls, features: Any, contents: Sequence[str], device: torch.device) -> "StoredFeatures":
        """Pair each image digest in `contents` with its features: (C, h, w), (tokens, dim) or (dim,)."""
        rows = isinstance(features, list | tuple) or getattr(features, "ndim", 0) > 1
        advice = "give a module, a function, or an array with one row for each image"
        require((rows, f"encoder is a {type(features).__name__} that cannot be used: {advice}."))
        outputs = [
            as_tensor(row, "encoder").cpu()
            for row in (features if isinstance(features, list | tuple) else as_tensor(features, "encoder"))
        ]
        require(
            (
                len(outputs) == len(contents),
                f"encoder has {len(outputs)} rows for {len(contents)} images: give one each.",
            ),
            (
                all(0 < row.ndim < 4 and row.numel() for row in outputs),
                "A row of encoder must be (C, h, w), (tokens, dim) or (dim,).",
            ),
            (
                all(row.double().isfinite().all() for row in outputs),
                "encoder holds NaN or infinity: replace those values.",
            ),
        )
        images = [EncodedImage.of(*to_rows(row), row.ndim + 1) for row in outputs]
        require(
            (len({image.tokens.shape[1] for image in images}) == 1, "The rows of encoder differ in width.")
        )
        # Reversed, so that the first of equal images counts.
        return cls(dict(zip(reversed(contents), reversed(images), strict=True)), device)

    def encoded(self, picture: Picture, cache: Cache) -> EncodedImage:
        """Return a picture's stored tokens, or raise if there are none."""
        require(
            (
                picture.content in self.images,
                "Stored features cannot encode other images: give the encoder itself.",
            )
        )
        return self.images[picture.content]
