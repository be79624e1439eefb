"""The table and the figure of false alarms and power."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bodhi_exp.reporting.figures import drawn, panels
from bodhi_exp.reporting.page import Block, Chart, Page, Table
from bodhi_exp.reporting.tables import to_latex
from bodhi_exp.reporting.words import capital

_ASSESSORS = {
    "verdict": "Verdict", "empa": "EMPA", "noise_mle": "NoiseMLE", "moment_reg": "MomentReg", "kl": "K-L", "mmd": "MMD",
    "chi_square": "Chi-square", "rmse": "rMSE", "wass1": "Wass-1", "paper_bas": "Paper's BAS",
    "paper_bas_upper": "Its upper tail",
}  # fmt: skip


def _wide(rates: pd.DataFrame, column: str) -> pd.DataFrame:
    return rates.pivot_table(column, ["features", "condition"], "assessor", aggfunc="first", sort=False)


@drawn
def rate_chart(table: pd.DataFrame) -> Figure:
    """Draw rates by condition and assessor. The rule divides correct noise from the faults."""
    figure, (axis,) = panels(height=0.95 + 0.17 * len(table))
    axis.imshow(table, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), rate in np.ndenumerate(table.to_numpy()):
        if not np.isnan(rate):
            colour = "white" if rate > 0.55 else "black"
            axis.text(column, row, f"{100 * rate:.0f}", ha="center", va="center", fontsize=6, color=colour)
    axis.axhline(sum(name.startswith("correct") for name in table.index) - 0.5, color="black", linewidth=0.8)
    axis.set_xticks(range(table.shape[1]), _in_words(table), rotation=50, ha="right", rotation_mode="anchor")
    axis.set_yticks(range(len(table)), table.index)
    axis.set_title("Trials flagged (%)")
    return figure


def _in_words(table: pd.DataFrame) -> list[str]:
    return [_ASSESSORS.get(name, name.replace("_", " ")) for name in table.columns]


def calibration_page(
    rates: pd.DataFrame, metrics: Mapping[str, float], alpha: float, noise_to_feature: float
) -> Page:
    """Return the report of `task=calibration`. `rates` has a row for each source, condition and assessor."""
    texts = [f"{100 * r.rate:.3g} [{100 * r.ci_low:.0f}, {100 * r.ci_high:.0f}]" for r in rates.itertuples()]
    lead = [
        f"The verdict flagged correct noise in {metrics['false_alarm_rate']:.1%} of trials (alpha = {alpha:g}), and "
        f"was inconclusive in {metrics['inconclusive_rate']:.1%}. It caught the hardest fault "
        f"{metrics['lowest_power']:.1%} of the time.",
        f"Each figure is from {metrics['trials']} trials, half with Laplace and half with Gaussian noise, at "
        f"{noise_to_feature:g} times the features' spread.",
    ]
    if "paper_bas" not in set(rates.assessor):
        lead.append("The paper's BAS is left out: with so few trials, no rank among them could reach alpha.")
    caption = (
        "Above the rule are false alarms, and below it power. The paper gives its BAS no threshold, so it is flagged "
        "in either tail of its values under correct noise in the other trials, and beside that in the upper tail "
        "alone. The other assessors are calibrated against the reference. "
        "The further correct pipelines have the verdict alone."
    )
    table = _wide(rates.assign(text=texts), "text").fillna("")
    table = table.sort_index(level="features", sort_remaining=False).reset_index()
    title, headers = "Flagged (%), with exact 95% intervals", list(map(capital, _in_words(table)))
    sources = list(_wide(rates, "rate").groupby(level="features", sort=False))
    blocks: list[Block] = []
    for source, part in sources:
        name = "calibration" if source == sources[-1][0] else f"calibration_{source}"
        figure = rate_chart(part.droplevel("features"))
        blocks.append(Chart(name, f"False alarms and power on {source} features", figure, caption))
    blocks += [Table("table", title, table, headers=headers), Table("calibration", "", rates)]
    tex = to_latex(table.set_axis(headers, axis=1), 2, f"{title}.")
    return Page("How far each assessor can be trusted", lead, blocks, texts={"table.tex": tex})
