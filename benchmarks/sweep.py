"""The 135-cell grid beside 135 cold runs, and what the framework adds to a cell."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row, coco_root, command

CELLS = 135


def coco_sample() -> list[str]:
    return ["dataset=coco", f"dataset.root='{coco_root()}'", "dataset.split=val2017", "dataset.limit=61"]


def fresh(*overrides: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return command(Path(folder), *overrides)[0]


def measure() -> Iterator[Row]:
    # Next to no work in each cell, so its time is all composing, checking, reporting and logging.
    idle = ["-m", "dataset=synthetic", "reference=none", "mechanism=none"]
    few, many = (fresh(*idle, f"seed=range({cells})") for cells in (2, 42))
    yield Row("Seconds that the framework adds to a cell", (many - few) / 40, 0.5, False, "report included")

    audits = [*coco_sample(), "task.tradeoff=false", "task.settings.shortfall=false"]
    cold = sum(fresh(*audits, "task.probe_factor=0.98", f"K={k}") for k in (2, 8)) / 2
    grid = fresh("experiment=ablation_grid", *audits)
    detail = f"{grid:.0f} s from a cold cache; one cold run {cold:.1f} s"
    yield Row("The grid's audits, share of 135 cold runs", grid / (CELLS * cold), 0.04, False, detail)
