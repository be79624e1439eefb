"""What every task is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from bodhi_exp.core.cache import Cache
from bodhi_exp.reporting.page import Page

Metric = float | int | str | None


@dataclass(frozen=True)
class Context:
    """The surroundings of one run.

    Args:
        folder: The run's own folder, for files beyond the usual ones.
        dry_run: Check the settings and the data, estimate memory, and do no more.
    """

    folder: Path
    cache: Cache
    device: torch.device
    seed: int = 0
    dry_run: bool = False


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
