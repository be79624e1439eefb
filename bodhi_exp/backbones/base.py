"""The interface of a backbone, and what the built-in ones share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from PIL import Image
from torch import Tensor, nn

from bodhi_exp.backbones.cut import ModuleCut, RestOfModel
from bodhi_exp.core.constraints import Checked, Count
from bodhi_exp.core.devices import choose_device, model_dtype
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import Grid, render
from bodhi_exp.core.hub import loading, weights_digest
from bodhi_exp.core.layers import Features, Layer
from bodhi_exp.core.rows import in_place_of, to_rows

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@runtime_checkable
class Backbone(Protocol):
    """An image encoder that gives the features of several layers."""

    def fingerprint(self) -> str:
        """Return a value that changes whenever the weights or the preprocessing do."""

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        """Return each whole image's layers. Every image gives the same names, grids and widths."""


@runtime_checkable
class TextSpace(Protocol):
    """A backbone whose patches can be compared with text."""

    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        """Return one vector per prompt, shape (prompts, width)."""

    def embed_patches(self, values: Tensor) -> Tensor:
        """Map any layer's vectors, shape (..., dim), into the text space."""


@runtime_checkable
class DetectionHead(Protocol):
    """A backbone whose extras hold `boxes` (left, top, right, bottom, from 0 to 1) and `confidences`."""

    def labels(self) -> Sequence[str]:
        """Return the name of each column of `confidences`."""


class Forward(NamedTuple):
    """An encoder as a function from pixels in [0, 1], shape (n, 3, *size), to tokens, shape (n, tokens, width)."""

    size: Grid
    tokens: Callable[[Tensor], Tensor]


def places_of(names: Iterable[str]) -> dict[str, int]:
    """Return the index of each layer by its name."""
    return {name: place for place, name in enumerate(names)}


def layers_of(backbone: Backbone) -> dict[str, int]:
    """Return the index of each of a backbone's layers by its name, by encoding a blank image."""
    (features,) = backbone.encode([Image.new("RGB", (224, 224), "grey")])
    return places_of(layer.name for layer in features.layers)


@dataclass(frozen=True)
class LoadedModel:
    """A loaded model and the input that it expects."""

    module: Any
    size: Grid
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD


