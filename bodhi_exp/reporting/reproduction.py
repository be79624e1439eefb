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
class Study:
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
    finished = [cell for cell in sweep.cells if cell.status == "FINISHED"]
    return [
        c
        for c in finished
        if all({**c.setup, **c.varied}.get(key) in values for key, values in wanted.items())
    ]


def _row(study: Study, entry: Mapping[str, Any]) -> list[str]:
    cells = _matching(study.sweep, entry.get("where", {})) if study.sweep else []
    runs = [cell.metrics for cell in cells if entry["metric"] in cell.metrics]
    used = ", ".join(
        dict.fromkeys(v for c in cells for k, v in c.setup.items() if k in ("backbone", "vlm", "dataset"))
    )
    if not runs:
        ours = "undefined" if cells else "not run"
    elif "about" in entry:
        ours = f"{fmean((run[entry['metric']] - run[entry['about']]) ** 2 for run in runs) ** 0.5:.2g}"
    else:
        ours = Spread.of(runs, entry["metric"]).with_deviation()
    return [study.name, entry["label"], str(entry["value"]), ours, used]


def comparison(studies: Sequence[Study]) -> pd.DataFrame:
    """Return a row for each published figure: the paper's value, ours, and what ours ran with."""
    return pd.DataFrame([_row(study, entry) for study in studies for entry in study.paper], columns=_COLUMNS)


def reproduction_page(studies: Sequence[Study], size: str) -> Page:
    """Return the report of `make reproduce`, with a section for each preset that was asked for."""
    blocks: list[Block] = [Table("reproduction", "", comparison(studies))]
    for study in studies:
        if study.sweep is None:
            blocks.append(Text(study.title, ["Not run."]))
            blocks.append(Text("Why", [study.problem], private=True))
        else:
            said = [study.sweep.progress, *verdicts(study.sweep), study.sweep.note]
            blocks.append(Text(study.title, [*filter(None, said), study.reason]))
        if study.paper:
            blocks.append(
                Table(study.name, "The paper's and ours", comparison([study]).drop(columns="preset"))
            )
        elif study.sweep:
            blocks += [
                replace(chart, name=f"{study.name}_{chart.name}") for chart in sweep_charts(study.sweep)
            ]
    missing = [study.name for study in studies if study.sweep is None or study.sweep.unfinished]
    lead = [
        f"Presets at size={size}. Ours are means ± standard deviations over seeds. Wherever a model or a data set "
        "is not the paper's it is a stand-in, and the two figures are not expected to agree.",
        f"Not run, or not in full: {', '.join(missing)}." if missing else "Every preset ran.",
    ]
    return Page("The paper's results, beside ours", lead, blocks, "unsure" if missing else "neutral")
