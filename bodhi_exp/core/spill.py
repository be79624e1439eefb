"""Tensors that memory has no room for. They wait in a temporary file, which has no name and goes with its owner."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import IO

from torch import Tensor

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.memory import release_freed_memory
from bodhi_exp.core.tensorfile import Tensors, from_bytes, to_bytes

MEMORY_BYTES = 64_000_000  # what an owner keeps in memory before it spills


def free_bytes() -> int:
    """Return how much could still be spilled."""
    return shutil.disk_usage(tempfile.gettempdir()).free


class Spill:
    """An append-only file of named tensors. `size` is its length in bytes."""

    def __init__(self) -> None:
        self.size, self._moved, self._lock = 0, 0, threading.Lock()

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _count(self, size: int) -> None:
        """Every loop over many pictures passes through here, so this is where its leavings are cleared."""
        self._moved += size
        if self._moved > MEMORY_BYTES:
            self._moved = 0
            release_freed_memory()

    def keep(self, tensors: Mapping[str, Tensor]) -> Callable[[], Tensors]:
        """Write tensors, and return the function that reads them."""
        content = to_bytes(tensors)
        try:
            with self._lock:
                start = self._file.seek(self.size)
                self.size += self._file.write(content)
        except OSError as error:
            raise InputError(
                f"Cannot keep the features in {tempfile.gettempdir()}: {error}. Set TMPDIR to a larger disk."
            ) from None
        self._count(len(content))
        return partial(self._read, list(tensors), start, len(content))

    def _read(self, names: list[str], start: int, size: int) -> Tensors:
        with self._lock:
            self._file.seek(start)
            content = self._file.read(size)
        self._count(size)
        tensors = from_bytes(content)
        return {name: tensors[name] for name in names}
