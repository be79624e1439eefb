"""The audit's report."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from bodhi_exp.audit.result import AuditResult
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.reporting.figures import COLOURS, literal, to_png
from bodhi_exp.reporting.page import Block, Chart, Gallery, Page, Table, Text
from bodhi_exp.reporting.tables import format_value

_VERDICTS: dict[str, tuple[str, Any]] = {
    "consistent": ("Consistent: the noise matches what was declared", "good"),
    "under_noised": ("Under-noised: there is less noise than declared", "bad"),
    "over_noised": ("Over-noised: there is more noise than declared", "bad"),
    "mismatch": ("Mismatch: the noise is not of the declared kind", "bad"),
    "inconclusive": ("Inconclusive: too little evidence to confirm the noise", "unsure"),
}
_LAYER_COLUMNS = [
    "layer", "failed_checks", "sensitive_vectors", "scale_ratio", "epsilon_hat", "noise_to_feature", "bas",
    "bas_expected", "bias", "bas_p_value",
]  # fmt: skip


def _lead(result: AuditResult, reference: Noise | None, alpha: float, self_test: bool) -> list[str]:
    sentences, figures = [], result.metrics
    if reference is not None and not math.isnan(result.scale_ratio):
        interval = ""
        if not math.isnan(figures["scale_low"]):
            caveat = "" if result.interval_reliable else ", unreliable because another check failed"
            interval = (
                f" ({100 * (1 - alpha):g}% interval {figures['scale_low']:.4f} to "
                f"{figures['scale_high']:.4f}{caveat})"
            )
        sentences.append(
            f"The measured scale is {result.scale_ratio:.4f} times the declared {reference.law.title} scale of "
            f"{reference.noise_scale:.4g}{interval}. That corresponds to epsilon {result.epsilon_hat:.4g}, against "
            f"{figures['epsilon_declared']:.4g} declared."
        )
    sentences += result.findings if reference else [*result.findings, *result.notes]
    if self_test:
        sentences.append("This is a self-test: bodhi-exp added the noise itself.")
    return sentences


def _meaning(result: AuditResult, alpha: float) -> list[str]:
    figures = result.metrics
    points = [
        "The verdict is relative to the declared reference. It is not a differential-privacy guarantee, and does "
        "not say that the features reveal nothing: only the marked vectors were checked.",
        f"Correct noise is flagged at most {100 * alpha:g}% of the time.",
    ]
    if not math.isnan(shortfall := figures["smallest_shortfall"]):
        points.append(
            f"The smallest shortfall of scale that this audit would reliably catch is {100 * shortfall:.2g}%."
        )
    if result.verdict == "consistent" and (figures["scale_low"] > 1 or figures["scale_high"] < 1):
        points.append(
            "The interval misses 1, but narrowly: the verdict also allows for the many checks that it makes."
        )
    if not math.isnan(ratio := figures["noise_to_feature"]):
        swamped = " At this ratio, little of them is left for any use." if ratio > 10 else ""
        points.append(
            f"The noise is {format_value(float(f'{ratio:.3g}'))} times the spread of the sensitive features.{swamped}"
        )
    if figures.get("images_skipped"):
        points.append(f"{figures['images_skipped']} unreadable images were skipped.")
    if figures.get("box_fallbacks"):
        points.append(
            f"{figures['box_fallbacks']} annotations had no usable outline, so their boxes were used."
        )
    return [*points, *result.notes]


def layer_chart(layers: pd.DataFrame, groups: pd.DataFrame) -> bytes:
    """Every run draws this, so its layout is fixed: solving for one would double the cost."""
    shown = [
        name
        for name, t in (("scale_ratio", layers), ("bas", layers), ("localization_auroc", groups))
        if name in t and t[name].notna().any()
    ]
    shown = shown or ["deviation"]
    figure = Figure(figsize=(max(3.3 * len(shown), 5), 3.1))
    figure.subplots_adjust(left=0.7 / figure.get_figwidth(), right=0.99, bottom=0.25, top=0.9, wspace=0.25)
    x, step = np.arange(len(layers)), math.ceil(len(layers) / 7)
    for name, axis in zip(shown, figure.subplots(1, len(shown), squeeze=False)[0], strict=True):
        if name == "scale_ratio":
            axis.axhline(1, color="grey", linewidth=1, linestyle="--")
            colours = [COLOURS[bool(failed)] for failed in layers["failed_checks"]]
            axis.vlines(x, layers["scale_low"], layers["scale_high"], colours, linewidth=1)
            axis.scatter(x, layers[name], 16, colours)
            title = "Measured scale / declared"
        elif name == "localization_auroc":
            for index, (column, label) in enumerate(
                [(name, "AUROC"), ("precision", "precision"), ("random_precision", "random precision")]
            ):
                axis.plot(x, groups[column], ".-", color=COLOURS[(0, 2, 7)[index]], label=label)
            axis.set_ylim(0, 1.02)
            title = "Against the annotations"
        else:
            axis.plot(x, layers[name], ".-", color=COLOURS[0], label="observed")
            if "bas_expected" in layers and name == "bas":
                axis.plot(x, layers["bas_expected"], "--", color="grey", label="mean for correct noise")
            axis.set_ylim(0, 1.1 * axis.get_ylim()[1])
            title = "BAS" if name == "bas" else "Deviation"
        if name != "scale_ratio":
            axis.legend(frameon=False, fontsize=8)
        axis.set_title(title, fontsize=10, y=1.0)
        axis.set_xticks(
            x[::step], [literal(str(n)[-14:]) for n in layers["layer"][::step]], rotation=40, ha="right"
        )
        axis.locator_params(axis="y", nbins=5)
        axis.ticklabel_format(axis="y", useOffset=False)
        axis.tick_params(labelsize=8)
        axis.spines[["top", "right"]].set_visible(False)
    return to_png(figure)


def audit_page(
    result: AuditResult,
    reference: Noise | None,
    alpha: float,
    self_test: bool,
    groups: pd.DataFrame,
    images: pd.DataFrame,
    pictures: Sequence[tuple[str, Image.Image]],
    charts: Sequence[Chart],
) -> Page:
    layers = result.layers
    blocks: list[Block] = [Text("What this does and does not mean", bullets=_meaning(result, alpha))]
    if not layers.empty:
        caption = (
            f"Bars are {100 * (1 - alpha):g}% intervals for each layer alone, so a few miss 1 by "
            "chance; orange marks a "
            f"failed check. BAS is the paper's score, from at most {result.metrics['sample_cap']:,} vectors a layer."
        )
        blocks.append(Chart("layers", "Layer by layer", layer_chart(layers, groups), caption))
    if pictures:
        caption = (
            "The more layers mark a patch, the redder it is; it is outlined where half of them do. A quantile per "
            "image marks patches even where scores are low: threshold=dataset or threshold=absolute does not."
        )
        blocks.append(Gallery("Sensitive regions", pictures, caption))
    if not layers.empty:
        caption = "BAS expected is its mean for correct noise. layers.csv has every column."
        blocks.append(
            Table(
                "noise",
                "The noise in each layer",
                layers[[c for c in _LAYER_COLUMNS if c in layers]],
                caption,
            )
        )
        blocks.append(Table("layers", "", layers))
    if not groups.empty:
        caption = (
            "A patch is annotated if at least half of it is. Random figures are for a blind choice of as many patches. "
            "NCP is a group's spread; links are the share of the group above that the layer's own scores confirm."
        )
        blocks.append(Table("groups", "The groups in each layer", groups, caption))
    baselines = [
        (name, value, result.metrics[f"{name}_p_value"])
        for name, value in result.metrics.items()
        if f"{name}_p_value" in result.metrics and not math.isnan(value)
    ]
    if baselines:
        caption = (
            "Each p-value compares the figure with draws of the declared noise. Only for noise on "
            "pixels does BAS decide the verdict."
        )
        blocks.append(
            Table(
                "assessors",
                "Assessors",
                pd.DataFrame(baselines, columns=["assessor", "value", "p_value"]),
                caption,
            )
        )
    blocks += charts
    if not images.empty:
        blocks.append(Table("images", "", images, private=True))
    undeclared: tuple[str, Any] = f"No noise was declared: {result.verdict}", "neutral"
    title, tone = _VERDICTS[result.verdict] if reference else undeclared
    return Page(title, _lead(result, reference, alpha, self_test), blocks, tone)
