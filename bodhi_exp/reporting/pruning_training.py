"""The report of `task=train_dtp`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from bodhi_exp.pruning.checkpoint import Description
from bodhi_exp.reporting.figures import drawn, legend_below, literal, panels
from bodhi_exp.reporting.page import Chart, Page, Table, Text

_LOSSES = {"head_loss": "Sensitivity head (BCE)", "mask_loss": "Soft mask (BCE)", "ratio_loss": "Ratio (MSE)"}


@drawn
def _curves(curves: Mapping[str, Sequence[float]]) -> Figure:
    figure, axes = panels(1, len(_LOSSES), 1.45)
    for axis, (name, title) in zip(axes, _LOSSES.items(), strict=True):
        for key, label in ((name, "training"), (f"validation_{name}", "validation")):
            if key in curves:
                axis.plot(range(1, len(curves[key]) + 1), curves[key], label=label)
        axis.set(ylabel=literal(title, 18), xlabel="Epoch")
        axis.locator_params(axis="x", integer=True)
    legend_below(figure, *axes[-1].get_legend_handles_labels())
    return figure


def training_page(
    metrics: Mapping[str, Any],
    curves: Mapping[str, Sequence[float]],
    oracle: Tensor,
    description: Description,
) -> Page:
    """Return the report of a pruner's training: its losses, and how much the oracle could drop.

    `oracle` is the largest share of tokens that each question can lose, and NaN where that was not tried.
    """
    lead = [
        f"A predictor of {metrics['parameters']:,} parameters was trained on {metrics['questions']:,} "
        f"questions about {metrics['images']:,} images, and its sensitivity head on "
        f"{metrics['sensitivity_images']:,} labelled images.",
        "The head was not validated: that needs held-out images with masks."
        if math.isnan(metrics["head_auroc"])
        else f"On the masks of {metrics['head_validation_images']:,} held-out images, the head's "
        f"patch AUROC is {metrics['head_auroc']:.3f}.",
    ]
    if min(metrics["images"], metrics["sensitivity_images"]) < 30:
        lead.append("So few images make only a demonstration: set dataset and sensitivity_data.root.")
    if description.folds > 1:
        lead.append(f"With {description.folds} folds, no image is pruned by a network that learned from it.")
    ratios = pd.Series(oracle.double().numpy()).dropna().round(4).value_counts().sort_index()
    command = f"task=prune pruning=dtp pruning.checkpoint={metrics['checkpoint']}"
    return Page(
        "Training the Dynamic Threshold Predictor",
        lead,
        [
            Chart(
                "curves",
                "Losses",
                _curves(curves),
                "Each of the student's branches keeps its best epoch on validation images.",
            ),
            Table(
                "oracle",
                "The oracle's ratios",
                pd.DataFrame({"share dropped": ratios.index, "questions": ratios.to_numpy()}),
                "The most that could be dropped, in the teacher's order, without losing the answer.",
            ),
            Text("Next", [f"Measure it with {command}"], private=True),
        ],
    )
