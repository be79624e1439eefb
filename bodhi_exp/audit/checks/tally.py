"""One pass over a layer's residuals, keeping only what the checks need. Units are the declared scale."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.audit.checks.clamping import Extreme
from bodhi_exp.audit.checks.coarse import CoarseSample
from bodhi_exp.audit.checks.grids import detect_grid
from bodhi_exp.audit.checks.rounding import Rounding, detect_precision, spacing
from bodhi_exp.audit.checks.signatures import BITS, Signatures
from bodhi_exp.audit.checks.spanning import SpanningSample
from bodhi_exp.audit.checks.totals import Places, Totals, symmetric_p
from bodhi_exp.core.arrays import PRECISIONS, dot
from bodhi_exp.mechanisms.families import Floats
from bodhi_exp.mechanisms.noise import Noise

Ints = NDArray[np.integer[Any]]

CHUNK_VALUES = 1 << 17
HISTOGRAM_SHIFT = 19  # bins are a float32's sign, exponent and top four fraction bits
LEADING_VALUES = 8
LEADING_VECTORS = 1 << 15
NEARLY = 0.05  # standard deviations; independent noise comes that close at most this often
_SUSPECTS_KEPT = 1000


class Suspects:
    """The vectors with the smallest p-values in one test; `rows` hold p, effect, image and vector."""

    def __init__(self) -> None:
        self.rows: Floats = np.empty((0, 4))

    def add(self, p: Floats, effect: Floats, origins: Ints) -> None:
        """Take each vector's p-value, effect and origin, and keep the most suspect so far."""
        notable = p < 0.01
        if notable.any():
            rows = np.vstack([self.rows, np.column_stack([p[notable], effect[notable], origins[notable]])])
            self.rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))[:_SUSPECTS_KEPT]]


