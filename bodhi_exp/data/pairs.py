"""Pairing a user's clean features, noised features and masks, layer by layer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bodhi_exp.core.arrays import all_finite, as_tensor, widened
from bodhi_exp.core.errors import InputError, require

_BLOCK_VALUES = 1 << 21
_BITS = (torch.int16, torch.uint16)  # torch's users pass bfloat16 to NumPy as these


@dataclass(frozen=True)
class LayerPair:
    """Features of shape (n, dim) or (images, tokens, dim), and a mask without the last axis.

    `observed` is None where the noise is yet to be simulated.
    """

    name: str
    clean: Tensor
    observed: Tensor | None
    sensitive: Tensor

    def first(self, count: int | None) -> "LayerPair":
        """Return the first images or, where there is no axis for images, the first vectors."""
        observed = None if self.observed is None else self.observed[:count]
        return LayerPair(self.name, self.clean[:count], observed, self.sensitive[:count])

    def blocks(self) -> Iterator[tuple[Tensor, Tensor | None, Tensor, Any]]:
        """Yield clean, observed, sensitive and origins for a few million values at a time."""
        has_images = self.clean.ndim == 3
        tokens = self.clean.shape[1] if has_images else 1
        step = max(1, _BLOCK_VALUES // (tokens * self.clean.shape[-1]))
        for first in range(0, len(self.clean), step):
            part = slice(first, first + step)
            clean = self._checked(self.clean[part], "clean")
            observed = None if self.observed is None else self._checked(self.observed[part], "observed")
            rows = first * tokens + np.arange(len(clean))
            origins = np.divmod(rows, tokens) if has_images else (np.full_like(rows, -1), rows)
            yield clean, observed, self.sensitive[part].flatten(), np.column_stack(origins)

    def _checked(self, values: Tensor, role: str) -> Tensor:
        values = values.flatten(0, -2).cpu()
        if not values.is_floating_point():
            values = values.double()
        if not all_finite(widened(values)):
            raise InputError(
                f"Layer {self.name} of {role} holds NaN or infinity: find where they arise, or drop those vectors."
            )
        return values


def _named(layers: Any, axes: int, role: str, precision: str | None) -> dict[str, Any]:
    """Return layers by name. A list is one layer if its items have fewer than `axes` axes, so are its rows."""
    if isinstance(layers, Mapping):
        return {str(name): layer for name, layer in layers.items()}
    if isinstance(layers, list | tuple) and all(
        x is None or as_tensor(x, role, precision).ndim >= axes for x in layers
    ):
        return {str(index): layer for index, layer in enumerate(layers)}
    return {"0": layers}


def _mask(values: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    if values is None:
        return torch.ones((), dtype=torch.bool).expand(shape)
    mask = as_tensor(values, f"Layer {name} of sensitive").cpu()
    mask = mask.squeeze(1) if mask.ndim == 4 else mask  # a map's mask often keeps a channel axis
    if mask.shape != shape:
        raise InputError(
            f"Layer {name} of sensitive has shape {tuple(mask.shape)}: give {shape}, a flag per vector."
        )
    if not ((mask == 0) | (mask == 1)).all():
        raise InputError(f"Layer {name} of sensitive is not boolean: give a mask, not indices or scores.")
    return mask.bool()


def _pair(name: str, clean: Any, observed: Any, sensitive: Any, precision: str | None) -> LayerPair:
    clean = as_tensor(clean, f"Layer {name} of clean", precision)
    observed = None if observed is None else as_tensor(observed, f"Layer {name} of observed", precision)
    if precision == "bfloat16" and observed is not None and observed.dtype in _BITS:
        clean, observed = (
            one.view(torch.bfloat16) if one.dtype in _BITS else one for one in (clean, observed)
        )
    shape, other = tuple(clean.shape), tuple((clean if observed is None else observed).shape)
    if clean.ndim not in (2, 3, 4) or not clean.numel():
        shapes = "(vectors, dim), (images, tokens, dim) or (images, channels, height, width)"
        raise InputError(f"Layer {name} has shape {shape}: give {shapes}, with no empty axis.")
    if shape != other:
        raise InputError(
            f"Layer {name} is {shape} in clean but {other} in observed: give the same vectors in both."
        )
    if clean.ndim < 4:
        return LayerPair(name, clean, observed, _mask(sensitive, name, shape[:-1]))
    mask = _mask(sensitive, name, (shape[0], *shape[2:])).flatten(1)
    return LayerPair(name, clean.flatten(2).mT, None if observed is None else observed.flatten(2).mT, mask)


def pair_layers(clean: Any, observed: Any, sensitive: Any, precision: str | None = None) -> list[LayerPair]:
    """Pair arrays, lists of them (by position) or mappings of them (by name), refusing any mismatch.

    Args:
        precision: The format of features that are given as raw bits.
    """
    layers = _named(clean, 2, "clean", precision)
    require((layers, "clean has no layers: give at least one array."))
    partners = {}
    for role, given, axes in (("observed", observed, 2), ("sensitive", sensitive, 1)):
        named = dict.fromkeys(layers) if given is None else _named(given, axes, role, precision)
        if len(layers) == len(named) == 1 and not (isinstance(clean, Mapping) and isinstance(given, Mapping)):
            named = dict(zip(layers, named.values(), strict=True))
        if named.keys() != layers.keys():
            raise InputError(
                f"clean has the layers {list(layers)}, but {role} has {list(named)}: give the same in both."
            )
        absent = [name for name, layer in named.items() if layer is None]
        if absent and role == "observed" and given is not None:
            raise InputError(f"observed has None for the layers {absent}.")
        partners[role] = named
    return [
        _pair(name, layer, partners["observed"][name], partners["sensitive"][name], precision)
        for name, layer in layers.items()
    ]
