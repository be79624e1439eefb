"""The noise laws, at unit scale.

Both have a density proportional to exp(-|u|^p / p), so the sum of |u|^p / p over n values is Gamma(n / p).
That one fact gives the exact scale test and its interval.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.floating[Any]]


FamilyName = Literal["laplace", "gaussian"]


class Family(ABC):
    """A symmetric law of noise at unit scale, with a density proportional to exp(-|u|^power / power)."""

    title: str
    power: int  # also the norm that clipping bounds
    variance: float
    peak: float  # the density at zero

    @abstractmethod
    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
        """Draw independent float32 values at unit scale."""

    @abstractmethod
    def draw_sums(self, shape: tuple[int, ...], terms: Floats, rng: np.random.Generator) -> Floats:
        """Draw sums of `terms[j]` values over their square root, for each j on the last axis."""

    @abstractmethod
    def cdf(self, values: Floats) -> Floats:
        """Return the chance that a draw is at most each value."""


class Laplace(Family):
    """The Laplace law with b = 1, which goes with a clip of the L1 norm."""

    title, power, variance, peak = "Laplace", 1, 2.0, 0.5

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
        values = rng.standard_exponential(shape, dtype=np.float32)
        signs = np.unpackbits(np.frombuffer(rng.bytes(values.size // 8 + 1), np.uint8), count=values.size)
        values *= (2 * signs.view(np.int8) - 1).reshape(shape)
        return values

    def draw_sums(self, shape: tuple[int, ...], terms: Floats, rng: np.random.Generator) -> Floats:
        # A sum of m Laplace values is a normal value whose variance is twice a Gamma(m) value.
        counts = terms[0] if (terms == terms[0]).all() else terms  # NumPy is faster with a scalar
        variances = rng.standard_gamma(counts, shape, dtype=np.float32) * (2 / terms)
        return np.asarray(np.sqrt(variances) * rng.standard_normal(shape, dtype=np.float32))

    def cdf(self, values: Floats) -> Floats:
        return np.asarray(0.5 - 0.5 * np.sign(values) * np.expm1(-np.abs(values)))


class Gaussian(Family):
    """The normal law with sigma = 1, which goes with a clip of the L2 norm."""

    title, power, variance, peak = "Gaussian", 2, 1.0, 1 / math.sqrt(2 * math.pi)

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
        return rng.standard_normal(shape, dtype=np.float32)

    def draw_sums(self, shape: tuple[int, ...], terms: Floats, rng: np.random.Generator) -> Floats:
        return self.draw(shape, rng)

    def cdf(self, values: Floats) -> Floats:
        return np.asarray(special.ndtr(values))


FAMILIES: dict[FamilyName, Family] = {"laplace": Laplace(), "gaussian": Gaussian()}
