"""Gaussian mixtures (Eq. 6), fitted by EM to many independent sets at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.core.arrays import Array, as_vectors, library
from bodhi_exp.core.constraints import Count, CountOrZero, NonNegative, checked
from bodhi_exp.core.devices import statistics_device
from bodhi_exp.core.errors import require
from bodhi_exp.core.parallel import map_on_cores
from bodhi_exp.core.streams import stream
from bodhi_exp.mixture.covariances import DIAGONAL, Covariance
from bodhi_exp.mixture.products import Statistics, is_compiled, statistics_of

VARIANCE_FLOOR = 1e-8  # of each dimension's variance in the data
# Above this mean^2 / variance, float32 cannot hold the difference E[x^2] - E[x]^2.
_SINGLE_PRECISION_LIMIT = 3e3
_CPU_CHUNK_VALUES = 1_000_000  # these fits run all their iterations inside the processor's cache
_GPU_CHUNK_VALUES = 1 << 27
_SEEDING_CANDIDATES = 6

Start = tuple[Array, Array, Array]  # weights, means and variances, for each fit or once for all


@dataclass(frozen=True)
class Mixture:
    """Fitted mixtures. Every field has the data's leading dimensions.

    Args:
        weights: Shape (..., K).
        means: Shape (..., K, dim).
        variances: Shape (..., K, dim), or (..., K, dim, dim) for full covariance.
        log_likelihood: The mean per vector, at the returned parameters.
        iterations: How many EM steps were taken.
        converged: Whether the tolerance was met.
        collapsed: Whether some component holds fewer than two vectors.
    """

    weights: Any
    means: Any
    variances: Any
    log_likelihood: Any
    iterations: Any
    converged: Any
    collapsed: Any

    def parts(self) -> list[Any]:
        """Return the fields in the constructor's order."""
        return [getattr(self, field.name) for field in fields(self)]

    def map(self, function: Callable[[Any], Any]) -> "Mixture":
        """Return the mixture with a function applied to every field, as to slice or move them all."""
        return Mixture(*map(function, self.parts()))


def _for_speed(values: Tensor) -> Array:
    """EM's steps are small, and on a CPU NumPy takes them faster than torch."""
    return values.numpy() if values.is_cpu else values


def _centred(x: Array) -> tuple[Array, Array, Array]:
    """Return x less its means, those means, and its standard deviations."""
    xp = library(x)
    averaging = xp.full_like(x[:1, :, :1].mT, 1 / x.shape[1])
    centre = averaging @ x
    centred = x - centre
    scale = xp.sqrt(xp.einsum("fnd,fnd->fd", centred, centred) / x.shape[1])[:, None]
    if (abs(centre) > 100 * scale).any():  # the mean's own rounding error would pass for variance
        remainder = centred.mean(axis=1, keepdims=True)
        centred, centre = centred - remainder, centre + remainder
        scale = xp.sqrt((centred * centred).mean(axis=1, keepdims=True))
    return centred, centre, scale


def _seeded_partition(x: Tensor, components: int, seed: int) -> Tensor:
    """Assign each vector to the nearest of some greedy k-means++ centres; shape (fits, K, n)."""
    draws = torch.from_numpy(stream(seed, "mixture").random((components, _SEEDING_CANDIDATES))).to(x)
    fits, n, _ = x.shape
    each = torch.arange(fits, device=x.device)
    norms = torch.linalg.vector_norm(x, dim=2).square()
    nearest, centres = torch.ones_like(norms), []
    for component, uniform in enumerate(draws):
        mass = nearest.cumsum(dim=1)
        picks = torch.searchsorted(mass, uniform * mass[:, -1:]).clamp(max=n - 1)
        offsets = norms[:, None, :] + norms.gather(1, picks)[..., None]
        distances = torch.baddbmm(offsets, x[each[:, None], picks], x.mT, alpha=-2).clamp_(min=0)
        merged = distances.minimum(nearest[:, None, :]) if component else distances
        best = merged.sum(dim=2).argmin(dim=1)
        nearest = merged[each, best]
        centres.append(distances[each, best])
    labels = torch.stack(centres, dim=2).argmin(dim=2)
    return (labels[:, None, :] == torch.arange(components, device=x.device)[:, None]).to(x.dtype)


