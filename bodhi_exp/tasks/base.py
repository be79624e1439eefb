"""What a task is, what it is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import pandas as pd
import torch

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.constraints import Checked
from bodhi_exp.core.progress import Watch, unwatched
from bodhi_exp.reporting.folder import Metric as Metric
from bodhi_exp.reporting.folder import Row
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.unused import Unused

Item = TypeVar("Item")
Value = TypeVar("Value")
Work = Callable[["Context", Item], Value]
Launch = Callable[[Work[Any, Any], "Context", Sequence[Any]], list[Any]]


def in_turn(work: Work[Item, Value], context: "Context", items: Sequence[Item]) -> list[Value]:
    """The `Launch` that stays in this process."""
    return [work(context, item) for item in items]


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
        log: Records curves while the task runs. They must be the start of the outcome's `series`.
        launch: Carries out `each`.
    """

    folder: Path
    cache: Cache
    device: torch.device
    seed: int = 0
    log: Watch = unwatched
    latest: Latest = field(default_factory=Latest)
    launch: Launch = in_turn

    def each(self, work: Work[Item, Value], items: Sequence[Item]) -> list[Value]:
        """Return what a method of the task gives for each item.

        Under a launcher each item is a job, with its own task and context. The items and results must be plain data.
        """
        return self.launch(work, self, items)


@dataclass(frozen=True)
class Outcome:
    """A task's result.

    Args:
        metrics: Goes to `metrics.json` and MLflow. NaN and infinity count as undefined.
        page: Becomes `report.html`, `summary.html` and one CSV file per table.
        headline: The metrics to print in the terminal, in order.
        series: Values by step (layer, epoch, image), which MLflow draws as curves.
        violation: Makes the command exit with status 1.
        rows: What a comparison measured. Each is a line of `load_results`, and a run of its own in MLflow.
        table: Text to print in the terminal, below the lead.
    """

    metrics: Mapping[str, Metric]
    page: Page
    headline: Sequence[str] = ()
    series: Mapping[str, Sequence[float]] = field(default_factory=dict)
    violation: bool = False
    findings: Sequence[str] = ()
    rows: Sequence[Row] = ()
    table: pd.DataFrame | None = None


def ready(metrics: Mapping[str, Metric], memory_gb: float | None = None, *plan: str) -> Outcome:
    """Return the outcome of a dry run, with any sentences on what the real one would do."""
    needs = "" if memory_gb is None else f" The run needs about {memory_gb} GB of memory."
    return Outcome(
        {**metrics, **({} if memory_gb is None else {"estimated_memory_gb": memory_gb})},
        Page("Dry run", [f"The settings and the data are usable.{needs}", *plan]),
        ["questions", "images", "estimated_memory_gb"],
    )


@dataclass(frozen=True, kw_only=True)
class Task(Checked, ABC):
    """A job's settings, and its work. A task's class is named as on the command line, as in `task=prune`.

    A field takes the setting of its name from under `task` or, if that has none, from the config's top level.
    """

    is_experiment: ClassVar[bool] = True  # or is it housekeeping, which MLflow is not told of?
    has_pieces: ClassVar[bool] = False  # does it use `Context.each`, whose work a launcher can share out?
    writes: ClassVar[Sequence[str]] = ()  # its own files that could be mistaken for its inputs

    @abstractmethod
    def run(self, context: Context) -> Outcome:
        """Do the work."""

    def dry_run(self, context: Context) -> Outcome:
        """Refuse what `run` would refuse at once, and say what it would need. No weights are downloaded."""
        return ready({})

    def unused(self) -> dict[str, Unused]:
        """Return the settings that the others leave without effect, each with the reason, as in "lora.rank"."""
        return {}

    def inputs(self) -> dict[str, Any]:
        """Return the settings that decide the result. A stored result stands while their fingerprints do."""
        unused = self.unused()
        return {f.name: getattr(self, f.name) for f in fields(self) if f.compare and f.name not in unused}
