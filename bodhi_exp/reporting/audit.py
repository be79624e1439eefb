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
from bodhi_exp.reporting.figures import COLOURS, COLUMN, drawn, literal
from bodhi_exp.reporting.page import Block, Chart, Gallery, Page, Table, Text
from bodhi_exp.reporting.tables import format_estimate, format_value, has_values
from bodhi_exp.reporting.words import capital, quantity

_VERDICTS: dict[str, tuple[str, Any]] = {
    "consistent": ("Consistent: the noise matches what was declared", "good"),
    "under_noised": ("Under-noised: there is less noise than declared", "bad"),
    "over_noised": ("Over-noised: there is more noise than declared", "bad"),
    "mismatch": ("Mismatch: the noise is not of the declared kind", "bad"),
    "inconclusive": ("Inconclusive: too little evidence to confirm the noise", "unsure"),
}
_DATA_COUNTS = {
    "images_skipped": "unreadable images were skipped",
    "files_left_out": "files of other formats were left out",
    "masks_left_out": "masks and label pictures lay among the photographs, and were left out",
    "pages_left_out": "pages or frames after a file's first were left out",
    "images_unlisted": "pictures lay beside the data set without being a part of it, and were left out",
    "labels_without_image": "files of labels had no picture, and were left out",
    "images_without_labels": "images had no file of labels, and were taken to show none of the classes",
    "box_fallbacks": "annotations had no usable outline, so their boxes were used",
}
_LOCALISERS = {
    "": "as grouped",
    "_own": "own scores",
    "_top_copy": "top layer's copy",
    "_centre": "centre prior",
}
_TRADEOFF = {
    "annotated_clean_share": "Sensitive area without noise; baseline: noise on as many patches, chosen blindly",
    "likeness_region": "Inversion of the first layer: likeness of the annotated region; baseline: another's guess",
    "likeness": "The same, of the whole image; baseline: the other images",
    "digits": "The eye chart, from the first layer: share of the digits read; baseline: chance",
    "psnr_region": "Inversion of the first layer: PSNR of the annotated region (dB); baseline: the mean image",
    "psnr": "The same, of the whole image (dB)",
    "auc": "Telling from the last layer whether a concept is in the image: AUC",
    "utility": "Naming the other annotated objects from the last layer: accuracy; baseline: the commonest",
}
_LAYER_COLUMNS = [
    "layer", "failed_checks", "sensitive_vectors", "scale_ratio", "epsilon_hat", "noise_to_feature", "bas",
    "bas_expected", "bias", "bas_p_value",
]  # fmt: skip


def _lead(result: AuditResult, reference: Noise | None, alpha: float, self_test: bool) -> list[str]:
    sentences, figures = [], result.metrics
    if reference is not None and not math.isnan(result.scale_ratio):
        interval, or_more = "", " or more" if isinstance(reference.scale, Sequence) else ""
        if not math.isnan(figures["scale_low"]):
            caveat = "" if result.interval_reliable else ", unreliable because another check failed"
            interval = (
                f" ({100 * (1 - alpha):g}% interval {figures['scale_low']:.4f} to "
                f"{figures['scale_high']:.4f}{caveat})"
            )
        sentences.append(
            f"The measured scale is {result.scale_ratio:.4f} times the declared {reference.law.title} scale of "
            f"{reference.noise_scale:.4g}{or_more}{interval}."
        )
    leads = "epsilon_hat_per_vector" in figures
    sentences = [*result.budget, *sentences] if leads else [*sentences, *result.budget]
    sentences += [note for note in result.notes if "the tolerance of" in note]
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
    shortfall, ratio = figures["smallest_shortfall"], figures["noise_to_feature"]
    if not math.isnan(shortfall):
        points.append(
            f"The smallest shortfall of scale that this audit would reliably catch is {100 * shortfall:.2g}%."
        )
    forgiven = any("the tolerance of" in note for note in result.notes)
    misses_one = figures["scale_low"] > 1 or figures["scale_high"] < 1
    if result.verdict == "consistent" and misses_one and not forgiven:
        points.append(
            "The interval misses 1, but narrowly: the verdict also allows for the many checks that it makes."
        )
    if not math.isnan(ratio):
        swamped = " At this ratio, little of them is left for any use." if ratio > 10 else ""
        points.append(
            f"The noise is {format_value(float(f'{ratio:.3g}'))} times the spread of the sensitive features.{swamped}"
        )
    points += [f"{figures[name]} {words}." for name, words in _DATA_COUNTS.items() if figures.get(name)]
    if "value_range" in figures:
        points.append(
            f"Pictures of more than 8 bits were read with black to white at {figures['value_range']}."
        )
    if result.verdict == "mismatch":
        points.append("To test a pipeline that is more than a clip and noise, use audit_mechanism.")
    return [*points, *result.notes]


