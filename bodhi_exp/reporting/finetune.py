"""The report of a fine-tuning run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.filesize import decimal

from bodhi_exp.reporting.figures import drawn, literal, panels
from bodhi_exp.reporting.page import Block, Chart, Page, Table, Text
from bodhi_exp.reporting.words import CENTRALIZED
from bodhi_exp.training.budget import MemoryBudget
from bodhi_exp.training.paradigms import Centralized, Paradigm
from bodhi_exp.training.regularisers import Regulariser

_SIMULATED = (
    "The server is simulated in the client's process, so no bytes cross a channel and none are counted."
)
_SERVER_SEES = {
    "centralized": CENTRALIZED,
    "federated": "The server sees each client's adapters, and each round its number of questions and mean loss.",
    "split": "The server sees every position's activations at the cut, their positions, and the answers as labels.",
    "u_shaped": "The server sees activations and gradients at both cuts, and their positions. It gets no labels, but "
    "the teacher-forced answer tokens cross the cut as activations, so the answers are not hidden from it.",
}
_FIGURES = {
    "accuracy_before": "Accuracy before",
    "accuracy": "Accuracy after",
    "gain": "Change in accuracy",
    "test_loss_before": "Loss before",
    "test_loss": "Loss after",
    "test_loss_change": "Change in loss",
}
_LIMITS = [
    "Adapters, gradients and gradient norms are sent without noise. No result here is differential privacy.",
    "The channel neither authenticates nor encrypts: it is for experiments on a trusted network.",
]


@drawn
def _curves(rounds: pd.DataFrame) -> Figure:
    shown = {"loss": "Training loss", "accuracy": "Accuracy on the first held-out questions"}
    shown = {name: label for name, label in shown.items() if name in rounds}
    figure, axes = panels(1, len(shown), 1.6, sharex=True)
    for axis, (name, label) in zip(axes, shown.items(), strict=True):
        scored = rounds.dropna(subset=name)
        axis.plot(scored["round"], scored[name], marker="o")
        axis.set_ylabel(literal(label, 22))
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes[-1].set_xlabel("Round")
    return figure


def _lead(metrics: Mapping[str, Any], *, simulated: bool) -> list[str]:
    low, high = metrics["gain_low"], metrics["gain_high"]
    verdict = "an improvement" if low > 0 else "a loss" if high < 0 else "no clear change"
    interval = f"95% interval {low:+.3f} to {high:+.3f}" if low <= high else "one image gives no interval"
    up, down = (decimal(round(metrics[name])) for name in ("bytes_up", "bytes_down"))
    lead = [
        f"On {metrics['questions']:,} questions about {metrics['images']:,} held-out images, accuracy went from "
        f"{metrics['accuracy_before']:.3f} to {metrics['accuracy']:.3f}: {verdict} "
        f"({metrics['gain']:+.3f}; {interval}).",
        _SIMULATED if simulated else f"Clients sent {up} and received {down}.",
    ]
    if count := metrics["stage_parameters"]:
        lead.append(
            f"{count:,} parameters of the defence were trained too, and are saved beside the adapter."
        )
    if seen := metrics["questions_on_pruner_images"]:
        lead.append(
            f"The pruner was trained on the images of {seen:,} of these questions, which may flatter it."
        )
    return lead


def regulariser_sentence(regulariser: Regulariser, metrics: Mapping[str, Any]) -> str:
    """Say what the regulariser measured in the last round, beside its value for mismatched images."""
    return (
        f"In the last round, the regulariser's {regulariser.statistic} was {metrics['regulariser_value']:.3f}, and "
        f"{metrics['regulariser_baseline']:.3f} with the images mismatched. Only a fresh attack can tell what it hides."
    )


def _peak(device: torch.device, size: int) -> str:
    line = f"At most {size / 1e9:.1f} GB on {device}."
    card = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    if card is None or size <= card:
        return line
    advice = "add GPUs, or lower paradigm.clients or task.batch_size, or trade schedule.batch_size for accumulation"
    return f"{line} It has only {card / 1e9:.1f} GB: {advice}."


def with_budget(page: Page, budget: MemoryBudget) -> Page:
    """Return a dry run's page with the memory of each party and of each device."""
    size, needs = budget.run.plan.schedule.batch_size, [need for need in budget.needs if need.weights]
    lines = [
        f"Memory in GB, calculated and not measured, for batches of {size} x {budget.positions} positions, unpruned:",
        *(
            f"{need.name} on {need.device}: weights {need.weights / 1e9:.1f}, adapters {need.adapters / 1e9:.1f}, "
            f"activations {need.kept / 1e9:.1f}, at work {need.working / 1e9:.1f}"
            for need in needs
        ),
    ]
    if budget.run.plan.low_memory:
        lines.append("One client at a time has activations, and one party at a time works.")
    lines.append(f"Scoring, after the parties have ended: {budget.scoring / 1e9:.1f}.")
    lines += [_peak(device, peak) for device, peak in budget.peaks.items()]
    return replace(page, lead=[*page.lead, *lines])


def adapter_sentences(paradigm: Paradigm) -> list[str]:
    """Say how the adapters travel, where that is not whole and after every round."""
    bits, every, lines = paradigm.adapter_bits, paradigm.average_every, []
    if paradigm.averages and bits:
        lines.append(f"Adapters travel as their change since the last average, in {bits} bits a value.")
    if paradigm.averages and every > 1:
        lines.append(
            f"Adapters are averaged, and so sent and scored, only every {every} rounds and after the last."
        )
    return lines


def finetune_page(
    paradigm: str,
    metrics: Mapping[str, Any],
    rounds: pd.DataFrame,
    records: pd.DataFrame,
    setting: Sequence[str],
    *,
    control: bool,
) -> Page:
    """Return the report of `task=finetune`.

    Args:
        rounds, records: A row for each round, and for each held-out question.
        setting: Sentences about the model and the defence.
        control: Whether the run trained on shuffled images.
    """
    results = pd.DataFrame(
        [
            (label, metrics[name], metrics[f"{name}_low"], metrics[f"{name}_high"])
            for name, label in _FIGURES.items()
        ],
        columns=["figure", "value", "low", "high"],
    ).dropna(subset="value")
    simulated = paradigm == Centralized.name
    counted = _SIMULATED if simulated else "Bytes are counted on the channel."
    intervals = "95% intervals, paired by question and clustered by image."
    blocks: list[Block] = [
        Table("held_out", "On held-out images", results, intervals),
        Chart("rounds", "Round by round", _curves(rounds)),
        Table("rounds", "Each round", rounds, f"Tokens and positions are per example. {counted}"),
        Text("What leaves a client", [*setting, _SERVER_SEES.get(paradigm, "")], _LIMITS),
        Table("questions", "", records, private=True),
    ]
    title = f"Fine-tuning: {paradigm}" + (", the control with shuffled images" if control else "")
    return Page(title, _lead(metrics, simulated=simulated), blocks)
