"""Independent pieces of work, one to a core."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")


@lru_cache(maxsize=1)
def _libraries(_modules: int) -> ThreadpoolController:
    return ThreadpoolController()  # finding them takes milliseconds, and only an import can add one


def one_blas_thread() -> AbstractContextManager[object]:
    """Limit NumPy and SciPy to one thread for a block. Their idle threads would spin on the cores that we use."""
    limit: AbstractContextManager[object] = _libraries(len(sys.modules)).limit(limits=1, user_api="blas")
    return limit


def map_on_cores(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map over as many threads as torch may use, for work whose steps are too small to share out."""
    threads = torch.get_num_threads()
    if threads == 1 or len(items) < 2:
        return [function(item) for item in items]
    try:
        with (
            one_blas_thread(),
            ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool,
        ):
            return list(pool.map(function, items))
    finally:
        torch.set_num_threads(threads)  # the workers' setting would otherwise pass to every later thread
