"""Encoders, which turn an image into tokens: a vision-language model, or one layer of a backbone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from bodhi_exp.backbones.base import Backbone, Forward, Pretrained, layers_of
from bodhi_exp.backbones.cut import RestOfModel, UnknownLayerError
from bodhi_exp.backbones.extractor import identity_of
from bodhi_exp.backbones.plain import LEADING, SHAPE, PlainBackbone
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.errors import one_of, require
from bodhi_exp.core.filling import Filler
from bodhi_exp.core.geometry import USUAL_SIDE, Colour, Grid, mask_to_square
from bodhi_exp.core.hub import is_hub_name
from bodhi_exp.core.identity import digest
from bodhi_exp.core.layers import Features
from bodhi_exp.core.rows import Shape
from bodhi_exp.data.pictures import Picture


@dataclass(frozen=True)
class EncodedImage:
    """An image as the client sees it: one row per token. Any class tokens come first, then the grid's cells.

    Args:
        tokens: What may be sent, shape (n, width). For a VLM, the decoder's input.
        features: The vision encoder's output before any projector, shape (n, feature width).
        attention: The attention that each token receives inside a VLM's vision encoder, shape (n,).
        keys: Its attention keys, averaged over heads, shape (n, head width).
        grid: How this image's tokens divide it. A VLM that leaves it out gets its usual one.
        rank: 4 if the encoder itself gave (B, C, h, w), 3 for (B, tokens, dim) and 2 for (B, dim).
        overview: Further tokens that show the whole image again, shape (m, width). A VLM's decoder gets them
            only if no cell is dropped, as they would give the dropped ones away.
        shape: That of the encoder's own output for this image, if a user's defence expects the same layout.
    """

    tokens: Tensor
    features: Tensor
    attention: Tensor
    keys: Tensor
    grid: Grid = (0, 0)
    rank: int = 3
    overview: Tensor = field(default_factory=lambda: torch.empty(0))
    shape: Shape = ()

    @classmethod
    def of(cls, tokens: Tensor, grid: Grid, rank: int = 3, shape: Shape = ()) -> "EncodedImage":
        """Return the output of an encoder that offers nothing but its tokens."""
        return cls(tokens, tokens, torch.empty(0), torch.empty(0), grid, rank, shape=shape)


class Encoder(Protocol):
    """Anything that turns a picture into the tokens that a client may send."""

    @property
    def title(self) -> str:
        """The encoder's name in a report. It holds no path."""

    @property
    def device(self) -> torch.device:
        """The device on which the encoder and the client's stages run."""

    def encoded(self, picture: Picture, cache: Cache) -> EncodedImage:
        """Return an image's tokens on the CPU, computing them at most once."""


@runtime_checkable
class BatchEncoder(Encoder, Protocol):
    """An encoder that can work ahead in batches, since it runs a model. Stored features cannot."""

    @property
    def batch_size(self) -> int:
        """The number of images that it encodes at once."""

    def filler(self, cache: Cache, batch_size: int) -> Filler[Picture, Any]:
        """Return a `Filler` that encodes pictures into the cache in batches, for `encoded` to read."""


@runtime_checkable
class PaddingEncoder(Protocol):
    """An encoder that may pad an image to a square. Its grid then divides that square."""

    def padding(self) -> Colour | None:
        """Return the padding's colour, or None if the image is stretched."""


@runtime_checkable
class DifferentiableEncoder(Encoder, Protocol):
    """An encoder that may be able to give gradients with respect to its pixels."""

    def differentiable(self) -> Forward | None:
        """Return it as a function of the pixels, or None if it is not known how to."""


@runtime_checkable
class Framed(Protocol):
    """A user's own model, or its stored features."""

    @property
    def frame(self) -> Grid:
        """The height and the width at which it takes pictures."""


def padding_of(encoder: Encoder) -> Colour | None:
    """Return the colour with which an encoder pads an image to a square, or None if it does not."""
    # This runs for every picture, and `isinstance` is slow on a protocol.
    pads = issubclass(type(encoder), PaddingEncoder)
    return cast(PaddingEncoder, encoder).padding() if pads else None


def framed(encoder: Encoder, picture: Picture) -> Picture:
    """Return the picture that an encoder's grid divides evenly, with its masks."""
    colour = padding_of(encoder)
    return picture if colour is None else picture.padded(colour)


