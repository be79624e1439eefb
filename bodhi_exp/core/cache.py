"""A bounded store of checksummed safetensors files that several processes can share."""

import errno
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import atomic

FORMAT = "1"
_ABANDONED_AFTER_SECONDS = 3600

Entry = dict[str, Tensor]


def _checksum(key: str, tensors: Mapping[str, Tensor]) -> str:
    state = xxhash.xxh3_128(key.encode())
    for name, tensor in tensors.items():
        state.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        state.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


class Cache:
    """Named tensors under a kind (a folder, such as "features") and a key (a digest of all their causes)."""

    def __init__(self, folder: Path, limit_gb: float = 20.0) -> None:
        self.folder = folder
        self._limit = limit_gb * 1e9
        self._used: int | None = None

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{key}.safetensors"

    def get(self, kind: str, key: str) -> Entry | None:
        """Return an entry in the order it was stored, or None if it is missing, damaged or outdated."""
        path = self._path(kind, key)
        try:
            with safe_open(path, framework="pt") as file:
                header = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in json.loads(header["order"])}
            if header["format"] != FORMAT or header["checksum"] != _checksum(key, tensors):
                return None
        except (OSError, SafetensorError, KeyError, ValueError, RuntimeError, TypeError):
            return None
        with suppress(OSError):
            os.utime(path)  # eviction goes by last use
        return tensors

    def put(self, kind: str, key: str, tensors: Mapping[str, Tensor]) -> Entry:
        """Store an entry, and return it as `get` would."""
        entry = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        header = {"format": FORMAT, "checksum": _checksum(key, entry), "order": json.dumps(list(entry))}
        self._make_room(sum(tensor.nbytes for tensor in entry.values()) + 4096)
        try:
            with atomic(self._path(kind, key)) as temporary:
                save_file(entry, temporary, header)
        except (OSError, SafetensorError) as error:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space" in str(error)
            cause = "the disk is full" if full else error
            raise InputError(
                f"Cannot write to the cache in {self.folder}: {cause}. Free some space "
                "(task=cache task.clear=true), lower cache_limit_gb, or choose another workdir."
            ) from None
        return entry

    def fetch(self, kind: str, key: str, compute: Callable[[], Mapping[str, Tensor]]) -> Entry:
        """Return an entry, computing and storing it if need be."""
        found = self.get(kind, key)
        return self.put(kind, key, compute()) if found is None else found

    @contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Make other processes wait for this key, so that costly work is done once. Do not nest."""
        (folder := self.folder / ".locks").mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{key[:2]}.lock"):
            yield

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.folder.glob("*/*"):
            if path.parent.name != ".locks" and (path.suffix == ".safetensors" or path.name.startswith(".")):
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
            partial = path.name.startswith(".")
            abandoned = time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
            if abandoned if partial else self._used > size:
                path.unlink(missing_ok=True)
                self._used -= status.st_size

    def _make_room(self, size: int) -> None:
        if self._used is None:
            self.shrink(self._limit)
        if (self._used or 0) + size > self._limit:
            self.shrink(0.9 * self._limit - size)  # the slack saves a scan on every write
        self._used = (self._used or 0) + size
