"""The privacy-utility frontier: one table and one plot."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.scores import Score
from bodhi_exp.reporting.attack import LIMITS, MARGIN, MEASURES, METHOD
from bodhi_exp.reporting.figures import COLOURS, MARKERS, drawn, legend_below, literal, panels
from bodhi_exp.reporting.page import Block, Chart, Page, Table, Text


@dataclass(frozen=True)
class Leak:
    """One measure of leakage: its attack, that attack's name in the table, and its score without any defence."""

    name: str
    attack: Attack
    undefended: Score

    @property
    def column(self) -> str:
        return f"{self.name}_{self.undefended.name}"

    @property
    def label(self) -> str:
        measure, _, region = self.undefended.name.partition("_")
        part = ", sensitive regions" if region else ""
        title = "Same-photo region matching" if region and measure == "top1" else self.attack.title + part
        return f"{title}: {MEASURES.get(measure, measure)}"

    def doubted(self, table: pd.DataFrame) -> "pd.Series[bool]":
        """Mark the settings at which a low score would mislead, as a safeguard has found."""
        return table[f"{self.name}_doubt"].fillna("") != ""


@dataclass(frozen=True)
class Usefulness:
    """What the accuracy is of, and what it would be with nothing sent. `target` is a probe's, in words."""

    label: str
    baseline_name: str
    baseline: float
    target: str = ""


@drawn
def _plot(
    table: pd.DataFrame, column: str, label: str, baseline: float | None, usefulness: Usefulness
) -> Figure:
    figure, (axis,) = panels(height=2.5)
    for index, (name, rows) in enumerate(table.groupby("defence", sort=False)):
        style = {"color": COLOURS[(index - 1) % 6] if index not in (0, 7) else COLOURS[6 + bool(index)]}
        style["marker"] = MARKERS[index % len(MARKERS)]
        errors = [rows["accuracy"] - rows["accuracy_low"], rows["accuracy_high"] - rows["accuracy"]]
        axis.errorbar(rows[column], rows["accuracy"], errors, fmt="none", color=style["color"], alpha=0.2)
        words = literal(str(name).replace("_", " "))
        axis.plot(rows[column], rows["accuracy"], label=words, zorder=3 + (not index), **style)
    axis.axhline(usefulness.baseline, color="grey", linestyle=":", label=usefulness.baseline_name)
    if baseline is not None:
        axis.axvline(baseline, color="grey", linestyle="--", label="attack's baseline")
    axis.set(xlabel=literal(label, 48), ylabel=usefulness.label)
    legend_below(figure, *axis.get_legend_handles_labels())
    return figure


def _charts(table: pd.DataFrame, leaks: Sequence[Leak], usefulness: Usefulness) -> list[Block]:
    """Return accuracy against each measure of leakage, and against bytes. The first is named `frontier`."""
    measures = [
        *((leak.column, leak.label, leak.undefended.baseline) for leak in leaks),
        ("kB", "Sent: kB", None),
    ]
    hidden = {leak.column: table[leak.column].mask(leak.doubted(table)) for leak in leaks}
    table = table.assign(kB=table["bytes"] / 1000, **hidden)
    guide = "Up and to the left is better. A line joins a defence's strengths."
    return [
        Chart(
            f"frontier_{re.sub(r'[^A-Za-z0-9]', '_', column)}" if index else "frontier",
            label,
            _plot(table, column, label, baseline, usefulness),
            guide,
        )
        for index, (column, label, baseline) in enumerate(measures)
    ]


def _readable(table: pd.DataFrame, leaks: Sequence[Leak]) -> pd.DataFrame:
    def cells(name: str, digits: int) -> list[str]:
        triples = table[[name, f"{name}_low", f"{name}_high"]].itertuples(index=False)
        return [
            "n/a" if math.isnan(v) else f"{v:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"
            for v, low, high in triples
        ]

    columns = {"defence": table["defence"], "strength": table["strength"], "accuracy": cells("accuracy", 2)}
    columns |= {"tokens": table["tokens"].round(1), "bytes": table["bytes"].round().astype(int)}
    for leak in leaks:
        scores = zip(cells(leak.column, 1 if "psnr" in leak.column else 2), leak.doubted(table), strict=True)
        columns[leak.label] = [score + ", no conclusion" * doubted for score, doubted in scores]
        if (ceiling := f"{leak.column}_ceiling") in table:
            caps = ["" if math.isnan(most) else f", ceiling {most:.2f}" for most in table[ceiling]]
            columns[leak.label] = [text + cap for text, cap in zip(columns[leak.label], caps, strict=True)]
        if (by_mask := f"{leak.column}_mask_only") in table and leak.undefended.name == "top1_region":
            columns["The same by the mask alone"] = cells(by_mask, 2)
    return pd.DataFrame(columns | {"audit": table["verdict"]})


def frontier_page(
    table: pd.DataFrame,
    leaks: Sequence[Leak],
    facts: Mapping[str, float],
    usefulness: Usefulness,
    setting: Sequence[str],
) -> Page:
    working, measured = [leak for leak in leaks if leak.undefended.works], not math.isnan(usefulness.baseline)
    asked = f" and {facts['questions']:,} questions" if "accuracy_question_only" in facts else ""
    lead = [f"{len(table)} settings on {facts['images']:,} images{asked}.", *setting]
    if usefulness.target:
        lead.append(f"Accuracy is that of a linear probe for {usefulness.target}.")
    elif not measured:
        lead.append(
            "There is no accuracy or plot, as the data set has no classes to probe: put the images in subfolders."
        )
    if doubted := sorted({name for leak in working for name in table["defence"][leak.doubted(table)]}):
        lead.append(
            f"No conclusion on some settings of {', '.join(doubted)}, which may only encode the features. The plot "
            "leaves those out."
        )
    if failed := [leak.label for leak in leaks if leak not in working]:
        lead.append(f"No conclusion from {'; '.join(failed)}. What fails undefended credits no defence.")
    if seen := facts["questions_on_pruner_images"]:
        lead.append(
            f"The pruner was trained on the images of {seen:,} of the questions, which may flatter it."
        )
    baselines = "; ".join(f"{leak.label} {leak.undefended.baseline:.3g}" for leak in working) or "none"
    caption = (
        f"Noise is a multiple of the tokens' spread ({facts['spread']:.3g}). Bytes are those of one message. "
        + f"The accuracy's baseline, {usefulness.baseline_name}, is {usefulness.baseline:.2f}. " * measured
        + f"The attacks' baselines: {baselines}."
    )
    if "auc_question_only" in facts and asked:
        caption += (
            f" The question alone, which can shape a mask, gives an AUC of {facts['auc_question_only']:.2f}."
        )
    if any(column.endswith("_ceiling") for column in table):
        caption += (
            " A ceiling is the most that any attack on one message can expect, given the clip and the noise."
        )
    threats = {leak.attack.title: leak.attack.threat for leak in leaks}
    blocks: list[Block] = [
        *(_charts(table, working, usefulness) if measured else []),
        Table("frontier_table", "Every setting", _readable(table, working), f"{caption} {METHOD} {MARGIN}"),
        Table("frontier", "", table),
        Text("Threat models", bullets=[f"{title}. {threat}" for title, threat in threats.items()]),
        Text("What this does not show", bullets=LIMITS),
    ]
    return Page("The privacy-utility frontier", lead, blocks)
