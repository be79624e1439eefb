"""One pass over a layer's residuals, keeping only what the checks need. Units are the declared scale."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special

from bodhi_exp.audit.checks.rounding import detect_precision, rounding_gaps, scale_margin
from bodhi_exp.core.arrays import dot
from bodhi_exp.mechanisms.families import Family, Floats
from bodhi_exp.mechanisms.noise import Noise

Ints = NDArray[np.integer[Any]]

CHUNK_VALUES = 1 << 17
HISTOGRAM_SHIFT = 19  # bins are a float32's sign, exponent and top four fraction bits
SIGNATURE_VALUES = 8
MAX_SIGNATURES = 1 << 15
NEARLY = 0.05  # standard deviations; independent noise comes that close at most this often
_SUSPECTS_KEPT = 1000


@dataclass(frozen=True)
class Totals:
    """Sums along each vector, down each channel, or over whole layers."""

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
        return Totals(*(np.sum(value) for value in vars(self).values()))

    @property
    def mean_square_gap(self) -> Any:
        return self.square_gaps / np.maximum(self.count, 1)

    def ratio(self, law: Family) -> Any:
        """Return the most likely scale."""
        return (self.energy / np.maximum(self.count, 1)) ** (1 / law.power)

    def ratio_bounds(self, law: Family) -> tuple[Any, Any]:
        """Return the least and the most that `ratio` can have been before rounding."""
        ratio = self.ratio(law)
        margin = scale_margin(ratio, self.mean_square_gap, self.count)
        return np.maximum(ratio - margin, 0), ratio + margin

    def scale_p(self, law: Family) -> Any:
        shape = np.maximum(self.count, 1) / law.power
        low, high = (shape * bound**law.power for bound in self.ratio_bounds(law))
        tail = np.minimum(special.gammainc(shape, high), special.gammaincc(shape, low))
        return np.where(self.count > 0, np.minimum(2 * tail, 1), 1)

    def coverage_p(self, layer: "Totals", law: Family) -> Any:
        # Weaker noise leaves more values unchanged, which is the scale check's finding and not this one's.
        expected = self.unchanged_by_chance / (
            min(layer.ratio(law), 1) if layer.unchanged < layer.count / 2 else 1
        )
        excess = self.unchanged >= np.where(self.unchanged > 1, expected + 1, 1)
        rate = np.minimum(expected / np.maximum(self.count, 1), 1)
        tail = special.betainc(np.maximum(self.unchanged, 1), self.count - self.unchanged + 1, rate)
        return np.where(excess, tail, 1)  # the binomial tail bounds that of unequal rates (Hoeffding, 1956)

    def mean_p(self) -> Any:
        return symmetric_p(self.total, self.squares, self.mean_square_gap * np.sqrt(self.count) / 8)


def symmetric_p(total: Any, squares: Any, allowance: Any = 0) -> Any:
    """Bound the chance of so large a sum of independent, symmetric terms, whatever their law.

    Args:
        allowance: How many standard deviations rounding could explain.
    """
    score = np.maximum(np.abs(total) / np.sqrt(np.maximum(squares, 1e-300)) - allowance, 0)
    return np.minimum(2 * np.exp(-0.5 * np.square(score)), 1)


class Suspects:
    """The vectors with the smallest p-values in one test; `rows` hold p, effect, image and vector."""

    def __init__(self) -> None:
        self.rows: Floats = np.empty((0, 4))

    def add(self, p: Floats, effect: Floats, origins: Ints) -> None:
        if (notable := p < 0.01).any():
            rows = np.vstack([self.rows, np.column_stack([p[notable], effect[notable], origins[notable]])])
            self.rows = rows[np.argsort(rows[:, 0], kind="stable")[:_SUSPECTS_KEPT]]


class LayerTally:
    """Call `add` with any number of vectors at a time, then `flush`."""

    def __init__(
        self, name: str, dim: int, noise: Noise, precision: torch.dtype | None, rng: np.random.Generator
    ):
        self.name, self.dim, self.noise, self.rng = name, dim, noise, rng
        self._declared_precision = precision
        self.precision = precision
        self.vectors = 0
        self.channels = Totals(*np.zeros((7, dim)))
        self.sums: Counter[str] = Counter()
        self.histogram = np.zeros(1 << (32 - HISTOGRAM_SHIFT), dtype=np.int64)
        self.largest = (0.0, 0.0)  # bounds on the largest |r| before rounding
        self.suspects = {test: Suspects() for test in ("scale", "coverage", "mean", "clipping")}
        self.signatures: list[tuple[Floats, Ints]] = []
        self.block: Floats = np.empty((0, dim), dtype=np.float32)  # the first vectors' residuals
        self.block_origins: Ints = np.empty((0, 2), dtype=np.int64)
        self._pending: list[tuple[Floats, Floats, Ints]] = []
        self._pending_values = 0

    @property
    def totals(self) -> Totals:
        return self.channels.summed()

    @property
    def ratio(self) -> float:
        return float(self.totals.ratio(self.noise.law))

    def add(self, clean: Floats, observed: Floats, origins: Ints) -> None:
        """Take vectors of shape (n, dim), and each one's image (or -1) and index, shape (n, 2)."""
        self._pending.append((clean, observed, origins))
        self._pending_values += clean.size
        if self._pending_values >= CHUNK_VALUES:
            self.flush()

    def flush(self) -> None:
        if self._pending_values:
            clean, observed, origins = (np.concatenate(parts) for parts in zip(*self._pending, strict=True))
            self._digest(clean, observed, origins)
        self._pending, self._pending_values = [], 0

    def _digest(self, clean: Floats, observed: Floats, origins: Ints) -> None:
        law, clipped = self.noise.law, self.noise.clip_norm is not None
        base = self.noise.clip(torch.from_numpy(clean)).numpy()
        self.precision = self._declared_precision or detect_precision(observed)
        gaps, clean_gaps, live, fine = rounding_gaps(base, observed, self.precision, self.noise)
        residuals = (
            ((observed - base) / self.noise.noise_scale).clip(-1e15, 1e15).astype(np.float32, copy=False)
        )
        if gaps.ndim:
            residuals *= live
        sizes = np.abs(residuals)
        window = clean_gaps * (2 if clipped else 0.5)
        unchanged = (sizes < window) | ((observed == clean) & live) if clipped else sizes < window
        # The gap around a power of two is half as wide again as the one below it.
        chance = np.minimum(law.peak * (3 * window + clipped * clean_gaps), 1)
        squares = np.square(residuals)
        terms = [
            live,
            sizes if law.power == 1 else squares,
            residuals,
            squares,
            np.square(gaps),
            unchanged,
            chance,
        ]
        rows, columns = (Totals(*(_sum(term, sizes.shape, axis) for term in terms)) for axis in (1, 0))

        self.vectors += len(clean)
        self.channels += columns
        self.sums["clean vectors"] += int(((rows.unchanged == rows.count) & (rows.count > 0)).sum())
        bounds = (
            ((sizes - gaps).max(), (sizes + gaps).max())
            if gaps.ndim
            else sizes.max() + np.array([-gaps, gaps])
        )
        self.largest = max(self.largest[0], float(bounds[0])), max(self.largest[1], float(bounds[1]))
        counts = np.maximum(rows.count, 1)
        self.suspects["scale"].add(rows.scale_p(law), rows.ratio(law), origins)
        self.suspects["coverage"].add(rows.coverage_p(self.totals, law), rows.unchanged / counts, origins)
        self.suspects["mean"].add(rows.mean_p(), rows.total / counts, origins)

        if gaps.ndim:  # spreading each value over its gap leaves an error of second order
            residuals = residuals + gaps * (self.rng.random(gaps.shape, dtype=np.float32) - 0.5)
        bits = (residuals[live] if gaps.ndim else residuals.ravel()).view(np.uint32)
        self.histogram += np.bincount(bits >> HISTOGRAM_SHIFT, minlength=len(self.histogram))
        # Too coarse a gap ties a residual's sign to its feature; a zero drops out of every sum below.
        usable = residuals * fine if gaps.ndim else residuals * ~unchanged
        signs = np.sign(usable)
        self._relate_neighbours(signs)
        self._seek_constraints(usable)
        self._relate_to_features(signs if law.power == 1 else usable, clean, base, rows, origins)
        self._keep_samples(usable, unchanged, origins)

    def _relate_neighbours(self, signs: Floats) -> None:
        flat = signs.ravel()
        for axis, lag in (("channels", 1), ("vectors", self.dim)):
            self.sums[f"{axis} agreement"] += int(dot(flat[lag:], flat[:-lag]))
            self.sums[f"{axis} pairs"] += flat.size - lag

    def _seek_constraints(self, residuals: Floats) -> None:
        """Count vectors whose noise sums to nearly zero, or has nearly the norm of the one before."""
        counts = np.count_nonzero(residuals, axis=1)
        totals, squares = (
            _sum(term, residuals.shape, 1)[counts >= 16] for term in (residuals, np.square(residuals))
        )
        self.sums["sum trials"] += len(totals)
        self.sums["sum hits"] += int((np.abs(totals) < NEARLY * np.sqrt(squares)).sum())
        first, second = squares[: len(squares) // 2 * 2].reshape(-1, 2).T
        self.sums["norm trials"] += len(first)
        self.sums["norm hits"] += int(
            (np.abs(first - second) < NEARLY * (first + second) / self.dim**0.5).sum()
        )

    def _relate_to_features(
        self, scores: Floats, clean: Floats, base: Floats, rows: Totals, origins: Ints
    ) -> None:
        scale = self.noise.noise_scale
        centred = base - base.mean(axis=0)
        spread = max(float(centred.max()), -float(centred.min()), 1e-30)  # keeps float32 squares finite
        products = np.multiply(centred, 1 / spread, out=centred)
        products *= scores
        sums: Any = self.sums
        sums["feature products"] += float(products.sum()) * spread / scale
        sums["feature squares"] += dot(products, products) * (spread / scale) ** 2
        if self.noise.clip_norm is None:
            return
        excess = (clean - base).astype(np.float64) / scale  # what a skipped clip would leave in the residual
        products = scores * excess
        totals, squares, excesses = (
            products.sum(axis=1),
            np.square(products).sum(axis=1),
            np.square(excess).sum(axis=1),
        )
        p = symmetric_p(np.maximum(totals, 0), squares, np.sqrt(rows.square_gaps) / 2)
        self.suspects["clipping"].add(p, np.sqrt(excesses), origins)
        sums.update(
            {"clip products": totals.sum(), "clip squares": squares.sum(), "clip excess": excesses.sum()}
        )

    def _keep_samples(self, residuals: Floats, unchanged: NDArray[np.bool_], origins: Ints) -> None:
        if (room := max(192, math.ceil(CHUNK_VALUES / self.dim)) - len(self.block)) > 0:
            self.block = np.vstack([self.block, residuals[:room]])
            self.block_origins = np.vstack([self.block_origins, origins[:room]])
        if (room := MAX_SIGNATURES - (self.vectors - len(residuals))) > 0:
            first = residuals[:room, :SIGNATURE_VALUES]
            noised = (first != 0).all(axis=1) & ~unchanged[:room, :SIGNATURE_VALUES].all(axis=1)
            self.signatures.append((first[noised], origins[:room][noised]))


def _sum(term: Any, shape: tuple[int, ...], axis: int) -> Floats:
    """Sum an array, or a scalar that stands for a constant one, along an axis."""
    if not term.ndim:
        return np.full(shape[1 - axis], float(term) * shape[axis])
    if term.dtype == bool and not term.any():
        return np.zeros(shape[1 - axis])
    # Torch sums in a cascade along either axis; NumPy loses digits going down columns.
    return torch.from_numpy(term).sum(dim=axis).double().numpy()
