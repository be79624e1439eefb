"""The privacy-utility frontier: one table and one plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.scores import Score
from bodhi_exp.reporting.attack import LIMITS, MEASURES, METHOD
from bodhi_exp.reporting.figures import COLOURS, literal, panels, to_png
from bodhi_exp.reporting.page import Block, Chart, Page, Table, Text

_MARKERS = "osD^vP*X"


@dataclass(frozen=True)
class Leak:
    """One measure of leakage: its column in the table, its attack, and its score without any defence."""

    column: str
    attack: Attack
    undefended: Score

    @property
    def label(self) -> str:
        measure, _, region = self.undefended.name.partition("_")
        return (
            f"{self.attack.title}{', sensitive regions' if region else ''}: {MEASURES.get(measure, measure)}"
        )


def _plot(table: pd.DataFrame, leaks: Sequence[Leak], guessing: float) -> bytes:
    measures = [
        *((leak.column, leak.label, leak.undefended.baseline) for leak in leaks),
        ("kB", "Sent: kB", None),
    ]
    columns = len(measures) if len(measures) <= 4 else 3
    figure, axes = panels(columns, -(-len(measures) // columns), (3.9, 3.6))
    table = table.assign(kB=table["bytes"] / 1000)
    for axis, (column, label, baseline) in zip(axes, measures, strict=False):
        for index, (name, rows) in enumerate(table.groupby("defence", sort=False)):
            style = {"color": COLOURS[(index - 1) % 6] if index not in (0, 7) else COLOURS[6 + bool(index)]}
            style["marker"] = _MARKERS[index % len(_MARKERS)]
            errors = [rows["accuracy"] - rows["accuracy_low"], rows["accuracy_high"] - rows["accuracy"]]
            axis.errorbar(rows[column], rows["accuracy"], errors, fmt="none", color=style["color"], alpha=0.2)
            axis.plot(rows[column], rows["accuracy"], label=literal(name), zorder=3 + (not index), **style)
        axis.axhline(guessing, color="grey", linestyle=":", label="question only")
        if baseline is not None:
            axis.axvline(baseline, color="grey", linestyle="--", label="attack's baseline")
        axis.set(xlabel=literal(label), ylabel="Accuracy")
    for axis in axes[len(measures) :]:
        axis.set_visible(False)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2 * columns + 2, frameon=False
    )
    return to_png(figure)


def _readable(table: pd.DataFrame, leaks: Sequence[Leak]) -> pd.DataFrame:
    def cells(name: str, digits: int) -> list[str]:
        triples = table[[name, f"{name}_low", f"{name}_high"]].itertuples(index=False)
        return [f"{value:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]" for value, low, high in triples]

    columns = {"defence": table["defence"], "strength": table["strength"], "accuracy": cells("accuracy", 2)}
    columns |= {"tokens": table["tokens"].round(1), "bytes": table["bytes"].round().astype(int)}
    columns |= {leak.label: cells(leak.column, 1 if "psnr" in leak.column else 2) for leak in leaks}
    return pd.DataFrame(columns | {"audit": table["verdict"]})


def frontier_page(table: pd.DataFrame, leaks: Sequence[Leak], facts: Mapping[str, float]) -> Page:
    working = [leak for leak in leaks if leak.undefended.works]
    lead = [f"{len(table)} settings on {facts['images']:,} images and {facts['questions']:,} questions."]
    if failed := [leak.label for leak in leaks if leak not in working]:
        lead.append(f"No conclusion from {'; '.join(failed)}. What fails undefended credits no defence.")
    if seen := facts["questions_on_pruner_images"]:
        lead.append(
            f"The pruner was trained on the images of {seen:,} of the questions, which may flatter it."
        )
    baselines = "; ".join(f"{leak.label} {leak.undefended.baseline:.3g}" for leak in working) or "none"
    caption = (
        f"Noise is a multiple of the tokens' spread ({facts['spread']:.3g}). Bytes are the visual tokens of one "
        f"question. The question alone gives an accuracy of {facts['accuracy_question_only']:.2f}. "
        f"Baselines: {baselines}."
    )
    if "auc_question_only" in facts:
        caption += (
            f" The question alone, which can shape a mask, gives an AUC of {facts['auc_question_only']:.2f}."
        )
    plot = _plot(table, working, facts["accuracy_question_only"])
    threats = {leak.attack.title: leak.attack.threat for leak in leaks}
    blocks: list[Block] = [
        Chart(
            "frontier",
            "Accuracy against leakage",
            plot,
            "Up and to the left is better. A line joins a defence's strengths.",
        ),
        Table("frontier_table", "Every setting", _readable(table, working), f"{caption} {METHOD}"),
        Table("frontier", "", table),
        Text("Threat models", bullets=[f"{title}. {threat}" for title, threat in threats.items()]),
        Text("What this does not show", bullets=LIMITS),
    ]
    return Page("The privacy-utility frontier", lead, blocks)
