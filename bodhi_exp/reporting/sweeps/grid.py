"""One metric over a sweep's settings: which of them change it, and what to call them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bodhi_exp.reporting.sweeps.results import Setting, Sweep
from bodhi_exp.reporting.sweeps.spread import Spread
from bodhi_exp.reporting.words import capital, listed, quantity, setting_in_words

_LONGEST_VALUE = 20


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


def label_of(factors: Sequence[str], settings: Sequence[Setting]) -> str:
    """Name one setting, or several that give the same line, as in "K = 2 and 4"."""
    words = [setting_in_words(factor) for factor in factors]
    if len(factors) == 1:
        symbol = re.fullmatch(r".* (.)", words[0])
        return f"{symbol[1] if symbol else words[0]} = {listed([shortened(value) for (value,) in settings])}"
    return "; ".join(
        ", ".join(label_of([f], [(v,)]) for f, v in zip(factors, key, strict=True)) for key in settings
    )


def constants(sweep: Sweep) -> list[str]:
    """Return a sentence for each main metric that no setting changes."""
    sentences = []
    for metric in sweep.shown:
        grid = MetricGrid.of(sweep, metric)
        if sweep.factors and not grid.factors and all(part.has(metric) for part in sweep.parts):
            everywhere = all(spread.n for spread in sweep.spreads(metric).values())
            text = f"{capital(quantity(metric).words)}: {grid.spreads[()].text(metric)}"
            sentences.append(text if everywhere else f"{text}, where it is defined")
    return sentences
