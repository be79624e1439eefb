"""The figure of attacks on one client."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bodhi_exp.attacks.scoring.conclusion import Finding
from bodhi_exp.reporting.attack import label_of
from bodhi_exp.reporting.figures import COLOURS, COLUMN, legend_below, literal, panels, styled

_BLUE, _ORANGE, _GREY = COLOURS[0], COLOURS[1], COLOURS[7]


def _scores(axis: Axes, finding: Finding, is_defended: bool) -> None:
    score, control = finding.result.main, finding.controls.get(finding.result.main.name)
    estimates = {"no defence": score.estimate}
    if is_defended:
        estimates = ({"no defence": control.estimate} if control else {}) | {"defended": score.estimate}
    for name, (value, low, high) in estimates.items():
        colour = _BLUE if name == "defended" else _GREY
        axis.bar(
            name.replace(" ", "\n"), value, 0.6, yerr=[[abs(value - low)], [abs(high - value)]], color=colour
        )
    axis.axhline(score.baseline, color="black", linestyle=":")
    axis.set(xlim=(-0.7, len(estimates) - 0.3), ylabel=literal(label_of(score.name, finding.attack), 34))
    axis.set_ylim(top=max(1.02, axis.get_ylim()[1]))
    axis.set_title(f"{literal(finding.attack.title)}:\n{finding.conclusion}")


def _eye_chart(axis: Axes, chart: pd.DataFrame) -> None:
    for column, label, colour in [("digits", "digits", _BLUE), ("codes", "whole codes", _ORANGE)]:
        axis.plot(chart["height"], chart[column], "o-", color=colour, label=label)
        axis.fill_between(
            chart["height"], chart[f"{column}_low"], chart[f"{column}_high"], color=colour, alpha=0.15, lw=0
        )
    axis.axhline(0.1, color="black", linestyle=":")
    axis.set(title="The eye chart", xlabel="print's height (pixels)", ylabel="share read", ylim=(-0.02, 1.02))
    axis.set_xticks(chart["height"], [f"{height:g}" for height in chart["height"]])


@styled
def leakage_figure(findings: Mapping[str, Finding], is_defended: bool) -> Figure:
    """Return each attack's score with and without the defence, and any eye chart. Dotted lines are baselines."""
    charts = [finding.chart for finding in findings.values() if finding.chart is not None]
    widths = [1.0] * len(findings) + [1.8] * len(charts)
    figure, axes = panels(len(widths), width_ratios=widths)
    figure.set_figwidth(max(COLUMN, 1.45 * sum(widths)))
    for axis, finding in zip(axes, findings.values(), strict=False):
        _scores(axis, finding, is_defended)
    for axis, chart in zip(axes[len(findings) :], charts, strict=True):
        _eye_chart(axis, chart)
        legend_below(figure, *axis.get_legend_handles_labels())
    return figure