@drawn
def layer_chart(layers: pd.DataFrame, groups: pd.DataFrame) -> Figure:
    """Draw the measured scale, BAS and the localisation AUROC by layer, as far as each is defined.

    Every run draws this, so its layout is fixed: solving for one would double the cost.
    """
    tables = {"scale_ratio": layers, "bas": layers, "localization_auroc": groups}
    shown = [name for name, table in tables.items() if has_values(table, name)] or ["deviation"]
    height = 0.85 + 1.25 * len(shown)
    figure = Figure(figsize=(COLUMN, height))
    figure.subplots_adjust(left=0.22, right=0.98, bottom=0.75 / height, top=1 - 0.1 / height, hspace=0.12)
    x, step = np.arange(len(layers)), math.ceil(len(layers) / 7)
    for name, axis in zip(shown, figure.subplots(len(shown), squeeze=False)[:, 0], strict=True):
        if name == "scale_ratio":
            axis.axhline(1, color="grey", linewidth=0.8, linestyle="--")
            colours = [COLOURS[bool(failed)] for failed in layers["failed_checks"]]
            axis.vlines(x, layers["scale_low"], layers["scale_high"], colours)
            axis.scatter(x, layers[name], 10, colours)
        elif name == "localization_auroc":
            for index, (suffix, label) in enumerate(_LOCALISERS.items()):
                if name + suffix in groups:
                    axis.plot(x, groups[name + suffix], (".-", ".-", "--", ":")[index], label=label)
            axis.set_ylim(min(0.2, axis.get_ylim()[0] - 0.3), 1.02)
        else:
            axis.plot(x, layers[name], ".-", label="observed")
            if "bas_expected" in layers and name == "bas":
                axis.plot(x, layers["bas_expected"], "--", color="grey", label="correct noise")
            axis.set_ylim(0, 1.1 * axis.get_ylim()[1])
        if name != "scale_ratio":
            axis.legend(loc="lower right", ncols=2, borderpad=0, labelspacing=0.2)
        axis.set(xticks=[], xlim=(-0.5, len(x) - 0.5))
        axis.set_ylabel(literal(capital(quantity(name).words), 19))
        axis.yaxis.set_label_coords(-0.16, 0.5)
        axis.locator_params(axis="y", nbins=4)
    names = [literal(str(name).replace("_", " ")[-14:]) for name in layers["layer"][::step]]
    axis.set_xticks(x[::step], names, rotation=35, ha="right", rotation_mode="anchor")
    figure.supxlabel("Layer", x=0.59)
    return figure


def _tradeoff(result: AuditResult) -> list[Block]:
    figures, rows = result.metrics, []
    for name, label in _TRADEOFF.items():
        # Noise on pixels has a `psnr` too, of the noised picture, which is no attack and has no interval.
        if f"{name}_low" in figures and not math.isnan(figures[name]):
            estimate = format_estimate(figures[name], figures[f"{name}_low"], figures[f"{name}_high"])
            baseline, undefended = figures.get(f"{name}_baseline", 1), figures.get(f"{name}_undefended", 1)
            rows.append([label, estimate, f"{baseline:.3g}", f"{undefended:.3g}"])
    caption = "With 95% intervals over images."
    if "attacked_images" in figures:
        caption += (
            f" The attacks and the probe had the audited features of {figures['attacked_images']:.0f} images, and "
            "were told where the noise is and how large. A failed attack is no proof of privacy."
        )
        if result.verdict == "mismatch":
            caption += " They take the noise to be independent, so here they may understate."
        if "utility" not in figures:
            caption += " The probe needs other annotated objects, so there is no utility."
    frame = pd.DataFrame(rows, columns=["figure", "with the noise", "baseline", "without noise"])
    return [Table("tradeoff", "What the noise hides, and what it costs", frame, caption)] if rows else []


def audit_page(
    result: AuditResult,
    reference: Noise | None,
    alpha: float,
    self_test: bool,
    groups: pd.DataFrame,
    images: pd.DataFrame,
    pictures: Sequence[tuple[str, Image.Image]],
    charts: Sequence[Chart],
    redrawn: Sequence[Sequence[Image.Image]],
) -> Page:
    """Return the report of `task=audit`: the verdict, what it means, and each layer's figures.

    Args:
        self_test: Whether bodhi-exp added the noise itself.
        groups, images: The sensitive groups' statistics, with a row for each layer and for each image.
        pictures: Captioned photographs with their sensitive regions drawn in.
    """
    layers = result.layers
    blocks: list[Block] = [Text("What this does and does not mean", bullets=_meaning(result, alpha))]
    blocks += _tradeoff(result)
    if redrawn:
        pairs = [pair for row in redrawn for pair in zip(("Victim", "Reconstruction"), row, strict=True)]
        blocks.append(Gallery("What the server still sees in the first layer", pairs, columns=6))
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
        shown = layers[[column for column in _LAYER_COLUMNS if column in layers]]
        blocks.append(Table("noise", "The noise in each layer", shown, caption))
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
        assessors = pd.DataFrame(baselines, columns=["assessor", "value", "p_value"])
        blocks.append(Table("assessors", "Assessors", assessors, caption))
    blocks += charts
    if not images.empty:
        blocks.append(Table("images", "", images, private=True))
    undeclared: tuple[str, Any] = f"No noise was declared: {result.verdict}", "neutral"
    title, tone = _VERDICTS[result.verdict] if reference else undeclared
    return Page(title, _lead(result, reference, alpha, self_test), blocks, tone)