@dataclass(frozen=True)
class Em:
    """EM on standardised data, so that the floor and the stopping rule do not depend on its units.

    A fit stops when its log-likelihood changes by less than `tol` of itself.
    """

    components: int = 4
    max_iter: int = 100
    tol: float = 1e-5
    covariance: Covariance = DIAGONAL

    def fit(self, x: Tensor, *, seed: int = 0, start: Start | None = None) -> Mixture:
        """Fit each set in x, shape (fits, n, dim), from `start` or from its own seeded start."""
        x = x if self.covariance is DIAGONAL else x.double()
        terms = 2 * x.shape[2] if self.covariance is DIAGONAL else 2 * x.shape[2] ** 2
        terms = x.shape[2] if is_compiled(_for_speed(x), self.covariance) else terms
        budget = _CPU_CHUNK_VALUES if x.is_cpu else _GPU_CHUNK_VALUES
        step = max(1, budget // (x.shape[1] * terms))

        def fit_from(first: int) -> Mixture:
            rows = slice(first, first + step)
            shared = (part.expand(len(x), *part.shape[1:]) for part in start or ())
            vectors, *own_start = (_for_speed(part[rows].to(x)) for part in (x, *shared))
            return self._fit_chunk(vectors, seed, own_start).map(torch.as_tensor)

        firsts = range(0, len(x), step)
        chunks = map_on_cores(fit_from, firsts) if x.is_cpu else [fit_from(first) for first in firsts]
        return Mixture(
            *(torch.cat(parts) for parts in zip(*(chunk.parts() for chunk in chunks), strict=True))
        )

    def _fit_chunk(self, x: Array, seed: int, start: Sequence[Array]) -> Mixture:
        xp = library(x)
        centred, centre, scale = _centred(x)
        widest = xp.amax(scale, axis=2, keepdims=True)
        scale = xp.where(scale > 0, scale, widest + (widest == 0))
        statistics, units = statistics_of(centred, scale, self.covariance), self.covariance.units(scale)
        if start:
            initial = start[0], (start[1] - centre) / scale, start[2] / units
        else:
            partition = xp.asarray(_seeded_partition(torch.as_tensor(centred), self.components, seed))
            initial = self._maximise(partition.sum(axis=2), statistics.weigh(partition), *x.shape[1:])
        fit, imprecise = self._iterate(statistics, initial)
        result = replace(
            fit,
            means=fit.means * scale + centre,
            variances=fit.variances * units,
            log_likelihood=fit.log_likelihood - xp.log(scale).sum(axis=(1, 2)),
        )
        if x.dtype != xp.float64 and imprecise.any():
            again, *own_start = (xp.asarray(part[imprecise], dtype=xp.float64) for part in (x, *start))
            for part, better in zip(
                result.parts(), self._fit_chunk(again, seed, own_start).parts(), strict=True
            ):
                part[imprecise] = xp.asarray(better, dtype=part.dtype)
        return result

    def _maximise(self, counts: Array, sums: Array, n: int, dim: int) -> Start:
        counts = counts + 1e-15
        return counts / n, *self.covariance.update(sums / counts[..., None], dim, VARIANCE_FLOOR)

    def _iterate(self, statistics: Statistics, state: Start) -> tuple[Mixture, Array]:
        """Run EM, and also return which fits need double precision."""
        xp, (fits, n, _) = library(statistics.values), statistics.values.shape
        limit = math.inf if statistics.values.dtype == xp.float64 else _SINGLE_PRECISION_LIMIT
        index = xp.arange(fits, device=statistics.values.device)
        running, previous = index >= 0, xp.full_like(state[0][:, 0], math.inf)
        results = [xp.empty_like(part) for part in (*state, previous, index, running, running)]
        for step in range(self.max_iter + 1):
            coefficients, offsets = self.covariance.natural(*state[1:])
            counts, sums, likelihood = statistics.expect(coefficients, offsets + xp.log(state[0]))
            converged = abs(likelihood - previous) < self.tol * abs(likelihood)
            imprecise = xp.amax(state[1] * state[1] / self.covariance.diagonal(state[2]), axis=(1, 2)) > limit
            stopping = running if step == self.max_iter else running & (converged | imprecise)
            if stopping.any():
                values = (*state, likelihood, xp.full_like(index, step), converged, imprecise)
                for result, value in zip(results, values, strict=True):
                    result[index[stopping]] = value[stopping]
                running = running & ~stopping
                if not running.any():
                    break
                if running.sum() <= 0.6 * len(running):  # copying costs about one iteration
                    statistics, counts, sums = statistics.select(running), counts[running], sums[running]
                    likelihood, index, running = likelihood[running], index[running], running[running]
            state, previous = self._maximise(counts, sums, n, state[1].shape[2]), likelihood
        *parts, needs_double = results
        return Mixture(*[*parts, (parts[0] * n < 1.5).any(axis=1)]), needs_double


@checked
def fit_mixture(
    x: Any, components: Count = 4, max_iter: Count = 100, tol: NonNegative = 1e-5, seed: CountOrZero = 0
) -> Mixture:
    """Fit a diagonal-Gaussian mixture to each set of vectors.

    Args:
        x: An array or tensor of shape (..., n, dim). The result holds tensors if it is one, else arrays.
        tol: Stop when the log-likelihood changes by less than this share. 0 runs all iterations.
    """
    vectors = as_vectors(x, "x")
    vectors = vectors.to(statistics_device(vectors.device))
    *batch, n, dim = vectors.shape
    require((n >= components, f"x has {n} vectors, too few for components={components}: lower it."))
    fit = Em(components, max_iter, tol).fit(vectors.reshape(-1, n, dim), seed=seed)
    fit = fit.map(lambda part: part.reshape((*batch, *part.shape[1:])))
    return fit if isinstance(x, Tensor) else fit.map(lambda part: part.numpy()[()])