def framed_mask(encoder: Encoder, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return an image's pixel mask as it lies on the picture that an encoder's grid divides."""
    return mask if padding_of(encoder) is None else mask_to_square(mask)


def encode_ahead(encoder: Encoder, pictures: Iterable[Picture], cache: Cache) -> None:
    """Encode the pictures that are about to be used in batches. On a CPU, only where that is known to change no bit."""
    is_plain = isinstance(encoder, BackboneLayer) and isinstance(encoder.backbone, PlainBackbone)
    if (is_plain or encoder.device.type != "cpu") and isinstance(encoder, BatchEncoder):
        encoder.filler(cache, encoder.batch_size).fill(pictures)


def model_title(model: object) -> str:
    """Return a model's Hub name, or its class and the last part of its folder."""
    name = str(getattr(model, "name", ""))
    if is_hub_name(name):
        return name
    return f"{type(model).__name__.removeprefix('Unchosen')} {Path(name).name}".strip()


@dataclass(frozen=True)
class BackboneLayer:
    """One layer of a backbone as an encoder. `layer` is its name, "middle", or None for the last."""

    backbone: Backbone
    layer: str | None
    device: torch.device
    _place: int | None = field(init=False, compare=False)

    def __post_init__(self) -> None:
        # Now, so that a dry run refuses a wrong name.
        if isinstance(self.backbone, PlainBackbone) and self.layer is not None:
            try:
                object.__setattr__(self, "backbone", self.backbone.cut_at(self.layer))
            except UnknownLayerError:
                if self.layer != "output":  # the name of a whole model's one layer
                    raise
        object.__setattr__(self, "_place", self._find_layer())

    def _find_layer(self) -> int | None:
        """Return the layer's index, or None for the middle one."""
        if self.layer is None or isinstance(self.backbone, PlainBackbone):
            return -1
        if not isinstance(self.backbone, Pretrained):
            places = layers_of(self.backbone)
        elif self.layer == "middle":
            return None
        else:
            places = self.backbone.layer_places
        require(one_of("layer", self.layer, {**places, "middle": None}))
        return places.get(self.layer)

    @property
    def batch_size(self) -> int:
        """The backbone's own batch size."""
        return int(getattr(self.backbone, "batch_size", Pretrained.batch_size))

    @property
    def title(self) -> str:
        """The backbone's name and the layer's, for a report."""
        if isinstance(self.backbone, PlainBackbone):
            return self.backbone.title
        which = {None: "last layer", "middle": "middle layer"}.get(self.layer, f"layer {self.layer}")
        return f"{model_title(self.backbone)}, {which}"

    @cached_property
    def _identity(self) -> str:
        return digest(identity_of(self.backbone), self.layer, code_digest(BackboneLayer))

    def encoded(self, picture: Picture, cache: Cache) -> EncodedImage:
        """Return a picture's tokens at this layer, on the CPU, computing them at most once."""
        entry = self.filler(cache, 1).entry(picture)
        rows, columns, *shape = entry["form"].tolist()
        rank = min(len(shape) + 1, 4) if shape else 3
        return EncodedImage.of(entry["tokens"], (rows, columns), rank, tuple(shape))

    def filler(self, cache: Cache, batch_size: int) -> Filler[Picture, Any]:
        """Return a `Filler` that encodes pictures into the cache in batches, for `encoded` to read."""
        return Filler[Picture, Image.Image](
            cache,
            "layers",
            key=lambda picture: digest(self._identity, picture.content),
            read=lambda picture: picture.load(),
            compute=self._entries,
            batch_size=batch_size,
        )

    def differentiable(self) -> Forward | None:
        """Return the backbone up to this layer, unless it is a user's that offers only `encode`."""
        if isinstance(self.backbone, PlainBackbone):
            return Forward(self.backbone.frame, self.backbone.tokens)
        if not isinstance(self.backbone, Pretrained):
            return None
        place = self._place_among(self.backbone.layer_count)
        return Forward(self.backbone.network.size, partial(self.backbone.tokens, place=place))

    @property
    def may_have_server(self) -> bool:
        """Whether the rest of the model may be known. No weights are loaded to tell."""
        is_cut = isinstance(self.backbone, PlainBackbone) and self.backbone.layer is not None
        return is_cut or isinstance(self.backbone, Pretrained)

    def server(self) -> RestOfModel | None:
        """Return the rest of the model, which runs on the decoded message, if that is known."""
        if isinstance(self.backbone, Pretrained):
            return self.backbone.server(self._place_among(self.backbone.layer_count))
        return self.backbone.server if isinstance(self.backbone, PlainBackbone) else None

    def _place_among(self, count: int) -> int:
        return count // 2 if self._place is None else self._place % count

    def _entries(self, images: Sequence[Image.Image]) -> list[Mapping[str, Tensor]]:
        if isinstance(self.backbone, Pretrained):
            found = self.backbone.encode_to(images, self._place_among(self.backbone.layer_count))
        else:
            found = self.backbone.encode(images)
        return list(map(self._entry, found))

    def _entry(self, features: Features) -> Mapping[str, Tensor]:
        layer, extras = features.layers[self._place_among(len(features.layers))], features.extras
        return {
            "tokens": torch.cat([extras.get(LEADING, layer.values[:0]), layer.values]),
            "form": torch.tensor([*layer.grid, *extras.get(SHAPE, ())]),
        }


def frame_of(encoder: object) -> Grid:
    """Return the height and the width at which a user's own encoder takes pictures, or else the usual square."""
    model = encoder.backbone if isinstance(encoder, BackboneLayer) else encoder
    return model.frame if isinstance(model, Framed) else (USUAL_SIDE, USUAL_SIDE)


def title_of(encoders: Sequence[Encoder]) -> str:
    """Return the title of one encoder, or that of the model of which several are layers."""
    first = encoders[0]
    if len(encoders) == 1 or not isinstance(first, BackboneLayer):
        return first.title
    return (
        replace(first.backbone).title
        if isinstance(first.backbone, PlainBackbone)
        else model_title(first.backbone)
    )
