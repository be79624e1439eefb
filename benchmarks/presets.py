"""How long the presets that attack an audit's features take."""

from collections.abc import Iterator

from benchmarks.common import Row
from benchmarks.sweep import coco_sample, fresh


def measure() -> Iterator[Row]:
    for preset in ("ablation_grid", "tradeoff"):
        minutes = fresh(f"experiment={preset}", *coco_sample()) / 60
        yield Row(f"Minutes for experiment={preset}", minutes, 20, False, "from a cold cache")
