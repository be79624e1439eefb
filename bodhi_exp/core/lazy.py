"""A list whose items are read when they are taken, so that they need not fit in memory together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar, overload

Item = TypeVar("Item")


class Lazy(Sequence[Item]):
    """Holds a function for each item, which returns it."""

    def __init__(self, loaders: Iterable[Callable[[], Item]]) -> None:
        self._loaders = list(loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def __iter__(self) -> Iterator[Item]:
        return (load() for load in self._loaders)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        return type(self)(self._loaders[index]) if isinstance(index, slice) else self._loaders[index]()

    def __add__(self, others: Self) -> Self:
        return type(self)(self._loaders + others._loaders)

    def in_order(self, order: Iterable[int]) -> Self:
        """Return the items at these indices."""
        return type(self)(self._loaders[index] for index in order)
