"""The privacy-utility frontier's page."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from bodhi_exp.attacks.scoring.conclusion import LEAKS, NO_CONCLUSION
from bodhi_exp.reporting.attack import LIMITS, MARGIN, METHOD
from bodhi_exp.reporting.frontier_charts import charts
from bodhi_exp.reporting.page import Block, Page, Table, Text
from bodhi_exp.reporting.tables import format_fixed
from bodhi_exp.reporting.tradeoffs import Leak, Usefulness, unbeaten


def _cells(table: pd.DataFrame, name: str, form: str) -> list[str]:
    triples = table.reindex(columns=[name, f"{name}_low", f"{name}_high"]).itertuples(index=False)
    return [format_fixed(value, low, high, form) for value, low, high in triples]


def _qualified(cells: Sequence[str], table: pd.DataFrame, leak: Leak) -> list[str]:
    """Mark the scores that may be too low. A leak that was found stands all the same."""
    found = table[f"{leak.name}_conclusion"] == LEAKS
    notes = found.map({True: ", may be higher", False: f", {NO_CONCLUSION}"}).where(leak.doubted(table), "")
    return [cell + note for cell, note in zip(cells, notes, strict=True)]


def _readable(table: pd.DataFrame, leaks: Sequence[Leak]) -> pd.DataFrame:
    columns = {
        "defence": table["defence"],
        "strength": table["strength"],
        "accuracy": _cells(table, "accuracy", ".2f"),
    }
    columns |= {"tokens": table["tokens"].round(1), "bytes": table["bytes"].round().astype(int)}
    columns |= {"client seconds": table["client_seconds"].round(2)}
    for leak in leaks:
        scores = _cells(table, leak.column, ".1f" if "psnr" in leak.column else ".2f")
        columns[leak.label] = _qualified(scores, table, leak)
        if (ceiling := f"{leak.column}_ceiling") in table:
            caps = ["" if math.isnan(most) else f", ceiling {most:.2f}" for most in table[ceiling]]
            columns[leak.label] = [text + cap for text, cap in zip(columns[leak.label], caps, strict=True)]
        if (by_mask := f"{leak.column}_mask_only") in table and leak.undefended.name == "top1_region":
            columns["The same by the mask alone"] = _cells(table, by_mask, ".2f")
    return pd.DataFrame(
        columns | {"audit": table["verdict"], "unbeaten": table["unbeaten"].map({True: "yes", False: ""})}
    )


def _differences(table: pd.DataFrame, leaks: Sequence[Leak]) -> Table:
    rows = table[1:]
    columns = {"defence": rows["defence"], "strength": rows["strength"]}
    if "retained" in table:
        columns["change in accuracy"] = _cells(rows, "accuracy_change", "+.2f")
        columns["share of undefended"] = _cells(rows, "retained", ".0%")
        columns["share of the image's contribution"] = _cells(rows, "contribution", ".0%")
    for leak in leaks:
        changes = _cells(rows, f"{leak.column}_change", "+.2f")
        columns[f"Change in {leak.label}"] = _qualified(changes, rows, leak)
    caption = (
        "Differences from no defence, paired by image. The image's contribution is the accuracy above that of the "
        "question alone. A tuned server can also gain by learning the data set's usual answers."
    )
    return Table("frontier_differences", "Beside no defence", pd.DataFrame(columns), caption)


def frontier_page(
    table: pd.DataFrame,
    leaks: Sequence[Leak],
    facts: Mapping[str, float],
    usefulness: Usefulness,
    setting: Sequence[str],
) -> Page:
    """Return the report of `task=frontier`.

    Args:
        table: A row for each setting. The first has no defence.
        facts: The figures that all settings share, such as the number of images.
        setting: Sentences about the model, and about what all defences use.
    """
    working, measured = [leak for leak in leaks if leak.undefended.works], not math.isnan(usefulness.baseline)
    costs = [table["bytes"], *(leak.credited(table) for leak in working)]
    table = table.assign(unbeaten=unbeaten(table["accuracy"], costs))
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
            f"At some settings of {', '.join(doubted)}, an attack may miss a leak, so a low score earns no credit."
        )
    if failed := [leak.label for leak in leaks if leak not in working]:
        lead.append(f"No conclusion from {'; '.join(failed)}. What fails undefended credits no defence.")
    if tuned := list(table["defence"][table["tuned"]].unique()):
        count = facts["tuning_questions"]
        lead.append(f"For {', '.join(tuned)}, the model was tuned on {count:,} questions about other images.")
    if seen := facts["questions_on_pruner_images"]:
        lead.append(
            f"The pruner was trained on the images of {seen:,} of the questions, which may flatter it."
        )
    baselines = "; ".join(f"{leak.label} {leak.undefended.baseline:.3g}" for leak in working) or "none"
    caption = (
        f"Noise is a multiple of the tokens' spread ({facts['spread']:.3g}). Bytes are those of one message, and "
        f"the picture as a JPEG takes {facts['jpeg_bytes']:,.0f}. On a CPU, the client's seconds are summed over its "
        "cores. A setting is unbeaten if no other is as good in accuracy, bytes and every leak, and better in one. "
        "That goes by the estimates, so compare the intervals too. "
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
        *(charts(table, working, usefulness, facts["jpeg_bytes"]) if measured else []),
        Table("frontier_table", "Every setting", _readable(table, working), f"{caption} {METHOD} {MARGIN}"),
        _differences(table, working),
        Table("frontier", "", table),
        Text("Threat models", bullets=[f"{title}. {threat}" for title, threat in threats.items()]),
        Text("What this does not show", bullets=LIMITS),
    ]
    return Page("The privacy-utility frontier", lead, blocks)
