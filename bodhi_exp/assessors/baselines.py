"""The paper's baselines. Each is also calibrated against the reference, so that it can flag a fault."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bodhi_exp.assessors import distances
from bodhi_exp.assessors.base import Assessment, Evidence
from bodhi_exp.assessors.references import AdditiveReference
from bodhi_exp.core.streams import stream
from bodhi_exp.mechanisms.families import Floats

Statistic = Callable[[Floats], float]


def two_sided_p(observed: float, replicates: Sequence[float]) -> float:
    """Return the Monte Carlo p-value of a statistic that is suspect when either high or low."""
    if not len(replicates) or math.isnan(observed):
        return math.nan
    rarer = min(
        sum(value <= observed for value in replicates), sum(value >= observed for value in replicates)
    )
    return min(1.0, 2 * (1 + rarer) / (1 + len(replicates)))


@dataclass(frozen=True)
class Baseline(ABC):
    """An assessor that computes one number from the sample of single values."""

    name: ClassVar[str]

    @abstractmethod
    def statistic(self, evidence: Evidence) -> Statistic | None:
        """Return the function of the noised values, or None where it does not apply."""

    def report(self, value: float, evidence: Evidence) -> float:
        """Return the figure to publish for a value of the statistic: by default, the value itself."""
        return value

    def assess(self, evidence: Evidence) -> Assessment:
        """Return the observed statistic, and its two-sided p-value among the reference's draws."""
        if (statistic := evidence.once((self, "statistic"), lambda: self.statistic(evidence))) is None:
            return Assessment(
                {}, notes=[f"{self.name} needs noise that is added to the features, and was skipped."]
            )
        null = evidence.once(self, lambda: [statistic(row) for row in evidence.reference.values()[1:]])
        value = statistic(evidence.values.observed)
        return Assessment(
            {self.name: self.report(value, evidence), f"{self.name}_p_value": two_sided_p(value, null)}
        )


class _Distance(Baseline):
    distance: ClassVar[Callable[[Floats, Floats], float]]
    max_values: ClassVar[int | None] = None

    def statistic(self, evidence: Evidence) -> Statistic:
        clean = evidence.values.clean
        kept = np.sort(stream(evidence.seed, self.name).permutation(len(clean))[: self.max_values])
        return lambda noised: type(self).distance(clean[kept], noised[kept])


class ChiSquare(_Distance):
    """The chi-square distance between the histograms of the clean and the noised values."""

    name, distance = "chi_square", distances.chi_square


class KlDivergence(_Distance):
    """The Kullback-Leibler divergence of the noised values' histogram from the clean values'."""

    name, distance = "kl", distances.kl_divergence


class Mmd(_Distance):
    """The squared maximum mean discrepancy between clean and noised values, on at most 5,000 of them."""

    name, distance, max_values = "mmd", distances.mmd, 5000


class Rmse(_Distance):
    """The root mean square of the differences between noised and clean values."""

    name, distance = "rmse", distances.rmse


class Wasserstein(_Distance):
    """The 1-Wasserstein (earth mover's) distance between the clean and the noised values."""

    name, distance = "wass1", distances.wasserstein


class _Estimator(Baseline):
    """Estimates the scale over the declared one, and reports it as an epsilon."""

    @abstractmethod
    def estimator(self, reference: AdditiveReference) -> Statistic:
        """Return the function from noised values to the estimated scale over the declared one."""

    def statistic(self, evidence: Evidence) -> Statistic | None:
        reference = evidence.reference
        if isinstance(reference, AdditiveReference) and evidence.values.noised.any():
            return self.estimator(reference)
        return None

    def report(self, value: float, evidence: Evidence) -> float:
        assert isinstance(evidence.reference, AdditiveReference)
        return evidence.reference.noise.epsilon_at(value)


class NoiseMle(_Estimator):
    """The most likely scale of the sampled residuals, under the declared family."""

    name = "noise_mle"

    def estimator(self, reference: AdditiveReference) -> Statistic:
        sample, power, scale = reference.sample, reference.noise.law.power, reference.noise.noise_scale
        return lambda noised: float(
            (np.abs(noised - sample.base)[sample.noised] ** power).mean() ** (1 / power) / scale
        )


class MomentReg(_Estimator):
    """A regression of the scale on the noised values' moments and their dispersion between layers.

    It is fitted to draws of its own, at random scales from 0.1 to 10,000 times the features' spread.
    Neither the audited noise nor the declared budget takes part.
    """

    name = "moment_reg"

    def estimator(self, reference: AdditiveReference) -> Statistic:
        from sklearn.linear_model import LinearRegression

        sample = reference.sample
        layers = np.unique(sample.layer[sample.noised], return_inverse=True)[1]
        clean_variance = float(sample.base[sample.noised].var()) or 1.0

        def moments(noised: Floats) -> list[float]:
            centred = noised[sample.noised] - noised[sample.noised].mean()
            squares = np.square(centred)
            by_layer = np.sqrt(np.bincount(layers, squares) / np.bincount(layers))
            gained = max(squares.mean() - clean_variance, 1e-3 * clean_variance)
            sizes = [gained, squares.mean(), np.abs(centred).mean(), np.square(squares).mean()]
            return [*np.log(np.maximum(sizes, 1e-300)), by_layer.std() / (by_layer.mean() or 1)]

        scales = math.sqrt(clean_variance) * 10 ** stream(reference.seed, "moment budgets").uniform(-1, 4, 64)
        rows = [moments(row) for row in reference.values_at(scales, "moment draws")]
        model = LinearRegression().fit(rows, np.log(scales / reference.noise.noise_scale))
        return lambda noised: math.exp(min(float(model.coef_ @ moments(noised) + model.intercept_), 700))
