"""Feature arrays that the user's own pipeline saved."""

import re
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import check_size
from bodhi_exp.core.identity import digest, file_digest
from bodhi_exp.data.pairs import LayerPair, pair_layers


def _natural_order(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]


def read_arrays(path: Path, limit_gb: float) -> Any:
    """Return a `.npy` file's array, or the named arrays of a `.npz` or safetensors file, never unpickling."""
    check_size(path, limit_gb, "dataset.max_file_gb")
    with path.open("rb") as file:
        head = file.read(9)
    try:
        if head.startswith(b"\x93NUMPY"):
            return np.load(path, mmap_mode="r", allow_pickle=False)
        layers: dict[str, Any]
        if head.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(path) as archive:
                unpacked = sum(member.file_size for member in archive.infolist()) / 1e9
                is_numpy = all(name.endswith(".npy") for name in archive.namelist())
            require(
                (
                    is_numpy,
                    f"{path} is not a .npz file. A torch.save file is a pickle: save it as safetensors.",
                ),
                (
                    unpacked <= limit_gb,
                    f"{path} unpacks to {unpacked:.3g} GB, over {limit_gb:g}: raise dataset.max_file_gb.",
                ),
            )
            with np.load(path, allow_pickle=False) as arrays:
                layers = dict(arrays)
        else:
            layers = load_file(path)
    except InputError:
        raise
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
        advice = "Save plain numeric arrays as .npy, .npz or safetensors."
        raise InputError(f"Cannot read {path}: {str(error).rstrip('.')}. {advice}") from None
    if list(layers) == ["arr_0"]:  # NumPy's name for an array that was given none
        return layers["arr_0"]
    return {name: layers[name] for name in sorted(layers, key=_natural_order)}


@dataclass(frozen=True, kw_only=True)
class Arrays:
    """Files of clean and noised features and, optionally, of masks. Layers are paired by name.

    Args:
        limit: Use only the first images (or vectors, of two-dimensional arrays).
    """

    clean: str
    observed: str
    sensitive: str | None = None
    limit: int | None = None
    max_file_gb: float = 8.0

    def __post_init__(self) -> None:
        require((self.limit is None or self.limit > 0, f"dataset.limit={self.limit} must be 1 or more."))

    @cached_property
    def _paths(self) -> dict[str, Path]:
        given = {"clean": self.clean, "observed": self.observed, "sensitive": self.sensitive}
        paths = {role: Path(name).expanduser() for role, name in given.items() if name is not None}
        require(
            *(
                (p.is_file(), f"dataset.{role}={p} is not a file: check the path.")
                for role, p in paths.items()
            )
        )
        for path in paths.values():
            check_size(path, self.max_file_gb, "dataset.max_file_gb")
        return paths

    def fingerprint(self) -> str:
        return digest([file_digest(path) for path in self._paths.values()])

    def pairs(self, seed: int) -> list[LayerPair]:
        arrays = {role: read_arrays(path, self.max_file_gb) for role, path in self._paths.items()}
        first = slice(self.limit)
        return [
            LayerPair(
                p.name, p.clean[first], None if p.observed is None else p.observed[first], p.sensitive[first]
            )
            for p in pair_layers(arrays["clean"], arrays["observed"], arrays.get("sensitive"))
        ]
