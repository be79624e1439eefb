"""EMPA (Eq. 6 to 9): comparing Gaussian mixtures that are fitted to observed and to simulated features.

Its score, BAS, is the distance between two mixtures' parameters, and Bias is the distance between their
weights. Draws of the declared noise give the null distribution that the paper's score lacks.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from bodhi_exp.assessors.base import Assessment, Evidence
from bodhi_exp.assessors.common_space import CommonSpace
from bodhi_exp.assessors.references import AdditiveReference
from bodhi_exp.core.constraints import Checked, Count, NonNegative
from bodhi_exp.core.parallel import map_on_cores
from bodhi_exp.core.streams import stream
from bodhi_exp.mixture.covariances import COVARIANCES
from bodhi_exp.mixture.em import Em, Mixture, Start

Key = str | None  # a layer's name, or _OVERALL
_OVERALL = None  # the fit to all layers' vectors together
_MAX_FULL_WIDTH = 64
_SHIFT, _BIAS = 3, 4  # columns of the statistics
_FRESH_DRAWS, _LEAST_SHORTFALL = 20, 0.002
_BISECTIONS = 7  # which resolve a shortfall to a twentieth of itself


def matched_parameters(fits: Mixture, target: Mixture | None) -> tuple[Tensor, Tensor]:
    """Return each fit's parameters as one row (psi, Eq. 7), and its weights.

    The components are put in the order that is nearest to `target`'s, if there is one.
    """
    rows = [
        torch.cat([fit.weights[..., None], fit.means, fit.variances.flatten(2)], dim=2).cpu().double()
        for fit in (fits, target or fits)
    ]
    if target is not None:
        costs = torch.cdist(rows[1], rows[0], compute_mode="donot_use_mm_for_euclid_dist").square().numpy()
        order = torch.from_numpy(np.stack([linear_sum_assignment(cost)[1] for cost in costs]))
        rows[0] = rows[0].take_along_dim(order[..., None], dim=1)
    return rows[0].flatten(1), rows[0][..., 0]


def max_statistic_p(statistics: Tensor) -> tuple[float, Tensor]:
    """Return the Monte Carlo p-value of row 0 among the other rows, overall and for each set.

    Args:
        statistics: Shape (1 + replicates, sets, kinds). The first kind is BAS, which is suspect only when
            large; the others are suspect either way. All rows are treated alike, so the test is exact.
    """

    def standardised(values: Tensor) -> Tensor:
        return ((values - values.mean(dim=0)) / values.std(dim=0)).nan_to_num(0, 0, 0)

    scores = standardised(statistics)
    # The sum over the sets finds a small fault in every layer.
    scores = torch.cat([scores, standardised(scores.sum(dim=1, keepdim=True))], dim=1)
    extremes = torch.cat([scores[..., :1], scores[..., 1:].abs()], dim=2).amax(dim=2)
    p = (extremes.amax(dim=1, keepdim=True) >= extremes[0]).double().mean(dim=0)
    return float(p.min()), p[:-1]


@dataclass(frozen=True)
class _Null:
    """One set's shared start, the reference's fit that Eq. 8 compares with, and the replicates' statistics."""

    start: Start
    anchor: Mixture
    clean: Tensor
    clean_fit: Mixture
    statistics: Tensor


