"""The table and the figure of false alarms and power."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bodhi_exp.reporting.figures import panels, to_png
from bodhi_exp.reporting.page import Block, Chart, Page, Table


def _wide(rates: pd.DataFrame, column: str) -> pd.DataFrame:
    return rates.pivot_table(column, ["features", "condition"], "assessor", aggfunc="first", sort=False)


def rate_chart(rates: pd.DataFrame) -> bytes:
    sources = list(_wide(rates, "rate").groupby(level="features", sort=False))
    figure, axes = panels(len(sources), size=(5.2, 4.2))
    for axis, (source, table) in zip(axes, sources, strict=True):
        axis.imshow(table, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), rate in np.ndenumerate(table.to_numpy()):
            colour = "white" if rate > 0.55 else "black"
            axis.text(column, row, f"{100 * rate:.0f}", ha="center", va="center", fontsize=8, color=colour)
        axis.axhline(0.5, color="black", linewidth=1)
        axis.set_xticks(range(table.shape[1]), table.columns, rotation=45, ha="right")
        axis.set_yticks(
            range(len(table)),
            table.index.get_level_values("condition") if axis is axes[0] else [""] * len(table),
        )
        axis.set_title(f"Flagged (%), {source} features")
    return to_png(figure)


def calibration_page(
    rates: pd.DataFrame, metrics: Mapping[str, float], alpha: float, noise_to_feature: float
) -> Page:
    texts = [f"{100 * r.rate:.3g} [{100 * r.ci_low:.0f}, {100 * r.ci_high:.0f}]" for r in rates.itertuples()]
    lead = [
        f"The verdict flagged correct noise in {metrics['false_alarm_rate']:.1%} of trials (alpha = {alpha:g}), and "
        f"was inconclusive in {metrics['inconclusive_rate']:.1%}. It caught the hardest fault "
        f"{metrics['lowest_power']:.1%} of the time.",
        f"Each figure is from {metrics['trials']} trials, half with Laplace and half with Gaussian noise, at "
        f"{noise_to_feature:g} times the features' spread.",
    ]
    caption = (
        "The first row is false alarms, and the rest are power. Every assessor but paper_bas is calibrated against "
        "the reference. The paper gives its BAS no threshold, so it gets its own upper quantile under correct noise. "
        "That understates it, since too little noise lowers the score."
    )
    blocks: list[Block] = [
        Chart("calibration", "False alarms and power", rate_chart(rates), caption),
        Table(
            "table",
            "Flagged (%), with exact 95% intervals",
            _wide(rates.assign(text=texts), "text").reset_index(),
        ),
        Table("calibration", "", rates),
    ]
    return Page("How far each assessor can be trusted", lead, blocks)
