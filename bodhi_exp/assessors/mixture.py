"""Gaussian mixtures (Eq. 6), fitted by EM to many independent sets at once."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.assessors.covariances import DIAGONAL, Covariance
from bodhi_exp.assessors.products import Statistics
from bodhi_exp.core.arrays import as_vectors
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.core.parallel import map_on_cores
from bodhi_exp.core.streams import stream

VARIANCE_FLOOR = 1e-8  # of each dimension's variance in the data
# Above this mean^2 / variance, float32 cannot hold the difference E[x^2] - E[x]^2.
_SINGLE_PRECISION_LIMIT = 3e3
_CPU_CHUNK_VALUES = 1 << 21  # these fits run all their iterations inside the processor's cache
_GPU_CHUNK_VALUES = 1 << 27
_SEEDING_CANDIDATES = 6

Start = tuple[Tensor, Tensor, Tensor]  # weights, means and variances, for each fit or once for all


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
        return [getattr(self, field.name) for field in fields(self)]

    def map(self, function: Callable[[Any], Any]) -> "Mixture":
        return Mixture(*map(function, self.parts()))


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
        budget = _CPU_CHUNK_VALUES if x.is_cpu else _GPU_CHUNK_VALUES
        step = max(1, budget // (x.shape[1] * terms))

        @torch.inference_mode()  # each step is small, so bookkeeping shows
        def fit_from(first: int) -> Mixture:
            rows = slice(first, first + step)
            if start is None:
                return self._fit_chunk(x[rows], seed, None)
            weights, means, spreads = (part.expand(len(x), *part.shape[1:])[rows].to(x) for part in start)
            return self._fit_chunk(x[rows], seed, (weights, means, spreads))

        firsts = range(0, len(x), step)
        chunks = map_on_cores(fit_from, firsts) if x.is_cpu else [fit_from(first) for first in firsts]
        return Mixture(
            *(torch.cat(parts) for parts in zip(*(chunk.parts() for chunk in chunks), strict=True))
        )

    def _fit_chunk(self, x: Tensor, seed: int, start: Start | None) -> Mixture:
        centre = x.mean(dim=1, keepdim=True)
        centred = x - centre
        # A rounded mean leaves a remainder, which would give a constant column a variance.
        centre, centred = centre + (remainder := centred.mean(dim=1, keepdim=True)), centred.sub_(remainder)
        scale = centred.square().mean(dim=1, keepdim=True).sqrt()
        widest = scale.amax(dim=2, keepdim=True)
        scale = torch.where(scale > 0, scale, torch.where(widest > 0, widest, 1.0))
        statistics = Statistics(self.covariance.statistics(centred, scale))
        units = self.covariance.units(scale)
        if start is None:
            initial = self._maximise(
                _seeded_partition(centred, self.components, seed), statistics, x.shape[2]
            )
        else:
            initial = start[0], (start[1] - centre) / scale, start[2] / units
        fit, imprecise = self._iterate(statistics, initial)
        result = Mixture(
            fit.weights,
            fit.means * scale + centre,
            fit.variances * units,
            fit.log_likelihood - scale.log().sum(dim=(1, 2)),
            *fit.parts()[4:],
        )
        if x.dtype != torch.float64 and imprecise.any():
            device = "cpu" if x.is_mps else x.device
            again, *own_start = (part[imprecise].to(device).double() for part in (x, *(start or ())))
            precise = self._fit_chunk(
                again, seed, (own_start[0], own_start[1], own_start[2]) if start else None
            )
            for part, better in zip(result.parts(), precise.parts(), strict=True):
                part[imprecise] = better.to(part)
        return result

    def _maximise(self, responsibilities: Tensor, statistics: Statistics, dim: int) -> Start:
        counts = responsibilities.sum(dim=2).clamp_(min=1e-15)
        moments = statistics.weigh(responsibilities).div_(counts[..., None])
        return counts / responsibilities.shape[2], *self.covariance.update(moments, dim, VARIANCE_FLOOR)

    def _expect(
        self, statistics: Statistics, weights: Tensor, means: Tensor, spreads: Tensor
    ) -> tuple[Tensor, Tensor]:
        coefficients, offsets = self.covariance.natural(means, spreads)
        logits = statistics.score(coefficients).add_((offsets + weights.log())[..., None])
        peaks = logits.amax(dim=1, keepdim=True)
        densities = logits.sub_(peaks).clamp_(min=-50).exp_()  # subnormal numbers are a hundred times slower
        totals = densities.sum(dim=1, keepdim=True)
        return densities.div_(totals), totals.log_().add_(peaks).mean(dim=(1, 2))

    def _iterate(self, statistics: Statistics, state: Start) -> tuple[Mixture, Tensor]:
        """Run EM, and also return which fits need double precision."""
        fits, n, _ = statistics.values.shape
        limit = torch.inf if statistics.values.dtype == torch.float64 else _SINGLE_PRECISION_LIMIT
        index = torch.arange(fits, device=statistics.values.device)
        running = torch.ones_like(index, dtype=torch.bool)
        previous = statistics.values.new_full((fits,), torch.inf)
        results = [*(part.new_empty(part.shape) for part in (*state, previous, index, running, running))]
        for step in range(self.max_iter + 1):
            responsibilities, likelihood = self._expect(statistics, *state)
            converged = (likelihood - previous).abs() < self.tol * likelihood.abs()
            imprecise = ~((state[1].square() / self.covariance.diagonal(state[2])).amax(dim=(1, 2)) < limit)
            stopping = running if step == self.max_iter else running & (converged | imprecise)
            if stopping.any():
                rows = stopping.nonzero()[:, 0]
                values = (*state, likelihood, torch.full_like(index, step), converged, imprecise)
                for result, value in zip(results, values, strict=True):
                    result.index_copy_(0, index[rows], value.index_select(0, rows))
                running = running & ~stopping
                if not len(kept := running.nonzero()[:, 0]):
                    break
                if len(kept) <= 0.6 * len(running):  # copying costs about one iteration
                    statistics, responsibilities = statistics.select(kept), responsibilities[kept]
                    likelihood, index, running = likelihood[kept], index[kept], running[kept]
            state, previous = self._maximise(responsibilities, statistics, state[1].shape[2]), likelihood
        *parts, needs_double = results
        return Mixture(*[*parts, (parts[0] * n < 1.5).any(dim=1)]), needs_double


def fit_mixture(
    x: Any, components: int = 4, max_iter: int = 100, tol: float = 1e-5, seed: int = 0
) -> Mixture:
    """Fit a diagonal-Gaussian mixture to each set of vectors.

    Args:
        x: An array or tensor of shape (..., n, dim). The result holds tensors if it is one, else arrays.
        tol: Stop when the log-likelihood changes by less than this share. 0 runs all iterations.
    """
    require(
        at_least("components", components, 1),
        at_least("max_iter", max_iter, 1),
        at_least("seed", seed, 0),
        (isinstance(tol, Real) and tol >= 0, f"tol={tol} must be 0 or more."),
    )
    vectors = as_vectors(x, "x")
    *batch, n, dim = vectors.shape
    require((n >= components, f"x has {n} vectors, too few for components={components}: lower it."))
    fit = Em(components, max_iter, tol).fit(vectors.reshape(-1, n, dim), seed=seed)
    fit = fit.map(lambda part: part.reshape((*batch, *part.shape[1:])))
    return fit if isinstance(x, Tensor) else fit.map(lambda part: part.numpy()[()])
