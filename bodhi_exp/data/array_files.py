"""Reading arrays from the files that NumPy, safetensors, torch and h5py write. No file's code is ever run.

Nested dicts and HDF5 groups give layer names such as vision/block2. NumPy stores bfloat16 as raw bytes with no
type, so `precision=bfloat16` reads those, or bfloat16 bits that were saved as 16-bit integers.
"""

import math
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.extras import extra_module
from bodhi_exp.core.files import check_size, natural_order
from bodhi_exp.core.progress import warn_once

_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MOST_ENTRIES = 100_000  # a small file of nested references can stand for any number


def _check_unpacked(path: Path, size: float, limit_gb: float) -> None:
    problem = f"{path} unpacks to {size / 1e9:.3g} GB, over {limit_gb:g}: raise dataset.max_file_gb."
    require((size <= limit_gb * 1e9, problem))


def _from_zip(path: Path, limit_gb: float) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        _check_unpacked(path, sum(member.file_size for member in members), limit_gb)
        if any(member.filename.endswith("/data.pkl") for member in members):
            return _from_torch(path, limit_gb, mapped=True)
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def _entries(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield what nested dicts and lists hold, under names like "vision/0". A list of plain values is one."""
    if isinstance(value, list | tuple) and any(isinstance(v, Tensor | Mapping | list | tuple) for v in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping) or not value:
        yield name, value
        return
    for key, item in value.items():
        yield from _entries(item, f"{name}/{key}" if name else str(key))


def _from_torch(path: Path, limit_gb: float, *, mapped: bool) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        advice = "Save only tensors, in a dict or a list: torch.from_numpy turns an array into one."
        raise InputError(f"{path} is a pickle of more than tensors, which could run code. {advice}") from None
    tensors, others = dict[str, Tensor](), list[str]()
    for count, (name, value) in enumerate(_entries(saved, "")):
        if count >= _MOST_ENTRIES:
            raise InputError(f"{path} has over {_MOST_ENTRIES:,} entries: stack them into tensors.")
        if isinstance(value, Tensor):
            if name in tensors or value.is_meta:
                raise InputError(f"{path} has no single set of values for {name}.")
            tensors[name] = value
        else:
            others.append(name)
    # An expanded or a sparse tensor is larger than its file.
    _check_unpacked(path, sum(t.numel() * t.element_size() for t in tensors.values()), limit_gb)
    require((tensors, f"{path} holds no tensor: save the features as tensors."))
    _warn_of_others(path, others)
    dense = {name: t.dequantize() if t.is_quantized else t.detach().to_dense() for name, t in tensors.items()}
    if isinstance(saved, list | tuple) and all(isinstance(item, Tensor) for item in saved):
        return list(dense.values())  # layers or rows, as from Python
    return dense.get("", dense)


def _from_hdf5(path: Path, limit_gb: float) -> Any:
    h5py = extra_module("h5py", "hdf5", path)
    with h5py.File(path, "r", locking=False) as file:
        names: list[str] = []
        file.visit_links(names.append)
        # What lies in other files would escape the fingerprint, so a stale result could be reused.
        outside = [name for name in names if isinstance(file.get(name, getlink=True), h5py.ExternalLink)]
        found = {n: file[n] for n in names if n not in outside and isinstance(file[n], h5py.Dataset)}
        outside += [name for name, one in found.items() if one.is_virtual or one.external]
        require((not outside, f"{path} keeps {some(outside)} in other files: copy the values into it."))
        arrays = {name: one for name, one in found.items() if one.shape and one.dtype.kind not in "OSU"}
        _check_unpacked(path, sum(math.prod(a.shape) * a.dtype.itemsize for a in arrays.values()), limit_gb)
        _warn_of_others(path, [name for name in found if name not in arrays])
        return {name: one[()] for name, one in arrays.items()}


def _warn_of_others(path: Path, names: list[str]) -> None:
    if names:
        warn_once(f"In {path}, entries that are not arrays of numbers are left out: {some(names)}.")


def _read(path: Path, limit_gb: float) -> Any:
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(b"\x93NUMPY"):
        return np.load(path, mmap_mode="r", allow_pickle=False)
    if head.startswith(b"PK\x03\x04"):
        return _from_zip(path, limit_gb)
    if _OLD_TORCH_MAGIC in head:
        return _from_torch(path, limit_gb, mapped=False)
    if head.startswith(b"\x89HDF") or path.suffix.lower() in (".h5", ".hdf5"):
        return _from_hdf5(path, limit_gb)
    return load_file(path)


def read_arrays(path: Path, limit_gb: float) -> Any:
    """Return a file's one array, its list of them, or its arrays by name."""
    check_size(path, limit_gb, "dataset.max_file_gb")
    try:
        layers = _read(path, limit_gb)
    except InputError:
        raise
    except Exception as error:  # each library has errors of its own
        cause = str(error).partition("\n")[0][:200].rstrip(".") or type(error).__name__
        advice = "Save plain numeric arrays as .npy, .npz, safetensors or HDF5, or with torch.save."
        raise InputError(f"Cannot read {path}: {cause}. {advice}") from None
    if not isinstance(layers, dict):
        return layers
    if list(layers) == ["arr_0"]:  # NumPy's name for an array that was given none
        return layers["arr_0"]
    return {name: layers[name] for name in sorted(layers, key=natural_order)}
