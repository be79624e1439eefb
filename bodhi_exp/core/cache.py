"""The one cache: checksummed tensor files that several processes can share, and the latest entries in memory."""

import os
import re
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.spill import MEMORY_BYTES, Spill, free_bytes
from bodhi_exp.core.tensorfile import TensorFileError, read_header, read_tensors, stored, write_tensors

FORMAT = "2"
_ABANDONED_AFTER_SECONDS = 3600
_RECENT_BYTES = 500_000_000
_DIGEST = re.compile(r"[0-9a-f]{32}")
_PARTIAL = re.compile(r"\.\w+\.safetensors\.[0-9a-f]{32}\.partial")

Entry = dict[str, Tensor]


def _is_entry(path: Path) -> bool:
    """Tell whether some release of the cache wrote this file. One that is damaged goes by its name."""
    try:
        header = read_header(path)
    except TensorFileError:
        return bool(_DIGEST.fullmatch(path.stem))
    return "checksum" in header and header.get("format", "").isdigit()


def _size(entry: Entry) -> int:
    return sum(tensor.nbytes + 1000 for tensor in entry.values())


class Cache:
    """Named tensors under a kind (a folder, such as "features") and a key (a digest of all their causes).

    Args:
        folder: With none, entries last as long as this object: the latest in memory, and the others in a `Spill`.
        memory: Also keep the entries that were last used in memory.
    """

    disk_hits = 0  # by all the caches of this process

    def __init__(self, folder: Path | None = None, limit_gb: float = 20.0, memory: bool = False) -> None:
        self.folder, self.limit_gb, self._memory = folder, limit_gb, memory or folder is None
        self._used: int | None = None
        self._recent: OrderedDict[tuple[str, str], Entry] = OrderedDict()
        self._held, self._recent_lock = 0, threading.Lock()
        self._spill, self._spilled = Spill(), dict[tuple[str, str], Callable[[], Entry]]()

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process starts with an empty memory.
        return Cache, (self.folder, self.limit_gb, self._memory)

    def with_memory(self) -> "Cache":
        """Return a cache on the same folder, for work that reads an entry many times."""
        return self if self._memory else Cache(self.folder, self.limit_gb, memory=True)

    def holds(self, kind: str, key: str) -> bool:
        """Tell, without reading it, whether an entry seems to be there."""
        on_disk = self.folder is not None and (self.folder / kind / f"{key}.safetensors").is_file()
        return on_disk or (kind, key) in self._recent or (kind, key) in self._spilled

    def get(self, kind: str, key: str) -> Entry | None:
        """Return an entry in the order it was stored, or None if it is missing, damaged or outdated."""
        with self._recent_lock:
            if (kind, key) in self._recent:
                self._recent.move_to_end((kind, key))
                return self._recent[kind, key]
        if self.folder is None:
            read = self._spilled.get((kind, key))
            return self._remember(kind, key, read()) if read else None
        path = self.folder / kind / f"{key}.safetensors"
        try:
            entry, header = read_tensors(path)
        except TensorFileError:
            return None
        if (header.get("format"), header.get("key")) != (FORMAT, key) or "layout" not in header:
            return None
        Cache.disk_hits += 1
        with suppress(OSError):
            os.utime(path)  # eviction goes by last use
        # A copy is kept, because every mapped file would count against the system's limit on mappings.
        return self._remember(kind, key, {n: v.clone() for n, v in entry.items()}) if self._memory else entry

    def put(self, kind: str, key: str, tensors: Mapping[str, Tensor]) -> Entry:
        """Store an entry, and return it as `get` would."""
        entry = stored(tensors)
        self._spilled.pop((kind, key), None)
        if self.folder is not None:
            self._make_room(sum(tensor.nbytes for tensor in entry.values()) + 4096)
            try:
                write_tensors(self.folder / kind / f"{key}.safetensors", entry, format=FORMAT, key=key)
            except TensorFileError as error:
                raise InputError(
                    f"Cannot write to the cache in {self.folder}: {error}. Free some space "
                    "(task=cache task.clear=true), lower cache_limit_gb, or choose another workdir."
                ) from None
        return self._remember(kind, key, entry) if self._memory else entry

    def fetch(self, kind: str, key: str, compute: Callable[[], Mapping[str, Tensor]]) -> Entry:
        """Return an entry, computing and storing it if need be."""
        found = self.get(kind, key)
        return self.put(kind, key, compute()) if found is None else found

    def _remember(self, kind: str, key: str, entry: Entry) -> Entry:
        with self._recent_lock:
            self._held += _size(entry) - _size(self._recent.pop((kind, key), {}))
            self._recent[kind, key] = entry
            while self._held > (_RECENT_BYTES if self.folder else MEMORY_BYTES):
                name, oldest = self._recent.popitem(last=False)
                self._held -= _size(oldest)
                if not self.folder and name not in self._spilled and self._may_spill():
                    self._spilled[name] = self._spill.keep(oldest)
        return entry

    def _may_spill(self) -> bool:
        """Entries can be computed again, so most of the disk is left to what cannot."""
        return self._spill.size < min(self.limit_gb * 1e9, free_bytes() / 3)

    @contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Make other processes wait for this key, so that costly work is done once. Any thread may end it."""
        if self.folder is None:
            yield
            return
        folder = self.folder / ".locks"
        folder.mkdir(parents=True, exist_ok=True)
        # Without a timeout, filelock takes waiting for another of our threads for a deadlock.
        with FileLock(folder / f"{key[:2]}.lock", timeout=sys.maxsize, thread_local=False):
            yield

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.folder.glob("*/*") if self.folder else ():
            # A digest's name is taken on trust until the file is to go, as opening them all would be slow.
            whole = path.suffix == ".safetensors" and (_DIGEST.fullmatch(path.stem) or _is_entry(path))
            if whole or _PARTIAL.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another process may be evicting
                    yield path, path.stat()

    def usage(self) -> dict[str, tuple[int, int]]:
        """Return the number of entries and of bytes for each kind."""
        totals: dict[str, tuple[int, int]] = {}
        for path, status in self._files():
            entries, size = totals.get(path.parent.name, (0, 0))
            totals[path.parent.name] = entries + 1, size + status.st_size
        return totals

    def shrink(self, size: float) -> None:
        """Remove the least recently used entries until at most `size` bytes remain."""
        files = sorted(self._files(), key=lambda item: item[1].st_mtime)
        self._used = sum(status.st_size for _, status in files)
        for path, status in files:
            abandoned = time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
            if abandoned if path.suffix == ".partial" else self._used > size and _is_entry(path):
                path.unlink(missing_ok=True)
                self._used -= status.st_size

    def _make_room(self, size: int) -> None:
        limit = self.limit_gb * 1e9
        if self._used is None:
            self.shrink(limit)
        if (self._used or 0) + size > limit:
            self.shrink(0.9 * limit - size)  # the slack saves a scan on every write
        self._used = (self._used or 0) + size
