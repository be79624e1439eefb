"""How large a layer's features are, and how much they were changed."""

import math
from collections.abc import Collection

import numpy as np

from bodhi_exp.mechanisms.families import Floats


def _sum_of_squares(values: Floats) -> float:
    with np.errstate(over="ignore"):
        total = float(np.square(values).sum())
    return total if 1e-20 < total < math.inf else float(np.square(values, dtype=np.float64).sum())


class Magnitudes:
    """Running sums of one layer's clean features and of the changes made to them."""

    def __init__(self, dim: int) -> None:
        self.dim = dim
        self.vectors = self.sensitive = 0
        self.absolute_error = self.sensitive_squared_error = self.squared_error = 0.0
        self._origin: Floats | None = None  # sums are taken about one vector, as the mean may be large
        self._sums = np.zeros(dim)
        self._squares = 0.0

    def add(self, clean: Floats, observed: Floats, vectors: int, other_errors: Floats | None) -> None:
        """Take the sensitive vectors, the count of all vectors, and observed - clean for the others."""
        self.vectors += vectors
        self.sensitive += len(clean)
        errors = observed - clean
        squares = _sum_of_squares(errors)
        self.absolute_error += float(np.abs(errors, out=errors).sum())
        self.sensitive_squared_error += squares
        self.squared_error += squares + (0 if other_errors is None else _sum_of_squares(other_errors))
        if len(clean):
            self._origin = clean[0].copy() if self._origin is None else self._origin
            shifted = clean - self._origin
            self._sums += shifted.sum(axis=0, dtype=np.float64)
            self._squares += _sum_of_squares(shifted)

    @property
    def scatter(self) -> float:
        """The sensitive clean values' summed squared distance from their channels' means."""
        return max(self._squares - float(self._sums @ self._sums) / max(self.sensitive, 1), 0.0)


def summarise(layers: Collection[Magnitudes]) -> dict[str, float]:
    """Return the figures for one layer, or pooled over several."""

    def over(numerator: float, denominator: float) -> float:
        return numerator / denominator if denominator else math.nan

    noised_values = sum(layer.sensitive * layer.dim for layer in layers)
    errors, scatter = sum(m.sensitive_squared_error for m in layers), sum(m.scatter for m in layers)
    return {
        "sensitive_vectors": sum(layer.sensitive for layer in layers),
        "deviation": over(sum(layer.absolute_error for layer in layers), noised_values),
        "rmse": math.sqrt(over(sum(m.squared_error for m in layers), sum(m.vectors * m.dim for m in layers))),
        "noise_to_feature": math.sqrt(over(errors, scatter)),
    }
