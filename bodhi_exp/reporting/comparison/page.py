"""A comparison's page."""

from collections.abc import Sequence

import pandas as pd

from bodhi_exp.attacks.scoring.scores import LEAKS, NO_CONCLUSION
from bodhi_exp.reporting.comparison.plot import comparison_figure
from bodhi_exp.reporting.comparison.table import UNDEFENDED, UTILITIES, Compared, Leak
from bodhi_exp.reporting.figures import drawn
from bodhi_exp.reporting.page import Block, Chart, Page, Table, Text
from bodhi_exp.reporting.tables import format_fixed, has_values, to_latex
from bodhi_exp.reporting.words import METHOD, listed

_LIMITS = [
    "A failed attack is no proof of privacy: a stronger one, or more pictures, may succeed.",
    "Each picture was sent once. Many messages of one scene, as from a video, give more away.",
    "No result here is differential privacy.",
]


def _cells(table: pd.DataFrame, name: str, form: str) -> list[str]:
    triples = table.reindex(columns=[name, f"{name}_low", f"{name}_high"]).itertuples(index=False)
    return [format_fixed(value, low, high, form) for value, low, high in triples]


def _scores(compared: Compared, leak: Leak, suffix: str = "", sign: str = "") -> list[str]:
    """Return a score's cells, of which those that may be too low are marked. A leak that was found stands."""
    table = compared.table
    cells = _cells(table, leak.column + suffix, sign + (".1f" if "psnr" in leak.score else ".2f"))
    found = table[f"{leak.name}_conclusion"] == LEAKS
    doubts = found.map({True: ", may be higher", False: f", {NO_CONCLUSION}"})
    notes = doubts.where(compared.doubted(leak), "")
    return [cell + note for cell, note in zip(cells, notes, strict=True)]


def readable(compared: Compared, leaks: Sequence[Leak]) -> pd.DataFrame:
    """Return each row's name, its utility, its bytes and these scores, as text with their intervals."""
    table = compared.table
    columns: dict[str, Sequence[object]] = {"Setting": compared.names()}
    for name, words in UTILITIES.items():
        if has_values(table, name):
            columns[words] = _cells(table, name, ".2f")
    columns["Bytes"] = _cells(table, "bytes", ",.0f")
    for leak in leaks:
        cells = _scores(compared, leak)
        for row, ceiling in enumerate(table.get(f"{leak.column}_ceiling", [])):
            if pd.notna(ceiling):
                cells[row] += f", ceiling {ceiling:.2f}"
        columns[leak.label] = cells
    return pd.DataFrame(columns)


def _further(compared: Compared) -> pd.DataFrame:
    """Return what the main table leaves out, as far as it tells the rows apart."""
    table = compared.table
    columns: dict[str, Sequence[object]] = {"Setting": compared.names()}
    if "tokens" in table and table["tokens"].nunique() > 1:
        columns["Tokens"] = _cells(table, "tokens", ",.4g")
    if has_values(table, "client_seconds"):
        columns["Client's CPU seconds"] = _cells(table, "client_seconds", ".2f")
    if has_values(table, "retained"):
        columns["Change in accuracy"] = _cells(table, "accuracy_change", "+.2f")
        columns["Share of the undefended accuracy"] = _cells(table, "retained", ".0%")
        columns["Share of the image's contribution"] = _cells(table, "contribution", ".0%")
    for leak in compared.working:
        if leak not in compared.main_leaks:
            columns[leak.label] = _scores(compared, leak)
        elif has_values(table, f"{leak.column}_change"):
            columns[f"{leak.label}, change"] = _scores(compared, leak, "_change", "+")
        by_mask = f"{leak.column}_mask_only"
        if leak.score == "top1_region" and has_values(table, by_mask) and table["tokens"].nunique() > 1:
            columns["The same by the mask alone"] = _cells(table, by_mask, ".2f")
    if "verdict" in table and not table["verdict"].isin(["no noise", "not audited"]).all():
        columns["Audit of the noise"] = list(table["verdict"])
    return pd.DataFrame(columns)


def _title(compared: Compared) -> str:
    table = compared.table
    conclusions = table[list({f"{leak.name}_conclusion" for leak in compared.leaks})]
    leaking = int(conclusions.eq(LEAKS).any(axis=1).sum())
    if leaking == len(table):
        return f"All {len(table)} settings leak." if leaking > 1 else "The one setting leaks."
    if leaking:
        verb = "leaks" if leaking == 1 else "leak"
        return f"{leaking} of {len(table)} settings {verb}. For the rest, that is no proof of privacy."
    return "No attack succeeded, which is no proof of privacy."


def _least(compared: Compared, leak: Leak) -> str:
    """Say which row gives least away to an attack, and what that costs."""
    table, scores = compared.table, compared.credited(leak)
    best, worst = scores.idxmin(), table[leak.column].idxmax()
    if not table[f"{leak.column}_high"][best] < table[leak.column][worst] or compared.doubted(leak)[best]:
        return f"{leak.label}. No setting is clearly lower than the highest, {table[leak.column][worst]:.2f}."
    baseline, cost = table[f"{leak.column}_baseline"][best], ""
    if compared.utility and pd.notna(table[compared.utility][best]):
        cost = f" {UTILITIES[compared.utility]} is then {table[compared.utility][best]:.2f}."
    return (
        f"{leak.label}. The lowest that counts is {scores[best]:.2f} ({compared.names()[best]}), against "
        f"{table[leak.column][worst]:.2f} at worst and a baseline of {baseline:.2f}.{cost}"
    )


