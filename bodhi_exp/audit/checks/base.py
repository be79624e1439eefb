"""What every check returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from bodhi_exp.audit.checks.tally import LayerTally
from bodhi_exp.audit.checks.totals import Totals

_RUNS_NAMED = 4


@dataclass(frozen=True)
class Test:
    """One test's result. The tests with the same `name` and `scope` share one slice of the error rate.

    Args:
        name: The check, then the test, such as "shape/tails".
        scope: "pooled", "layer", "image", "position", "channel" or "vector".
        p: Already corrected for the channels or vectors that were searched.
        finding: What to tell the user if the test rejects.
        ratio: For the scale check, the measured scale over the declared one.
        least: The least that this ratio can be at the weakest of its places, once rounding is taken out.
        uneven: The noise is clearly weaker there than in the rest of its layer, which no one law can fit.
        explanatory: A finding hides those of its check that rank lower, since it sets them off.
    """

    name: str
    scope: str
    layer: str | None
    p: float
    finding: str
    ratio: float = 1.0
    uneven: bool = False
    explanatory: int = 0
    least: float = 1.0

    @property
    def check(self) -> str:
        """The check that the test belongs to, such as "shape"."""
        return self.name.partition("/")[0]

    @property
    def too_little(self) -> bool:
        """Whether the measured scale is below the declared one."""
        return self.ratio < 1


def pooled(tallies: Sequence[LayerTally]) -> Totals:
    """Return the sums over the residuals of several layers together."""
    return reduce(add, (tally.totals for tally in tallies))


def levels(tallies: Sequence[LayerTally]) -> Iterator[tuple[str, str | None, str, Sequence[LayerTally]]]:
    """Yield the scope, layer, wording and tallies of the pooled test and of each layer's."""
    if len(tallies) > 1:
        yield "pooled", None, "over all layers", tallies
    for tally in tallies:
        yield "layer", tally.name, f"in layer {tally.name}", [tally]


def name_vector(origin: Any) -> str:
    """Return what a finding calls a vector, given its image (or -1) and its index."""
    image, vector = int(origin[0]), int(origin[1])
    return f"vector {vector}" if image < 0 else f"vector {vector} of image {image}"


def name_several(kind: str, numbers: Any) -> str:
    """Name images or channels by their runs, as in "images 0 to 15 and 40"."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    names = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_RUNS_NAMED]]
    if len(runs) > _RUNS_NAMED:
        names.append(f"{sum(map(len, runs[_RUNS_NAMED:])):,} more")
    listed = names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
    return f"{kind}s {listed}" if len(numbers) > 1 else f"{kind} {listed}"


def worst_channel(p: Any, effect: Any) -> tuple[float, float, str]:
    """Return the corrected p-value, the effect and the name of the most suspect channel."""
    index = int(np.argmin(p))
    return float(p[index] * len(p)), float(effect[index]), f"channel {index}" + _others(p * len(p))


def worst_vector(tally: LayerTally, test: str, among: Any = slice(None)) -> tuple[float, float, str]:
    """Return the corrected p-value, the effect and the name of a layer's most suspect vector in a test."""
    rows = tally.suspects[test].rows[among]
    if not len(rows):
        return 1.0, 0.0, ""
    corrected = rows[:, 0] * tally.vectors
    return float(corrected[0]), float(rows[0, 1]), name_vector(rows[0, 2:]) + _others(corrected)


def _others(corrected: Any) -> str:
    count = int((corrected < 1e-3).sum()) - 1
    return f" (and at least {count:,} more)" if count > 0 else ""
