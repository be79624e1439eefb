"""Timing, and the data that benchmarks run on."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from bodhi_exp.core.intervals import binomial_interval

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Row:
    """A measured figure against its target. `at_least` says which way is better.

    For a rate, `benefit` is the end of its interval that is compared with the target.
    """

    work: str
    value: float
    target: float
    at_least: bool
    detail: str
    benefit: float | None = None

    @property
    def met(self) -> bool:
        value = self.value if self.benefit is None else self.benefit
        return value >= self.target if self.at_least else value <= self.target


def rate(work: str, hits: list[bool], target: float, *, at_least: bool, note: str = "") -> Row:
    """A rate meets its target if its exact 95% interval reaches it."""
    low, high = binomial_interval(sum(hits), len(hits))
    detail = f"{sum(hits)} of {len(hits)}, interval {low:.3f} to {high:.3f}{note}"
    return Row(work, sum(hits) / len(hits), target, at_least, detail, benefit=high if at_least else low)


class NoDataError(Exception):
    pass


def coco_root() -> Path:
    root = Path(os.environ.get("BODHI_TEST_DATA", "")) / "coco"
    if not root.is_dir():
        raise NoDataError("set BODHI_TEST_DATA to a folder that holds coco/ in the official layout")
    return root.resolve()


def seconds(work: Callable[[], object]) -> float:
    time.sleep(0.2)  # the last library's threads spin for a while after it returns
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_times(*works: Callable[[], object], repeats: int = 3) -> list[float]:
    """Time the works in turn, so that a slow spell hits them alike, and return each one's best."""
    return [
        min(times) for times in zip(*([seconds(work) for work in works] for _ in range(repeats)), strict=True)
    ]


def process(*arguments: str) -> tuple[float, float]:
    """Run Python in a new process, and return its seconds and its peak resident memory in GB."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as errors:
        child = psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=errors, cwd=ROOT)
        while child.poll() is None:
            peak = max(peak, child.memory_info().rss)
            time.sleep(0.05)
        if child.returncode:
            errors.seek(0)
            raise RuntimeError(errors.read())
    return time.perf_counter() - start, peak / 1e9


def command(workdir: Path, *overrides: str) -> tuple[float, float]:
    """Do the same with run.py."""
    return process("run.py", *overrides, f"workdir='{workdir}'")
