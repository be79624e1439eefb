"""Filling the cache in batches, with reading and writing beside the computation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Generic, TypeVar

from torch import Tensor

from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.progress import batches
from bodhi_exp.core.tensorfile import stored

Item = TypeVar("Item")
Input = TypeVar("Input")

_READERS = 8  # a GPU encodes several images in the time that one core decodes one


@dataclass(frozen=True)
class Filler(Generic[Item, Input]):
    """Computes the missing entries of one kind. Processes that want the same batch compute it once.

    Args:
        key: An item's key in the cache.
        read: From an item to the computation's input. It runs on other threads, one batch ahead.
        compute: From some inputs to their entries. It runs on the caller's thread.
    """

    cache: Cache
    kind: str
    key: Callable[[Item], str]
    read: Callable[[Item], Input]
    compute: Callable[[list[Input]], Sequence[Mapping[str, Tensor]]]
    batch_size: int

    def entry(self, item: Item) -> Entry:
        """Return one item's entry. It has no other to overlap with, so no thread is started."""
        key = self.key(item)
        with ExitStack() as lock:
            found, new = self._batch({key: item}, {}, {}, lock)
            self._write(new, lock)
        return found[key]

    def entries(self, items: Iterable[Item]) -> Iterator[Entry]:
        """Yield each item's entry in order, once it is in the cache."""
        with ThreadPoolExecutor(_READERS) as readers, ThreadPoolExecutor(1) as writer:
            started = (self._start(batch, readers) for batch in batches(items, self.batch_size))
            waiting, unwritten, writing = list[Entry](), dict[str, Entry](), None
            # Taking them in pairs starts the next batch's reading.
            for (keyed, inputs), _ in pairwise(chain(started, [([], {})])):
                with ExitStack() as lock:
                    found, unwritten = self._batch(dict(keyed), inputs, unwritten, lock)
                    if writing:
                        writing.result()
                    writing = writer.submit(self._write, unwritten, lock.pop_all()) if unwritten else None
                yield from waiting
                waiting = [found[key] for key, _ in keyed]
            if writing:
                writing.result()
        yield from waiting

    def fill(self, items: Iterable[Item]) -> int:
        """Put the items that it lacks into the cache, and return their number. The others are not even read."""
        seen: set[str] = set()

        def absent() -> Iterator[Item]:
            for item in items:
                if (key := self.key(item)) not in seen and not self.cache.holds(self.kind, key):
                    seen.add(key)
                    yield item

        return sum(1 for _ in self.entries(absent()))

    def _start(
        self, batch: Sequence[Item], readers: ThreadPoolExecutor
    ) -> tuple[list[tuple[str, Item]], dict[str, Future[Input]]]:
        keyed = [(self.key(item), item) for item in batch]
        absent = {key: item for key, item in keyed if not self.cache.holds(self.kind, key)}
        return keyed, {key: readers.submit(self.read, item) for key, item in absent.items()}

    def _stored(self, keys: Iterable[str]) -> dict[str, Entry]:
        return {key: entry for key in keys if (entry := self.cache.get(self.kind, key))}

    def _batch(
        self,
        items: Mapping[str, Item],
        inputs: Mapping[str, Future[Input]],
        unwritten: Mapping[str, Entry],
        lock: ExitStack,
    ) -> tuple[dict[str, Entry], dict[str, Entry]]:
        """Return a batch's entries, and those of them that had to be computed."""
        found = {**unwritten, **self._stored(key for key in items if key not in unwritten)}
        if missing := [key for key in items if key not in found]:
            lock.enter_context(self.cache.locked(next(iter(items))))
            found |= self._stored(missing)  # another process may have held the lock
        if not (missing := [key for key in missing if key not in found]):
            return found, {}
        given = [inputs[key].result() if key in inputs else self.read(items[key]) for key in missing]
        new = dict(zip(missing, map(stored, self.compute(given)), strict=True))
        return found | new, new

    def _write(self, entries: Mapping[str, Entry], lock: ExitStack) -> None:
        with lock:
            for key, entry in entries.items():
                self.cache.put(self.kind, key, entry)