@dataclass(frozen=True, kw_only=True)
class Empa(Checked):
    """Compares a mixture fitted to the observed vectors with those fitted to draws of the reference.

    Args:
        components: K.
        common_dim: The width of the common space, or None to fit the raw features.
    """

    components: Count = 4
    common_dim: Count | None = 16
    covariance: Literal["diagonal", "full"] = "diagonal"
    max_iter: Count = 100
    tol: NonNegative = 1e-5

    def conditions(self) -> list[tuple[object, str]]:
        narrow = self.covariance == "diagonal" or (self.common_dim or math.inf) <= _MAX_FULL_WIDTH
        return [(narrow, f"covariance=full needs a common_dim of {_MAX_FULL_WIDTH} or less.")]

    @property
    def _em(self) -> Em:
        return Em(self.components, self.max_iter, self.tol, COVARIANCES[self.covariance])

    def assess(self, evidence: Evidence) -> Assessment:
        """Return the distance between the mixtures (`bas`) and its p-value, overall and by layer."""
        usable = {
            name: layer for name, layer in evidence.layers.items() if len(layer.clean) >= self.components
        }
        notes = []
        if left_out := [name for name in evidence.layers if name not in usable]:
            notes.append(f"EMPA left out layers with fewer than K sensitive vectors: {', '.join(left_out)}.")
        if not usable:
            return Assessment({}, notes=notes)
        spaces = {
            name: CommonSpace(v.clean.shape[1], self.common_dim, evidence.seed) for name, v in usable.items()
        }
        nulls = evidence.once(self, lambda: self._nulls(evidence, spaces))
        observed = _sets(
            {name: spaces[name].project(v.observed)[None] for name, v in usable.items()}, evidence.seed
        )
        fits, rows = self._compare(observed, nulls)
        table = torch.stack([torch.cat([rows[key], nulls[key].statistics]) for key in fits], dim=1)
        p, layer_p = math.nan, torch.full([len(fits)], math.nan)
        if len(table) > 1:
            p, layer_p = max_statistic_p(table[..., : _BIAS if evidence.simulated else _SHIFT])
        figures = {
            key: {
                "bas": float(rows[key][0, 0]),
                "bias": float(rows[key][0, _BIAS]),
                "bas_p_value": float(set_p),
                "bas_expected": float(nulls[key].statistics[:, 0].mean()),
                "uniform_distance": float((fit.weights - 1 / self.components).norm()),
                "em_converged": float(fit.converged),
                "em_collapsed": float(fit.collapsed),
            }
            for (key, fit), set_p in zip(fits.items(), layer_p, strict=True)
        }
        if collapsed := [name for name in usable if fits[name].collapsed]:
            notes.append(f"A mixture component holds a single vector or none in {', '.join(collapsed)}.")
        if unfinished := [name for name in usable if not fits[name].converged]:
            notes.append(f"EM had not converged after {self.max_iter} iterations in {', '.join(unfinished)}.")
        overall = figures.get(_OVERALL) or figures[next(iter(usable))]
        metrics = {**overall, "bas_p_value": p}
        if evidence.shortfall_at and isinstance(evidence.reference, AdditiveReference):
            search = partial(
                self._smallest_shortfall, evidence.reference, spaces, nulls, evidence.shortfall_at
            )
            metrics["empa_shortfall"] = evidence.once((self, "shortfall"), search)
        return Assessment(metrics, {name: figures[name] for name in usable}, notes)

    def _compare(
        self, sets: Mapping[Key, Tensor], nulls: Mapping[Key, _Null]
    ) -> tuple[dict[Key, Mixture], dict[Key, Tensor]]:
        """Fit some draws as the replicates were fitted. Return the fits and their statistics."""
        fits = self._fit_sets(sets, {key: null.start for key, null in nulls.items()})
        return fits, {
            key: self._statistics(fits[key], sets[key] - n.clean, n.anchor, n.clean_fit)
            for key, n in nulls.items()
        }

    def _smallest_shortfall(
        self,
        reference: AdditiveReference,
        spaces: Mapping[str, CommonSpace],
        nulls: Mapping[Key, _Null],
        alpha: float,
    ) -> float:
        """Return the share of missing scale at which all but one of 20 fresh draws are flagged, or NaN if none."""
        fresh = replace(reference, seed=int(stream(reference.seed, "shortfall").integers(2**62)))
        draws = _sets(
            {n: fresh.vectors(n, space, _FRESH_DRAWS) for n, space in spaces.items()}, reference.seed
        )
        replicates = torch.stack([null.statistics for null in nulls.values()], dim=1)

        def is_caught(share: float) -> bool:
            _, rows = self._compare({key: d.lerp(nulls[key].clean, share) for key, d in draws.items()}, nulls)
            tables = (torch.cat([row[None], replicates]) for row in torch.stack(list(rows.values()), dim=1))
            return sum(max_statistic_p(table[..., :_SHIFT])[0] > alpha for table in tables) <= 1

        low, high = _LEAST_SHORTFALL, 1.0
        for _ in range(_BISECTIONS if len(replicates) else 0):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if is_caught(middle) else (middle, high)
        return high if high < 1 else math.nan

    def _nulls(self, evidence: Evidence, spaces: Mapping[str, CommonSpace]) -> dict[Key, _Null]:
        def stack(name: str) -> Tensor:
            clean = spaces[name].project(evidence.layers[name].clean)
            return torch.cat([clean[None], evidence.reference.vectors(name, spaces[name])])

        sets = evidence.once(
            ("draws", self.common_dim, *spaces),
            lambda: _sets(dict(zip(spaces, map_on_cores(stack, list(spaces)), strict=True)), evidence.seed),
        )
        cleans = self._fit_sets({key: draws[:1] for key, draws in sets.items()}, None, evidence.seed)
        starts = {}
        for key, clean in cleans.items():
            # Widened by the reference's noise, or no noised vector would belong to any component.
            shifts = sets[key][1] - sets[key][0]
            widening = self._em.covariance.from_variances(shifts.var(dim=0, correction=0))
            starts[key] = clean.weights, clean.means + shifts.mean(dim=0), clean.variances + widening
        nulls = {}
        for key, fits in self._fit_sets({key: draws[1:] for key, draws in sets.items()}, starts).items():
            anchor = fits.map(lambda part: part[:1])
            statistics = self._statistics(fits, sets[key][1:] - sets[key][0], anchor, cleans[key])
            nulls[key] = _Null(starts[key], anchor, sets[key][:1].clone(), cleans[key], statistics[1:])
        return nulls

    def _fit_sets(
        self, sets: Mapping[Key, Tensor], starts: Mapping[Key, Start] | None, seed: int = 0
    ) -> dict[Key, Mixture]:
        """Fit every draw of every set, with sets of the same shape in one batch."""
        alike, fits = defaultdict(list), {}
        for key, draws in sets.items():
            alike[draws.shape].append(key)
        for (count, *_), keys in alike.items():
            start = None
            if starts is not None:
                parts = zip(*(starts[key] for key in keys), strict=True)
                weights, means, spreads = (torch.cat(part).repeat_interleave(count, dim=0) for part in parts)
                start = weights, means, spreads
            batch = self._em.fit(torch.cat([sets[key] for key in keys]), seed=seed, start=start)
            for key, *own in zip(keys, *(part.split(count) for part in batch.parts()), strict=True):
                fits[key] = Mixture(*own)
        return {key: fits[key] for key in sets}

    def _statistics(self, fits: Mixture, shifts: Tensor, anchor: Mixture, clean: Mixture) -> Tensor:
        """Return a row per fit: BAS, total variance, the mean's move, the vectors' mean move, and Bias.

        The vectors' move is tested only for simulated noise, where no residual check looks at it.
        """
        (psi, weights), (anchor_psi, anchor_weights) = (
            matched_parameters(fits, anchor),
            matched_parameters(anchor, None),
        )
        fits, clean = (mixture.map(lambda part: part.cpu().double()) for mixture in (fits, clean))
        centre, clean_centre = ((m.weights[..., None] * m.means).sum(dim=1) for m in (fits, clean))
        spreads = self._em.covariance.diagonal(fits.variances) + (fits.means - centre[:, None]).square()
        columns = [
            (psi - anchor_psi).norm(dim=1),
            (fits.weights * spreads.sum(dim=2)).sum(dim=1),
            (centre - clean_centre).norm(dim=1),
            torch.linalg.vector_norm(shifts, dim=2).mean(dim=1).cpu().double(),
            (weights - anchor_weights).norm(dim=1),
        ]
        return torch.stack(columns, dim=1)


def _sets(layers: Mapping[str, Tensor], seed: int) -> dict[Key, Tensor]:
    """Add to the layers, each (draws, n, width), a set of the same size drawn from all of them."""
    sets: dict[Key, Tensor] = dict(layers.items())
    if len(layers) > 1:
        counts = [stack.shape[1] for stack in layers.values()]
        width = max(stack.shape[2] for stack in layers.values())
        chosen = torch.from_numpy(stream(seed, "overall").permutation(sum(counts)) < max(counts)).split(
            counts
        )
        parts = [stack[:, rows] for stack, rows in zip(layers.values(), chosen, strict=True)]
        sets[_OVERALL] = torch.cat(
            [functional.pad(part, (0, width - part.shape[2])) for part in parts], dim=1
        )
    return sets
