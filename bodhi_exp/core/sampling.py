"""Seeded samples of bounded size, taken from data that is seen once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = Sequence[NDArray[Any]]


class Reservoir:
    """A uniform sample without replacement: the items with the smallest random keys."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self._size, self._rng = size, rng
        self._cutoff = 1.0
        self._parts: list[Columns] = []
        self._held = 0

    def offer(self, count: int, fetch: Callable[[NDArray[np.int64]], Columns]) -> None:
        """Offer `count` items. `fetch` is asked for the columns of those few that may be kept."""
        # Ten standard deviations short of `size` does not happen, and a vast first offer stays cheap.
        self._cutoff = min(self._cutoff, (self._size + 10 * self._size**0.5 + 100) / max(count, 1))
        if entering := self._rng.binomial(count, self._cutoff):
            everyone = entering == count
            chosen = (
                np.arange(count) if everyone else np.sort(self._rng.choice(count, entering, replace=False))
            )
            self._parts.append([self._rng.uniform(0, self._cutoff, entering), *fetch(chosen)])
            self._held += entering
        if self._held > 1.5 * self._size:
            self._trim()

    def _trim(self) -> None:
        columns = [np.concatenate(column) for column in zip(*self._parts, strict=True)]
        if self._held > self._size:
            self._cutoff = min(self._cutoff, float(np.partition(columns[0], self._size)[self._size]))
            kept = columns[0] < self._cutoff
            columns = [column[kept] for column in columns]
        self._parts, self._held = [columns], len(columns[0])

    def columns(self) -> Columns:
        """Return the sample in the order it was offered, or no columns if nothing was."""
        if not self._parts:
            return []
        self._trim()
        return self._parts[0][1:]