def findings_of(compared: Compared) -> list[str]:
    """Return what a comparison shows, in sentences."""
    names = pd.Series(compared.names())
    lines = [_least(compared, leak) for leak in compared.main_leaks]
    if compared.why_unranked:
        lines.append(f"The settings are not ranked, as {compared.why_unranked}.")
    for leak in compared.main_leaks:
        if (doubted := compared.doubted(leak)).any():
            lines.append(
                f"{leak.title} may miss a leak, so its score earns no credit, at: {'; '.join(names[doubted])}."
            )
    working = {leak.name for leak in compared.working}
    if failed := list(dict.fromkeys(leak.title for leak in compared.leaks if leak.name not in working)):
        lines.append(f"No conclusion from {listed(failed)}. What fails with no defence credits none.")
    return lines


def _caption(compared: Compared) -> str:
    table, seeds = compared.table, int(compared.table["seeds"].max())
    lines = ["Brackets are 95% intervals over the pictures."]
    if seeds > 1:
        lines = [
            f"Means of {seeds} seeds. Each 95% interval spans that over the seeds and that over the pictures."
        ]
    if compared.utility == "agreement":
        kind = table["agreement_on"].dropna().iloc[0]
        lines.append(f"Agreement is how often the model's {kind} is the one that it gives with no defence.")
    baselines = [(UTILITIES[compared.utility], compared.utility)] if compared.utility else []
    baselines += [(leak.label, leak.column) for leak in compared.main_leaks]
    if baselines:
        values = [f"{words} {table[f'{column}_baseline'].mean():.2f}" for words, column in baselines]
        lines.append(f"With nothing to go on: {'; '.join(values)}.")
    return " ".join(lines)


def comparison_blocks(compared: Compared, name: str) -> tuple[list[Block], dict[str, str]]:
    """Return the plot and the tables, whose files begin with `name`, and the main table as LaTeX."""
    table, main, caption = compared.table, readable(compared, compared.main_leaks), _caption(compared)
    shown = main.copy()
    shown.insert(0, "No.", range(1, len(main) + 1))
    notes = [caption]
    if not compared.why_unranked:
        shown["Unbeaten"] = table["unbeaten"].map({True: "yes", False: ""})
        notes.append("A setting is unbeaten if no other is as good in every estimate, and better in one.")
    if any(has_values(table, f"{leak.column}_ceiling") for leak in compared.leaks):
        notes.append(
            "A ceiling is the most that any attack on one message can expect, given the clip and the noise."
        )
    blocks: list[Block] = []
    if compared.leaks:
        guide = (
            f"{'Up' if compared.utility else 'Down'} and to the left is better. Grey bars are the intervals, and "
            "dotted lines the baselines. A marker that would hide another is moved, and a line leads to its place."
        )
        if any(compared.doubted(leak).any() for leak in compared.leaks):
            guide += " A hollow marker earns no credit: the attack may miss a leak there."
        heading = f"Leakage against {'utility' if compared.utility else 'size'}"
        blocks.append(Chart(name, heading, drawn(comparison_figure)(compared), guide))
    blocks += [Table(f"{name}_table", "Every setting", shown, " ".join(notes)), Table(name, "", table)]
    further = _further(compared)
    if len(further.columns) > 1:
        about = f'A change is from "{UNDEFENDED}" at the same layer and seed, paired by picture.'
        if has_values(table, "retained"):
            about += " The image's contribution is the accuracy above that of the question alone."
        blocks.append(Table(f"{name}_differences", "Further figures", further, about))
    return blocks, {f"{name}.tex": to_latex(main, 1, caption)}


def _scored(compared: Compared) -> list[str]:
    """Say on how many pictures each attack was scored, as some take a sample."""
    first, sentences = compared.rows[0].metrics, []
    for name, title in {leak.name: leak.title for leak in compared.leaks}.items():
        if f"{name}_images" in first:
            sentence = f"{title} was scored on {first[f'{name}_images']:,.0f} pictures"
            if f"{name}_gallery" in first:
                sentence += f", against a gallery of {first[f'{name}_gallery']:,.0f}"
            sentences.append(f"{sentence}.")
    return sentences


def comparison_page(
    compared: Compared, name: str, setting: Sequence[str], threats: Sequence[str], notes: Sequence[str] = ()
) -> Page:
    """Return the report of a comparison.

    Args:
        setting: Sentences about the model and the pictures.
        threats: Each attack's threat model.
        notes: Further sentences on the method.
    """
    blocks, texts = comparison_blocks(compared, name)
    blocks += [
        Text("Method", [" ".join([*notes, *_scored(compared), METHOD])], threats),
        Text("What this does not show", bullets=_LIMITS),
    ]
    return Page(
        _title(compared),
        [" ".join(setting), *findings_of(compared)],
        blocks,
        "bad" if compared.working else "unsure",
        texts,
    )
