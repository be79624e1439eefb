"""Reading a sweep back, from its folder or from MLflow alone. Also `task=report`."""

import json
import os
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from bodhi_exp.app.config.paths import shareable
from bodhi_exp.app.config.schema import Summary
from bodhi_exp.app.sweeps.cells import attempts
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import Store
from bodhi_exp.attacks.scoring.gate import TERMS
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import read_text
from bodhi_exp.core.manifest import Format
from bodhi_exp.reporting.folder import ROWS, ROWS_FILE, Row, released_frontier, rows_in
from bodhi_exp.reporting.sweeps.grid import with_audits_order
from bodhi_exp.reporting.sweeps.meanings import is_companion
from bodhi_exp.reporting.sweeps.page import sweep_page
from bodhi_exp.reporting.sweeps.results import CellResult, Sweep
from bodhi_exp.tasks.base import Context, Outcome, Task

MANIFEST, SWEEP = "sweep.json", Format("", version_key="format_version")
_DEPENDS_ON_CACHE = ("images_encoded", "images_scored", "images_grouped")
_ATTACK_TERMS = *TERMS, "attack_title", "scores", "conclusion", "doubt", "agreement_on"
_SETUP = ("backbone", "vlm", "dataset", "dataset.split", "dataset.limit")


@dataclass(frozen=True)
class _CellRun:
    """One cell's run, wherever it is read from."""

    status: str
    metrics: Mapping[str, float]
    tags: Mapping[str, str]
    parameters: Mapping[str, str]
    curve: Callable[[str], dict[int, float]]
    file: Callable[[str], bytes]

    @property
    def headline(self) -> list[str]:
        """The names of its main metrics, in order. Some may be text, or undefined."""
        return self.tags.get("bodhi.headline", "").split(",")

    def result(self, varied: Mapping[str, str], options: Summary, measured: Collection[str]) -> CellResult:
        """Return what the summary shows of this run: its figures if it finished, or else its error.

        `measured` are the metrics for which any run of the sweep has a number.
        """
        if self.status != "FINISHED":
            stored = Path(self.tags.get("folder", ""), "error.txt")
            cause = (
                read_text(stored)
                if "folder" in self.tags and os.access(stored, os.R_OK)  # it may be another user's
                else self.tags.get("error", "")
            )
            return CellResult(varied, self.status, error=cause.strip().rpartition("\n")[2])
        return CellResult(
            varied,
            "FINISHED",
            metrics={
                k: v for k, v in sorted(self.metrics.items()) if "/" not in k and k not in _DEPENDS_ON_CACHE
            },
            verdict=self.tags.get("verdict") or self.tags.get("conclusion", ""),
            violation=self.tags.get("bodhi.violation") == "1",
            alpha=float(self.parameters.get("alpha", "nan")),
            curves={name: self.curve(name) for name in options.curves},
            setup={key: self.parameters[key] for key in _SETUP if self.parameters.get(key, "null") != "null"},
            pictures={name: self._drawing(name) for name in options.pictures},
            findings=self.tags.get("bodhi.findings", "").splitlines(),
            folder=Path(self.tags["folder"]) if "folder" in self.tags else None,
            score=next((name for name in self.headline if name in measured), ""),
            concepts=self.parameters.get("concepts", ""),
            rows=self._rows(),
            terms={name: self.tags[name] for name in _ATTACK_TERMS if name in self.tags},
        )

    def _rows(self) -> list[Row]:
        if "bodhi.rows" in self.tags:
            return rows_in(ROWS.upgraded(json.loads(self.file(ROWS_FILE)), ROWS_FILE))
        return released_frontier(self.metrics, self.file)

    def _drawing(self, name: str) -> dict[str, bytes]:
        files = {"png": self.file(f"{name}.png")}
        with suppress(InputError, OSError):  # the first release drew no others
            files |= {suffix: self.file(f"{name}.{suffix}") for suffix in ("pdf", "svg")}
        return files


