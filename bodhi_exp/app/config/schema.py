"""The settings that the app itself reads. Any other is typed by the task or the component that takes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from bodhi_exp.core.constraints import CountOrZero, Positive
from bodhi_exp.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Summary:
    """How a sweep is summarised. Presets fill it in.

    Args:
        metrics: What to tabulate and plot; by default, the task's headline.
        x: The setting along the plots' horizontal axis.
        over: The settings that are repetitions, and are averaged over.
        tradeoff: Two metrics to plot against each other, the horizontal one first.
        paired: Also give what each factor changes from the first setting, paired by repetition.
        curves: Series to plot, such as `image/deviation`.
        pictures: Charts of the first cell to show, by file name without `.png`.
        data: The real data ("coco", "mot", "vqav2" or "vqa_rad") that `task=reproduce` should pass on.
        pruner: Whether it should also pass on a trained pruner.
        paper: The paper's figures: `label`, `metric`, `value`, and `where` (the matching cells' settings).
            With `about`, ours is the root mean square of the metric's difference from that other metric.
        reason: Why ours may differ from the paper's. `task=reproduce` runs the presets that have one.
    """

    title: str | None = None
    note: str | None = None
    metrics: Sequence[str] = ()
    x: str | None = None
    over: Sequence[str] = ("seed",)
    tradeoff: Sequence[str] = ()
    paired: bool = False
    curves: Sequence[str] = ()
    pictures: Sequence[str] = ()
    data: str | None = None
    pruner: bool = False
    paper: Sequence[Mapping[str, Any]] = ()
    reason: str | None = None

    def __post_init__(self) -> None:
        if len(self.tradeoff) not in (0, 2):
            raise InputError("summary.tradeoff takes two metrics, such as [psnr_region,utility].")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The top-level settings that hold for every task. conf/config.yaml gives their defaults and meanings."""

    seed: CountOrZero
    device: str
    workdir: str
    cache_limit_gb: Positive
    dry_run: bool
    force: bool
    log_full_report: bool
    size: Literal["small", "full"]
    objective: Sequence[str] | str | None
    summary: Summary = field(default_factory=Summary)
