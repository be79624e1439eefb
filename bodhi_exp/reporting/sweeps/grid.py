"""One metric over a sweep's settings: which of them change it, and what to call them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bodhi_exp.reporting.spread import Spread
from bodhi_exp.reporting.sweeps.meanings import is_companion
from bodhi_exp.reporting.sweeps.results import Setting, Sweep
from bodhi_exp.reporting.words import capital, listed, quantity, setting_in_words

_LONGEST_VALUE = 20
_LEAST_CHANGE = 0.02  # of a metric's largest value
# BAS has other units in each setting, and the other only follows epsilon.
_UNINFORMATIVE = "bas", "epsilon_hat"
_AUDITS_FIRST = (
    "annotated_clean_share", "likeness_region", "digits", "psnr_region", "utility", "epsilon_hat_per_image",
    "epsilon_hat_per_vector", "noise_to_feature", "localization_auroc",
)  # fmt: skip


@dataclass(frozen=True)
class MetricGrid:
    """A metric's mean and interval at each combination of some swept settings, its `factors`."""

    factors: list[str]
    spreads: dict[Setting, Spread]

    @classmethod
    def measured(cls, sweep: Sweep, metric: str) -> "MetricGrid":
        """Return the metric over all of a sweep's factors, wherever it has a value."""
        return cls(sweep.factors, {key: spread for key, spread in sweep.spreads(metric).items() if spread.n})

    @classmethod
    def of(cls, sweep: Sweep, metric: str) -> "MetricGrid":
        """Return the metric over only those factors that change it."""
        grid = cls.measured(sweep, metric)
        for factor in sweep.factors:
            rest = [name for name in grid.factors if name != factor]
            alike = [list(part.spreads.values()) for part in grid.split(rest).values()]
            compared = len(alike) < len(grid.spreads) or len(grid.levels(factor)) == 1
            if compared and all(spread.is_like(first) for first, *others in alike for spread in others):
                grid = cls(rest, dict(zip(grid.split(rest), (spreads[0] for spreads in alike), strict=True)))
        return grid

    def levels(self, factor: str) -> list[str]:
        """Return the values that a factor takes, in rising order if they are numbers."""
        values = list(dict.fromkeys(key[self.factors.index(factor)] for key in self.spreads))
        return sorted(values, key=float) if is_numeric(values) else values

    def split(self, by: Sequence[str]) -> dict[Setting, "MetricGrid"]:
        """Return a grid of the other factors for each setting of these."""
        rest, parts = [name for name in self.factors if name not in by], defaultdict[Setting, Any](dict)
        for key, spread in self.spreads.items():
            values = dict(zip(self.factors, key, strict=True))
            parts[tuple(values[name] for name in by)][tuple(values[name] for name in rest)] = spread
        return {key: MetricGrid(rest, spreads) for key, spreads in parts.items()}

    def settings(self, factors: Sequence[str]) -> list[Setting]:
        """Return the combinations of these factors' values that occur, in the order of their `levels`."""
        levels = [self.levels(factor) for factor in factors]
        return sorted(
            self.split(factors), key=lambda key: [own.index(v) for own, v in zip(levels, key, strict=True)]
        )

    def is_like(self, other: "MetricGrid") -> bool:
        """Tell whether two grids have the same settings, and figures that differ only by rounding."""
        same = self.spreads.keys() == other.spreads.keys()
        return same and all(spread.is_like(other.spreads[key]) for key, spread in self.spreads.items())


def is_numeric(values: Sequence[str]) -> bool:
    """Tell whether every value is the text of a finite number."""
    return bool(np.isfinite(pd.to_numeric(pd.Series(values), errors="coerce")).all())


def shortened(value: str) -> str:
    """Return a setting's value or, if that is too long for a label, its end."""
    return value if len(value) <= _LONGEST_VALUE else f"…{value[1 - _LONGEST_VALUE :]}"


def symbol_of(factor: str) -> str:
    """Return a setting's symbol, such as "τ", or its words if it has none."""
    words = setting_in_words(factor)
    symbol = re.fullmatch(r".* (.)", words)
    return symbol[1] if symbol else words


def label_of(factors: Sequence[str], settings: Sequence[Setting]) -> str:
    """Name one setting, or several that give the same line, as in "K = 2 and 4"."""
    if len(factors) == 1:
        return f"{symbol_of(factors[0])} = {listed([shortened(value) for (value,) in settings])}"
    return "; ".join(
        ", ".join(label_of([f], [(v,)]) for f, v in zip(factors, key, strict=True)) for key in settings
    )


def is_constant(sweep: Sweep, metric: str) -> bool:
    """Tell whether a sweep compares settings, and none of them changes a metric."""
    is_compared = sweep.factors and all(part.has(metric) for part in sweep.parts)
    return bool(is_compared) and not MetricGrid.of(sweep, metric).factors


def constants(sweep: Sweep) -> list[str]:
    """Return a sentence for each main metric that no setting changes."""
    sentences = []
    for metric in sweep.shown:
        if is_constant(sweep, metric):
            everywhere = all(spread.n for spread in sweep.spreads(metric).values())
            value = MetricGrid.of(sweep, metric).spreads[()].text(metric)
            text = f"{capital(quantity(metric).words)}: {value}"
            sentences.append(text if everywhere else f"{text}, where it is defined")
    return sentences


def ends(grid: MetricGrid) -> tuple[Setting, Setting]:
    """Return the settings at which a metric is lowest and highest."""
    means = {key: spread.mean for key, spread in grid.spreads.items()}
    return min(means, key=means.__getitem__), max(means, key=means.__getitem__)


def is_change(low: float, high: float) -> bool:
    """Tell whether two values differ by enough to matter."""
    return high - low > _LEAST_CHANGE * max(abs(low), abs(high))


def _is_moved(sweep: Sweep, metric: str) -> bool:
    grid = MetricGrid.of(sweep, metric)
    if not grid.factors or is_companion(metric) or metric in _UNINFORMATIVE:
        return False
    low, high = (grid.spreads[end] for end in ends(grid))
    # Its intervals are over the noise's draws. Others are over images, which the settings share.
    if metric == "scale_ratio" and low.ci_high >= high.ci_low:
        return False
    return is_change(low.mean, high.mean)


def movers(grid: MetricGrid) -> list[str]:
    """Return the factors that change a metric by enough to matter. In a search, where none varies alone, all do."""
    found = []
    for factor in grid.factors:
        lines = grid.split([name for name in grid.factors if name != factor]).values()
        means = [[spread.mean for spread in line.spreads.values()] for line in lines]
        if any(len(own) == 1 or is_change(min(own), max(own)) for own in means):
            found.append(factor)
    return found or grid.factors


def moved(sweep: Sweep) -> list[str]:
    """Return the main metrics that the swept settings change by enough to matter, in their order."""
    return [metric for metric in sweep.shown if _is_moved(sweep, metric)]


def with_audits_order(sweep: Sweep) -> Sweep:
    """Return a sweep of audits with what its settings move first, and the checks of the noise last.

    One audit leads with those checks. With correct noise they are alike in every setting, so a sweep does not.
    """
    if not sweep.is_plain_audit:
        return sweep
    changed, names = moved(sweep), list(sweep.metrics)
    if "bas" in names and sweep.has("bas_expected"):  # without which BAS cannot be read
        names.insert(names.index("bas") + 1, "bas_expected")
    place = {name: index for index, name in enumerate(_AUDITS_FIRST)}
    names.sort(key=lambda name: (name not in changed, place.get(name, len(place))))
    return replace(sweep, metrics=names)