@dataclass(frozen=True, kw_only=True)
class Pretrained(Checked, ABC):
    """A backbone with weights from the Hub or a folder, which are loaded on first use."""

    name: str
    device: str = field(default="auto", compare=False)
    batch_size: Count = field(default=8, compare=False)

    @abstractmethod
    def load(self) -> LoadedModel:
        """Read the weights, and return the model with the input size and normalisation that it expects."""

    @abstractmethod
    def forward(self, pixels: Tensor) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        """Return each layer, shaped (images, rows, columns, dim), and any extras, shaped (images, ...)."""

    def fingerprint(self) -> str:
        """Return a digest of the stored weights, for cache keys."""
        return weights_digest(self.name)

    @cached_property
    def layer_places(self) -> dict[str, int]:
        """The index of each layer by every name that it has. A Hub model tells from its config alone."""
        return layers_of(self)

    @property
    def layer_count(self) -> int:
        """How many layers it gives."""
        return len(set(self.layer_places.values()))

    @property
    def dtype(self) -> torch.dtype:
        """The precision in which the model runs on its device."""
        return model_dtype(choose_device(self.device))

    def placed(self, module: Any) -> Any:
        """Return a module frozen and in evaluation mode, on this backbone's device and in its precision."""
        return module.to(choose_device(self.device), self.dtype).eval().requires_grad_(False)

    @cached_property
    def network(self) -> LoadedModel:
        """The loaded model, on its device."""
        with loading(self.name):
            network = self.load()
        self.placed(network.module)
        return network

    def __getstate__(self) -> dict[str, Any]:
        """Another process loads its own network, on its own GPU."""
        return {name: value for name, value in vars(self).items() if name != "network"}

    def prepare(self, images: Sequence[Image.Image]) -> Tensor:
        """Resize and normalise whole images into the model's input, shape (images, 3, rows, columns)."""
        network = self.network  # it stays on its GPU, whichever the calling thread has
        device = next((p.device for p in network.module.parameters()), choose_device(self.device))
        return self._normalised(
            torch.stack([render(image, network.size) for image in images]).to(device) / 255
        )

    def _normalised(self, pixels: Tensor) -> Tensor:
        mean, std = (
            pixels.new_tensor(values).view(-1, 1, 1) for values in (self.network.mean, self.network.std)
        )
        return ((pixels - mean) / std).to(self.dtype)

    def forward_to(self, pixels: Tensor, place: int) -> Tensor:
        """Return one of `forward`'s layers by its index. A subclass may spare the later ones."""
        return list(self.forward(pixels)[0].values())[place]

    def tokens(self, pixels: Tensor, place: int) -> Tensor:
        """Return one layer's tokens, with their gradients, for pixels in [0, 1]: see `Forward`."""
        return self.forward_to(self._normalised(pixels), place).flatten(1, 2)

    def module_at(self, place: int) -> nn.Module | None:
        """Return the submodule whose output is the layer at this index, if that is known."""
        return None

    @property
    def classifies(self) -> bool:
        """Whether `answer` gives classes' scores, and not an embedding."""
        return False

    def answer(self, pixels: Tensor) -> Tensor:
        """Return what the model is for, shape (images, n): by default the mean of its last layer's tokens."""
        return self.forward_to(pixels, self.layer_count - 1).mean(dim=(1, 2))

    @torch.no_grad()
    def server(self, place: int) -> RestOfModel | None:
        """Return the model after a layer, if it can be run. No class token is sent, so a grey picture's stands in."""
        if place == self.layer_count - 1 and not self.classifies:
            return RestOfModel(lambda rows: rows.mean(dim=0))
        layer, blank = self.module_at(place), self.prepare([Image.new("RGB", (1, 1), "grey")])
        if layer is None:
            return None
        cut, size = ModuleCut(self.answer, layer, type(layer).__name__), self.network.size
        output, sent = cut.front(blank).clone(), self.forward_to(blank, place).flatten(0, 2)
        own = to_rows(output[0], frame=size)[0][-len(sent) :]
        if own.shape != sent.shape or not torch.allclose(own, sent, atol=1e-3, rtol=1e-2):
            return None  # the layer that is sent is derived from this submodule's output
        return RestOfModel(lambda rows: cut.back(blank, in_place_of(output, rows, size)), self.classifies)

    @torch.no_grad()
    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        """Return each image's layers and extras, on the CPU. Raise if a value is not finite."""
        return self._features(*self.forward(self.prepare(images)))

    @torch.no_grad()
    def encode_to(self, images: Sequence[Image.Image], place: int) -> list[Features]:
        """Return each image's one layer at this index, without running the later ones."""
        name = {index: name for name, index in self.layer_places.items()}[place]
        return self._features({name: self.forward_to(self.prepare(images), place)}, {})

    def _features(self, maps: Mapping[str, Tensor], extras: Mapping[str, Tensor]) -> list[Features]:
        maps = {name: values.cpu() for name, values in maps.items()}
        # A sum is the cheapest way to meet a NaN or an infinity.
        broken = [name for name, values in maps.items() if not values.sum(dtype=torch.float32).isfinite()]
        if broken:
            raise InputError(
                f"{self.name} gives NaN or infinity in {broken}: check its weights, or try device=cpu."
            )
        return [
            Features(
                [Layer(name, (v.shape[1], v.shape[2]), v[index].flatten(0, 1)) for name, v in maps.items()],
                {name: values[index].float().cpu() for name, values in extras.items()},
            )
            for index in range(len(next(iter(maps.values()))))
        ]
