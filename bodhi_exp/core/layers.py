"""One image's features, layer by layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from bodhi_exp.core.geometry import Grid


@dataclass(frozen=True)
class Layer:
    """One layer's features of one image, shape (cells, dim), with the cells of `grid` in raster order."""

    name: str
    grid: Grid
    values: Tensor


@dataclass(frozen=True)
class Features:
    """One image's layers from bottom to top, and any other outputs (such as detections) in `extras`."""

    layers: Sequence[Layer]
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the features as a cache entry, with each layer of shape (rows, columns, dim)."""
        maps = {f"layer/{layer.name}": layer.values.unflatten(0, layer.grid) for layer in self.layers}
        return maps | {f"extra/{name}": value for name, value in self.extras.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Features":
        """Return the features that `to_tensors` gave this entry for."""
        layers, extras = [], {}
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            if kind == "layer":
                layers.append(Layer(name, (value.shape[0], value.shape[1]), value.flatten(0, 1)))
            else:
                extras[name] = value
        return cls(layers, extras)
