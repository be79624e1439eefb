"""Draws of the sample under the declared noise."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bodhi_exp.assessors.base import Values, Vectors
from bodhi_exp.assessors.common_space import CommonSpace
from bodhi_exp.core.streams import stream
from bodhi_exp.mechanisms.families import Floats
from bodhi_exp.mechanisms.noise import Noise


@dataclass(frozen=True)
class AdditiveReference:
    """Noise that is added to the features, and so can be drawn directly.

    Args:
        rounding: By layer, the variance that the observed values' format adds, over the noise's own.
    """

    noise: Noise
    layers: Mapping[str, Vectors]
    sample: Values
    rounding: Mapping[str, float]
    replicates: int
    seed: int

    def vectors(self, layer: str, space: CommonSpace, draws: int | None = None) -> Tensor:
        """Return a layer's clean vectors in `space` plus drawn noise, shape (draws, n, width)."""
        clean = space.project(self.layers[layer].clean)
        shape = (draws or self.replicates + 1, *clean.shape)
        noise = self.noise.law.draw_sums(shape, space.group_sizes, stream(self.seed, "reference", layer))
        scale = self.noise.noise_scale * (1 + self.rounding[layer]) ** 0.5
        return clean.add(torch.from_numpy(noise).to(clean), alpha=scale)

    def values(self) -> Floats:
        """Return the sample of single values under the declared noise, shape (replicates + 1, m)."""
        return self._values

    @cached_property
    def _values(self) -> Floats:
        return self.values_at(np.full(self.replicates + 1, self.noise.noise_scale), "reference values")

    def values_at(self, scales: Floats, role: str) -> Floats:
        """Return the value sample under noise of each scale, shape (scales, m)."""
        noised = self.sample.noised
        values = np.tile(np.where(noised, self.sample.base, self.sample.observed), (len(scales), 1))
        values[:, noised] += scales[:, None] * self.noise.law.draw(
            (len(scales), noised.sum()), stream(self.seed, role)
        )
        return values


@dataclass(frozen=True)
class SimulatedReference:
    """Noise that was added to the pixels, and sent through the backbone once for each draw."""

    layers: Mapping[str, Tensor]
    sample: Floats

    def vectors(self, layer: str, space: CommonSpace, draws: int | None = None) -> Tensor:
        """Return a layer's simulated vectors in `space`, shape (draws, n, width)."""
        return space.project(self.layers[layer][:draws])

    def values(self) -> Floats:
        """Return the sample of single values from every simulation, shape (replicates + 1, m)."""
        return self.sample
