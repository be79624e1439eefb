"""Progress bars, warnings, and curves that are watched as they grow."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")

_FIRST_LINE_SECONDS, _LONGEST_SILENCE_SECONDS = 5.0, 120.0

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

# Takes curves by name, each as far as it has come.
Watch = Callable[[Mapping[str, Sequence[float]]], None]


def unwatched(curves: Mapping[str, Sequence[float]]) -> None:
    """The `Watch` that does nothing."""


def warn(message: str) -> None:
    """Print a warning on standard error."""
    console.print(f"Warning: {message}")


@cache
def warn_once(message: str) -> None:
    """Warn of something that a process meets many times, such as a file that it reads again."""
    warn(message)


def _with_lines(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    start, due = time.monotonic(), _FIRST_LINE_SECONDS
    for done, item in enumerate(items):
        seconds = time.monotonic() - start
        if seconds >= due:
            count = f"{done:,} of {total:,}" if total else f"{done:,}"
            console.print(f"{description}: {count} after {seconds:.0f} s")
            due = seconds + min(seconds, _LONGEST_SILENCE_SECONDS)
        yield item


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items, with a bar on a terminal. A log or a notebook gets a line now and then, if the work is long."""
    if not console.is_terminal:
        yield from _with_lines(items, description, total)
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True) as progress:
        yield from progress.track(items, total=total, description=description)


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield the items in lists of `size`. The last may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
