"""What every task is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.progress import Watch, unwatched
from bodhi_exp.reporting.folder import Metric as Metric
from bodhi_exp.reporting.page import Page

Value = TypeVar("Value")


@dataclass
class Latest:
    """One piece of work that is too large for the cache, kept in case the next cell of a sweep needs it too."""

    _key: str | None = None
    _value: Any = None

    def fetch(self, key: str, compute: Callable[[], Value]) -> Value:
        """Return the value that is held if it has this key. Otherwise compute it, and hold that."""
        if key != self._key:
            self._key = self._value = None  # so that two are never held
            self._value, self._key = compute(), key
        return cast(Value, self._value)


@dataclass(frozen=True)
class Context:
    """The surroundings of one run.

    Args:
        folder: The run's own folder, for files beyond the usual ones.
        dry_run: Check the settings and the data, estimate memory, and do no more.
        log: Records curves while the task runs. They must be the start of the outcome's `series`.
    """

    folder: Path
    cache: Cache
    device: torch.device
    seed: int = 0
    dry_run: bool = False
    log: Watch = unwatched
    latest: Latest = field(default_factory=Latest)


@dataclass(frozen=True)
class Outcome:
    """A task's result.

    Args:
        metrics: Goes to `metrics.json` and MLflow. NaN and infinity count as undefined.
        page: Becomes `report.html`, `summary.html` and one CSV file per table.
        headline: The metrics to print in the terminal, in order.
        series: Values by step (layer, epoch, image), which MLflow draws as curves.
        violation: Makes the command exit with status 1.
    """

    metrics: Mapping[str, Metric]
    page: Page
    headline: Sequence[str] = ()
    series: Mapping[str, Sequence[float]] = field(default_factory=dict)
    violation: bool = False
    findings: Sequence[str] = ()


def ready(metrics: Mapping[str, Metric], memory_gb: float | None = None, *plan: str) -> Outcome:
    """Return the outcome of a dry run, with any sentences on what the real one would do."""
    needs = "" if memory_gb is None else f" The run needs about {memory_gb} GB of memory."
    return Outcome(
        {**metrics, **({} if memory_gb is None else {"estimated_memory_gb": memory_gb})},
        Page("Dry run", [f"The settings and the data are usable.{needs}", *plan]),
        ["questions", "images", "estimated_memory_gb"],
    )
