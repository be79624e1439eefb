"""The report that sets the papers' published figures beside ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import pandas as pd

from bodhi_exp.reporting.page import Block, Page, Table, Text
from bodhi_exp.reporting.spread import Spread
from bodhi_exp.reporting.sweeps.charts import sweep_charts
from bodhi_exp.reporting.sweeps.lead import verdicts
from bodhi_exp.reporting.sweeps.results import CellResult, Sweep

_COLUMNS = ["preset", "figure", "paper", "ours", "ran with"]


@dataclass(frozen=True)
class PresetResult:
    """One preset's results, and the `paper`'s figures for it. Without a `sweep`, `problem` says why."""

    name: str
    title: str
    reason: str
    paper: Sequence[Mapping[str, Any]]
    sweep: Sweep | None
    problem: str


def _matching(sweep: Sweep, where: Mapping[str, Any]) -> list[CellResult]:
    """A list of values accepts any of them: the paper's model, or its stand-in."""
    wanted = {
        key: list(map(str, value if isinstance(value, list) else [value])) for key, value in where.items()
    }
    matching = []
    for cell in sweep.cells:
        settings = {**cell.setup, **cell.varied}
        if cell.status == "FINISHED" and all(settings.get(key) in values for key, values in wanted.items()):
            matching.append(cell)
    return matching


def _row(preset: PresetResult, entry: Mapping[str, Any]) -> list[str]:
    cells = _matching(preset.sweep, entry.get("where", {})) if preset.sweep else []
    runs = [cell.metrics for cell in cells if entry["metric"] in cell.metrics]
    used = []
    for cell in cells:
        used += [value for key, value in cell.setup.items() if key in ("backbone", "vlm", "dataset")]
    if not runs:
        ours = "undefined" if cells else "not run"
    elif "about" in entry:
        ours = f"{fmean((run[entry['metric']] - run[entry['about']]) ** 2 for run in runs) ** 0.5:.2g}"
    else:
        ours = Spread.of(runs, entry["metric"]).with_deviation()
    return [preset.name, entry["label"], str(entry["value"]), ours, ", ".join(dict.fromkeys(used))]


def comparison(presets: Sequence[PresetResult]) -> pd.DataFrame:
    """Return a row for each published figure: the paper's value, ours, and what ours ran with."""
    return pd.DataFrame(
        [_row(preset, entry) for preset in presets for entry in preset.paper], columns=_COLUMNS
    )


def reproduction_page(presets: Sequence[PresetResult], size: str) -> Page:
    """Return the report of `make reproduce`, with a section for each preset that was asked for."""
    blocks: list[Block] = [Table("reproduction", "", comparison(presets))]
    for preset in presets:
        if preset.sweep is None:
            blocks.append(Text(preset.title, ["Not run."]))
            blocks.append(Text("Why", [preset.problem], private=True))
        else:
            said = [preset.sweep.progress, *verdicts(preset.sweep), preset.sweep.note]
            blocks.append(Text(preset.title, [*filter(None, said), preset.reason]))
        if preset.paper:
            blocks.append(
                Table(preset.name, "The paper's and ours", comparison([preset]).drop(columns="preset"))
            )
        elif preset.sweep:
            blocks += [
                replace(chart, name=f"{preset.name}_{chart.name}") for chart in sweep_charts(preset.sweep)
            ]
    missing = [preset.name for preset in presets if preset.sweep is None or preset.sweep.unfinished]
    lead = [
        f"Presets at size={size}. Ours are means ± standard deviations over seeds. Wherever a model or a data set "
        "is not the paper's it is a stand-in, and the two figures are not expected to agree.",
        f"Not run, or not in full: {', '.join(missing)}." if missing else "Every preset ran.",
    ]
    return Page("The paper's results, beside ours", lead, blocks, "unsure" if missing else "neutral")
