"""Sums over residuals, and the exact tests that they allow. Units are the declared scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bodhi_exp.audit.checks.rounding import scale_margin
from bodhi_exp.mechanisms.families import Family


@dataclass(frozen=True)
class Totals:
    """Sums of residuals: along each vector, down each channel, or over whole layers."""

    count: Any  # values whose noise can survive rounding; the sums below leave out the others
    energy: Any  # sum of |r|^p
    total: Any
    squares: Any
    square_gaps: Any
    unchanged: Any
    unchanged_by_chance: Any

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def summed(self) -> "Totals":
        """Return the sums over all the vectors or channels together."""
        return Totals(*(np.sum(value) for value in vars(self).values()))

    def at(self, places: Any) -> "Totals":
        """Return the sums over some of the places."""
        return Totals(*(np.sum(value[places]) if np.ndim(value) else value for value in vars(self).values()))

    @property
    def mean_square_gap(self) -> Any:
        """The mean squared distance between the levels that the values were rounded to."""
        return self.square_gaps / np.maximum(self.count, 1)

    def ratio(self, law: Family) -> Any:
        """Return the maximum-likelihood scale of the noise, over the declared one."""
        return (self.energy / np.maximum(self.count, 1)) ** (1 / law.power)

    def ratio_bounds(self, law: Family) -> tuple[Any, Any]:
        """Return the least and the most that `ratio` can have been before rounding."""
        ratio = self.ratio(law)
        margin = scale_margin(ratio, self.mean_square_gap, self.count)
        return np.maximum(ratio - margin, 0), ratio + margin

    def scale_p(self, law: Family, forgiven: tuple[float, float]) -> Any:
        """Return the p-value for a scale from `forgiven[0]` to `forgiven[1]` times the declared one."""
        shape, (least, most) = np.maximum(self.count, 1) / law.power, self.ratio_bounds(law)
        low, high = (shape * bound**law.power for bound in (least / forgiven[1], most / forgiven[0]))
        tail = np.minimum(special.gammainc(shape, high), special.gammaincc(shape, low))
        return np.where(self.count > 0, np.minimum(2 * tail, 1), 1)

    def coverage_p(self, layer: "Totals", law: Family) -> Any:
        """Return the p-value for so many unchanged values, given the sums of their whole `layer`."""
        # Weaker noise leaves more values unchanged, which is the scale check's finding and not this one's.
        expected = self.unchanged_by_chance / (
            min(layer.ratio(law), 1) if layer.unchanged < layer.count / 2 else 1
        )
        excess = self.unchanged >= np.where(self.unchanged > 1, expected + 1, 1)
        rate = np.minimum(expected / np.maximum(self.count, 1), 1)
        tail = special.betainc(np.maximum(self.unchanged, 1), self.count - self.unchanged + 1, rate)
        return np.where(excess, tail, 1)  # the binomial tail bounds that of unequal rates (Hoeffding, 1956)

    def mean_p(self) -> Any:
        """Return the p-value for noise with a mean of zero."""
        return symmetric_p(self.total, self.squares, self.mean_square_gap * np.sqrt(self.count) / 8)


class Places:
    """What the scale check needs of each image, or of each position in an image."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, 0))

    def add(self, numbers: Any, vectors: Totals) -> None:
        """Add each vector's sums to its image or position, which `numbers` gives."""
        if (missing := int(numbers.max()) + 1 - self._sums.shape[1]) > 0:
            self._sums = np.pad(self._sums, [(0, 0), (0, max(missing, self._sums.shape[1]))])
        for sums, column in zip(
            self._sums, (vectors.count, vectors.energy, vectors.square_gaps), strict=True
        ):
            np.add.at(sums, numbers, column)

    @property
    def found(self) -> tuple[Any, Totals]:
        """The numbers of the places that have values, and their sums."""
        numbers = np.flatnonzero(self._sums[0])
        count, energy, square_gaps = self._sums[:, numbers]
        return numbers, Totals(count, energy, 0, 0, square_gaps, 0, 0)


def symmetric_p(total: Any, squares: Any, allowance: Any = 0) -> Any:
    """Bound the chance of so large a sum of independent, symmetric terms, whatever their law.

    Args:
        allowance: How many standard deviations rounding could explain.
    """
    score = np.maximum(np.abs(total) / np.sqrt(np.maximum(squares, 1e-300)) - allowance, 0)
    return np.minimum(2 * np.exp(-0.5 * np.square(score)), 1)
