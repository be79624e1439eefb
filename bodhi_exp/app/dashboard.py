"""The view on which MLflow's dashboard opens: the latest sweep's cells or comparison's rows, ready to compare.

It is one of MLflow's saved views, which are tags of the experiment, and which an address can name.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bodhi_exp.app.summary import sweep_in_store, sweep_of_one
from bodhi_exp.app.tracking.record import milliseconds
from bodhi_exp.app.tracking.store import Store, safe_key
from bodhi_exp.core.errors import InputError
from bodhi_exp.reporting.sweeps.grid import shortened
from bodhi_exp.reporting.sweeps.results import Sweep

VIEW = "bodhi-latest"
_CURRENT = "tags.superseded IS NULL and attributes.status = 'FINISHED'"
_PIXELS, _MARGIN = 7, 40  # a column's width: for each letter, and around them
_VALUE_LETTERS = 9


@dataclass(frozen=True)
class SavedView:
    """Which runs the dashboard's table shows, as a search `condition`, and its `columns` with their widths."""

    name: str
    condition: str
    columns: dict[str, int]

    def saved(self) -> str:
        """Return the view as the dashboard itself stores one."""
        state = {
            "searchFilter": self.condition,
            # In the order of their dates, the runs would be folded away under their parent.
            "orderByKey": "tags.`mlflow.runName`",
            "orderByAsc": True,
            "selectedColumns": list(self.columns),
            "columnOrder": list(self.columns),
            "columnWidths": self.columns,
            "runsHiddenMode": "SHOW_ALL",  # its charts would draw only the first ten
        }
        return json.dumps({"name": self.name, "createdAt": milliseconds(), "state": json.dumps(state)})


def _view(store: Store, run: Any, sweep: Sweep) -> SavedView:
    members = f"tags.`bodhi.comparison` = '{run.data.tags.get('bodhi.record')}'"
    if store.search(members):  # the rows of a frontier from the first two releases have no runs
        sweep = sweep.by_row
        texts = sweep.texts
    else:
        members = f"tags.`mlflow.parentRunId` = '{run.info.run_id}'"
        texts = [name for name, sign in (("verdict", "flagged"), ("conclusion", "works")) if sweep.has(sign)]
    columns = [
        ("params", key, max(len(shortened(cell.varied[key])) for cell in sweep.cells))
        for key in sweep.cells[0].varied
    ]
    columns += [("tags", name, _VALUE_LETTERS) for name in texts]
    columns += [("metrics", name, _VALUE_LETTERS) for name in sweep.shown]
    widths = {
        f"{kind}.`{safe_key(name)}`": _MARGIN + _PIXELS * max(len(name), letters)
        for kind, name, letters in columns
    }
    return SavedView(f"Latest: {run.info.run_name}", f"{members} and {_CURRENT}", widths)


def latest_view(store: Store) -> SavedView | None:
    """Return the view of the newest sweep or comparison that has a result, if there is one."""
    sweeps = store.search("tags.`bodhi.kind` = 'sweep'")
    compared = store.search(
        "tags.`bodhi.rows` IS NOT NULL and tags.`mlflow.parentRunId` IS NULL and attributes.status = 'FINISHED'"
    )
    for run in sorted([*sweeps, *compared], key=lambda run: -run.info.start_time):
        # Its files may be another user's, or a search may not have listed its cells yet.
        with suppress(InputError):
            sweep = (sweep_of_one if "bodhi.rows" in run.data.tags else sweep_in_store)(store, run)
            if sweep.unfinished < len(sweep.cells):
                return _view(store, run, sweep)
    return None


def addresses(store: Store, server: str) -> list[str]:
    """Save the latest view in the store, and return the lines that tell the user where to look."""
    all_runs = f"{server}/#/experiments/{store.experiment}/runs?workflowType=machine_learning"
    view = latest_view(store)
    if view is None:
        return [f"Dashboard: {all_runs}"]
    store.client.set_experiment_tag(store.experiment, f"mlflow.sharedViewState.{VIEW}", view.saved())
    return [f"Dashboard: {all_runs}&viewStateShareKey={VIEW}", f"  {view.name}", f"All runs: {all_runs}"]