class LayerTally:
    """The sums and samples of one layer's residuals (observed - clean) that the checks read.

    Call `add` with any number of vectors at a time, then `flush`.
    """

    def __init__(self, name: str, dim: int, noise: Noise, settings: AuditSettings, rng: np.random.Generator):
        self.name, self.dim, self.noise, self.settings, self.rng = name, dim, noise, settings, rng
        self._scale = noise.noise_scale * noise.channel_factors(dim)
        self.precision = torch.float32
        self.step = 0.0  # the widest of any grid
        self.vectors = 0
        self.channels = Totals(*np.zeros((7, dim)))
        self.totals = self.channels.summed()
        self.sums: Counter[str] = Counter()
        self.histogram = np.zeros(1 << (32 - HISTOGRAM_SHIFT), dtype=np.int64)
        self.largest = (0.0, 0.0)  # bounds on the largest |r| before rounding
        self.suspects = {test: Suspects() for test in ("scale", "coverage", "mean", "clipping")}
        self.extremes = Extreme(1), Extreme(-1)
        self.signatures = Signatures()
        self.leading: list[tuple[Floats, Ints]] = []  # the first values of the first vectors
        self.images, self.positions = Places(), Places()
        self.coarse, self.spanning = CoarseSample(), SpanningSample(dim)
        self.block: Floats = np.empty((0, dim), dtype=np.float32)  # the first vectors' residuals
        self.block_origins: Ints = np.empty((0, 2), dtype=np.int64)
        self._pending: list[tuple[Floats, Floats, Floats, Ints]] = []
        self._pending_values = 0

    @property
    def ratio(self) -> float:
        """The measured scale of the layer's noise over the declared one."""
        return float(self.totals.ratio(self.noise.law))

    def add(self, clean: Floats, base: Floats, observed: Floats, origins: Ints) -> None:
        """Take vectors of shape (n, dim): clean, clipped and observed; and each one's image (or -1) and index."""
        self._pending.append((clean, base, observed, origins))
        self._pending_values += clean.size
        if self._pending_values >= CHUNK_VALUES:
            self.flush()

    def flush(self) -> None:
        """Work the vectors that `add` has held back into the sums."""
        if self._pending_values:
            clean, base, observed, origins = zip(*self._pending, strict=True)
            whole = np.concatenate(clean)
            clipped = whole if self.noise.clip_norm is None else np.concatenate(base)
            self._digest(whole, clipped, np.concatenate(observed), np.concatenate(origins))
        self._pending, self._pending_values = [], 0

    def _rounding(self, base: Floats, observed: Floats) -> Rounding:
        self.precision = PRECISIONS.get(self.settings.precision or "") or detect_precision(observed)
        if self.settings.grid is not None:
            step: Floats | None = np.asarray(self.settings.grid)
        elif (step := detect_grid(observed, torch.finfo(self.precision).eps)) is not None:
            finest = spacing(np.abs(observed).min(keepdims=True), self.precision)
            step = step if step.max() > 1.5 * finest else None  # or it is only the format's own
        self.step = max(self.step, 0 if step is None else float(step.max()))
        for extreme in self.extremes:
            extreme.add(base, observed, self.step, self.precision)
        clipped = self.noise.clip_norm is not None
        return Rounding.of(base, observed, self.precision, step, self._scale, clipped=clipped)

    def _digest(self, clean: Floats, base: Floats, observed: Floats, origins: Ints) -> None:
        law, clipped = self.noise.law, self.noise.clip_norm is not None
        rounding = self._rounding(base, observed)
        gaps, clean_gaps, live, fine = rounding.gaps, rounding.clean_gaps, rounding.live, rounding.fine
        residuals = ((observed - base) / self._scale).clip(-1e15, 1e15).astype(np.float32, copy=False)
        if gaps.ndim:
            residuals *= live
        sizes = np.abs(residuals)
        window = clean_gaps * (2 if clipped else 0.5)
        unchanged = (sizes < window) | ((observed == clean) & live) if clipped else sizes < window
        # The gap around a power of two is half as wide again as the one below it.
        chance = np.minimum(law.peak * (3 * window + clipped * clean_gaps), 1)
        squares = np.square(residuals)
        energies = sizes if law.power == 1 else squares
        if law.power == 1 and rounding.on_grid.any():
            # Whole steps are smaller on average: by h^2 / 24 for rounded Laplace noise, and h^2 / 6 for discrete.
            energies = energies + rounding.on_grid * np.square(gaps) / 10
        terms = [live, energies, residuals, squares, np.square(gaps), unchanged, chance]  # as in `Totals`
        rows, columns = (Totals(*(_sum(term, sizes.shape, axis) for term in terms)) for axis in (1, 0))

        self.vectors += len(clean)
        self.channels += columns
        self.totals = self.channels.summed()
        self.sums["clean vectors"] += int(((rows.unchanged == rows.count) & (rows.count > 0)).sum())
        least, most = float((sizes - gaps).max()), float((sizes + gaps).max())
        self.largest = max(self.largest[0], least), max(self.largest[1], most)
        counts = np.maximum(rows.count, 1)
        self.suspects["scale"].add(rows.scale_p(law, self.settings.forgiven), rows.ratio(law), origins)
        self.suspects["coverage"].add(rows.coverage_p(self.totals, law), rows.unchanged / counts, origins)
        self.suspects["mean"].add(rows.mean_p(), rows.total / counts, origins)
        if origins[0, 0] >= 0:
            self.images.add(origins[:, 0], rows)
            self.positions.add(origins[:, 1], rows)

        exact = residuals
        if gaps.ndim:  # spreading each value over its gap leaves an error of second order
            residuals = residuals + gaps * (self.rng.random(gaps.shape, dtype=np.float32) - 0.5)
        bits = (residuals[live] if gaps.ndim else residuals.ravel()).view(np.uint32)
        self.histogram += np.bincount(bits >> HISTOGRAM_SHIFT, minlength=len(self.histogram))
        self.spanning.add(residuals, origins)
        # Too coarse a gap ties a residual's sign to its feature; a zero drops out of every sum below.
        usable = residuals * fine if gaps.ndim else residuals * ~unchanged
        signs = np.sign(usable)
        self._relate_neighbours(signs)
        self._seek_constraints(usable)
        self._relate_to_features(signs if law.power == 1 else usable, clean, base, rows, origins)
        self._keep_samples(usable, unchanged, origins)
        self._sign(usable, exact, rounding, origins)
        coarse = int(np.count_nonzero(live & ~fine)) if gaps.ndim else 0
        self.sums["coarse"] += coarse
        if coarse > 0.01 * exact.size:
            self.coarse.add(exact, live, origins)

    def _sign(self, usable: Floats, exact: Floats, rounding: Rounding, origins: Ints) -> None:
        """Keep each vector's signature. A value with no sign gets a random one, but whole steps stay as they are."""
        first = usable[:, :BITS]
        positive = first > 0
        positive[first == 0] = self.rng.random(np.count_nonzero(first == 0)) < 0.5
        if rounding.on_grid.any():
            whole, gaps = (rounding.on_grid & rounding.live)[:, :BITS], rounding.clean_gaps[:, :BITS]
            positive = np.where(whole, exact[:, :BITS] > gaps / 8, positive)
            zeros = min(1.0, self.noise.law.peak * float((gaps * whole).max()) / min(self.ratio or 1, 1))
            self.signatures.agreement = max(self.signatures.agreement, min(1, 0.52 + zeros**2 / 2))
        self.signatures.add(positive, usable, origins)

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
        # What a skipped clip would leave in the residual.
        excess = (clean - base).astype(np.float64) / self._scale
        products = scores * excess
        totals, squares = products.sum(axis=1), np.square(products).sum(axis=1)
        excesses = np.square(excess).sum(axis=1)
        p = symmetric_p(np.maximum(totals, 0), squares, np.sqrt(rows.square_gaps) / 2)
        self.suspects["clipping"].add(p, np.sqrt(excesses), origins)
        sums.update(
            {"clip products": totals.sum(), "clip squares": squares.sum(), "clip excess": excesses.sum()}
        )

    def _keep_samples(self, residuals: Floats, unchanged: NDArray[np.bool_], origins: Ints) -> None:
        if (room := max(192, math.ceil(CHUNK_VALUES / self.dim)) - len(self.block)) > 0:
            self.block = np.vstack([self.block, residuals[:room]])
            self.block_origins = np.vstack([self.block_origins, origins[:room]])
        if (room := LEADING_VECTORS - (self.vectors - len(residuals))) > 0:
            first = residuals[:room, :LEADING_VALUES]
            noised = (first != 0).all(axis=1) & ~unchanged[:room, :LEADING_VALUES].all(axis=1)
            self.leading.append((first[noised], origins[:room][noised]))


def _sum(term: Any, shape: tuple[int, ...], axis: int) -> Floats:
    """Sum an array, or a scalar that stands for a constant one, along an axis."""
    if not term.ndim:
        return np.full(shape[1 - axis], float(term) * shape[axis])
    if term.dtype == bool and not term.any():
        return np.zeros(shape[1 - axis])
    # Torch sums in a cascade along either axis; NumPy loses digits going down columns.
    return torch.from_numpy(term).sum(dim=axis).double().numpy()
