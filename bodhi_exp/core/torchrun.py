"""Telling whether torchrun started this process."""

import os


def torchrun_rank() -> int | None:
    """Return this process's rank, or None if torchrun did not start it."""
    started = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"))
    return int(os.environ["RANK"]) if started else None
