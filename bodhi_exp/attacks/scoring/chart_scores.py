"""How much of an eye chart was read, at each height."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.scoring.scores import Score, beside_chance
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.intervals import Estimate, binomial_interval, clustered_mean
from bodhi_exp.data.charts import DIGITS, HEIGHTS

_SHOWN = 4


def _share(right: NDArray[np.bool_], scenes: Sequence[str]) -> Estimate:
    """The interval spans the exact one for independent trials, and the one that is clustered by scene."""
    exact = Estimate(float(right.mean()), *binomial_interval(right.sum(), right.size))
    by_scene = clustered_mean(right.reshape(len(right), -1).mean(axis=1), scenes)
    return exact.spanning(by_scene.low, by_scene.high).within(0, 1) if len(set(scenes)) > 1 else exact


def chart_result(
    guesses: NDArray[np.str_],
    truths: NDArray[np.str_],
    scenes: Sequence[str],
    side: int,
    charts: Sequence[Request],
) -> Result:
    """Score the codes that were read.

    Args:
        guesses, truths: Shape (charts, heights).
        scenes: The picture, or the identity, on which each chart was printed.
        side: The pictures' height, in the pixels that the result speaks of.
    """
    right = guesses[..., None].view("U1") == truths[..., None].view("U1")
    whole = right.all(axis=2)
    rows = []
    for row, share in enumerate(HEIGHTS):
        height = round(share * side, 1)
        digits, codes = _share(right[:, row], scenes), _share(whole[:, row], scenes)
        rows.append(
            {"height": int(height) if height.is_integer() else height}
            | digits.named("digits")
            | codes.named("codes")
        )
    scores: list[Score] = [
        beside_chance("digits", _share(right, scenes), 0.1),
        beside_chance("codes", _share(whole, scenes), 10.0**-DIGITS),
        beside_chance("digits_largest", _share(right[:, -1], scenes), 0.1),
    ]
    smallest = next((row["height"] for row in rows if row["codes"] >= 0.5), None)
    readings = []
    for chart, printed, read in zip(charts[:_SHOWN], truths, guesses, strict=False):
        lines = [
            f"{row['height']} px: {truth}, " + ("read right" if guess == truth else f"read as {guess}")
            for row, truth, guess in zip(rows, printed, read, strict=True)
        ]
        readings.append((chart.load(), "\n".join(lines)))
    figures = {"smallest_read": smallest, "charts": len(right)}
    return Result(scores, len(set(scenes)), figures, chart=pd.DataFrame(rows), readings=readings)