def _sweep(name: str, manifest: Mapping[str, Any], runs: Mapping[str, _CellRun]) -> Sweep:
    """`runs` has each cell's run under its key."""
    options, chosen = Summary(**manifest["summary"]), [runs.get(cell["key"]) for cell in manifest["cells"]]
    finished = [run for run in chosen if run and run.status == "FINISHED"]
    measured = {name for run in finished for name in run.metrics if name not in _DEPENDS_ON_CACHE}
    cells = [
        run.result(cell["varied"], options, measured) if run else CellResult(cell["varied"], "NOT RUN")
        for cell, run in zip(manifest["cells"], chosen, strict=True)
    ]
    setup = {key: dict.fromkeys(cell.setup[key] for cell in cells if key in cell.setup) for key in _SETUP}
    # Every run's first metric comes before any run's second.
    headline = chain(*zip_longest(*([name for name in run.headline if name in measured] for run in finished)))
    main = [name for name in dict.fromkeys(headline) if name]
    if not main:  # a task of the user's may name none
        main = sorted(name for name in measured if "/" not in name and not is_companion(name))
    sweep = Sweep(
        title=options.title or name,
        note=options.note or "",
        setup=" ".join(f"{key}={','.join(values)}" for key, values in setup.items() if values),
        cells=cells,
        metrics=list(options.metrics) or main,
        x=options.x,
        over=options.over,
        tradeoff=options.tradeoff,
        paired=options.paired,
        shareable=shareable,
        chosen=bool(options.metrics),
    )
    return with_audits_order(sweep)


def _defined(values: Sequence[float | None]) -> dict[int, float]:
    return {step: value for step, value in enumerate(values) if value is not None}


def _recorded(record: RunRecord, folder: Path) -> _CellRun:
    return _CellRun(
        record.status, record.metrics, record.tags | {"folder": str(folder)}, record.parameters,
        lambda name: _defined(record.series.get(name, [])), lambda name: (folder / name).read_bytes(),
    )  # fmt: skip


def sweep_in_folder(folder: Path) -> Sweep:
    """Return a sweep as its own folder has it."""
    parent = RunRecord.read(folder)
    assert parent
    found = attempts(folder, parent.id).values()
    runs = {one.cell.tag: _recorded(one.record, one.folder) for one in found if one.record}
    return _sweep(parent.name, SWEEP.read(folder / MANIFEST), runs)


def _artifact(store: Store, run: str, name: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        try:
            return Path(store.client.download_artifacts(run, name, folder)).read_bytes()
        except Exception as error:  # each kind of artifact store has its own errors
            raise InputError(f"Cannot read {name} of the run {run}: {error}") from None


def _logged(store: Store, run: Any) -> _CellRun:
    def curve(name: str) -> dict[int, float]:
        return {point.step: point.value for point in store.client.get_metric_history(run.info.run_id, name)}

    file = partial(_artifact, store, run.info.run_id)
    return _CellRun(run.info.status, run.data.metrics, run.data.tags, run.data.params, curve, file)


def sweep_in_store(store: Store, parent: Any) -> Sweep:
    """Return a sweep as MLflow has it, given its parent run."""
    manifest = SWEEP.upgraded(json.loads(_artifact(store, parent.info.run_id, MANIFEST)), "This sweep")
    # Sorted so that the newest finished run of each cell wins.
    runs = sorted(
        store.children(parent.info.run_id), key=lambda r: (r.info.status == "FINISHED", r.info.start_time)
    )
    return _sweep(
        parent.info.run_name, manifest, {r.data.tags.get("bodhi.cell"): _logged(store, r) for r in runs}
    )


def sweep_of_one(store: Store, run: Any) -> Sweep:
    """Return a run in MLflow, such as a comparison's, as a sweep of one cell."""
    manifest = {"summary": {}, "cells": [{"key": "", "varied": {}}]}
    return _sweep(run.info.run_name, manifest, {"": _logged(store, run)})


def find_sweep(store: Store, wanted: str | None) -> Any:
    """Return the newest sweep, or the newest with this name or run id."""
    sweeps = store.search("tags.`bodhi.kind` = 'sweep'")
    require((sweeps, "This store has no sweep: check workdir, or run one with -m."))
    for run in sweeps:
        if wanted is None or wanted == run.info.run_name or run.info.run_id.startswith(wanted):
            return run
    known = ", ".join(f"{run.info.run_name} ({run.info.run_id[:8]})" for run in sweeps[:10])
    raise InputError(f"task.sweep={wanted} is not a sweep in this store. The latest are: {known}.")


@dataclass(frozen=True, kw_only=True)
class report(Task):
    """Rebuilds a past sweep's summary from the store alone."""

    workdir: str
    sweep: str | None = None

    is_experiment = False

    def run(self, context: Context) -> Outcome:
        return self._summary(Store.of(self.workdir), context.folder)

    def dry_run(self, context: Context) -> Outcome:
        return self._summary(Store.of(self.workdir, look=True), context.folder)

    def _summary(self, store: Store, folder: Path) -> Outcome:
        parent = find_sweep(store, self.sweep)
        found = sweep_in_store(store, parent)
        metrics = {"sweep": parent.info.run_id, "cells": len(found.cells), "unfinished": found.unfinished}
        return Outcome(metrics, sweep_page(found, folder))
