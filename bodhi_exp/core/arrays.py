"""Accepting users' arrays and tensors."""

import warnings
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bodhi_exp.core.errors import InputError, require

Array = Any  # a NumPy array or a tensor, in code that is written for both
PRECISIONS = {
    "float8_e5m2": torch.float8_e5m2,
    "float8_e4m3fn": torch.float8_e4m3fn,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
}  # coarsest first


def library(values: Array) -> Any:
    """Return the module whose functions take this array. The two share the calls that we use."""
    return np if isinstance(values, np.ndarray) else torch


def _from_bits(array: Array, name: str, precision: str | None) -> Tensor:
    """NumPy saves a format that it does not know as plain bytes, without its name."""
    fitting = [
        key for key, kind in PRECISIONS.items() if kind.itemsize == array.itemsize and key != "float16"
    ]
    advice = " or ".join(f"precision={key}" for key in fitting)
    if precision not in fitting:
        raise InputError(f"{name} holds raw {8 * array.itemsize}-bit values: give {advice} to read them.")
    return as_tensor(array.view(f"i{array.itemsize}"), name).view(PRECISIONS[str(precision)])


def as_tensor(values: Any, name: str, precision: str | None = None) -> Tensor:
    """Return real numbers as a tensor of their own precision, sharing memory where that is possible.

    Args:
        precision: The format of an array of raw bits.
    """
    if isinstance(values, list | tuple) and values and all(isinstance(row, Tensor) for row in values):
        same = len({row.shape for row in values}) == 1
        require((same, f"{name} has rows of different lengths: give a rectangular array."))
        values = torch.stack(list(values))
    if isinstance(values, Tensor):
        require((not values.is_complex(), f"{name} is complex: give real numbers."))
        return values.detach()
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths: give a rectangular array.") from None
    if array.dtype.name == "bfloat16":  # as JAX gives it
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    if array.dtype.kind == "V" and array.dtype.names is None and array.itemsize in (1, 2):
        return _from_bits(array, name, precision)
    require((array.dtype.kind in "fiub", f"{name} has the type {array.dtype}: give real numbers."))
    native = array.dtype.newbyteorder("=") if array.dtype.itemsize <= 8 else np.dtype(np.float64)
    if array.dtype != native or any(stride < 0 for stride in array.strides):
        array = array.astype(native, order="C")
    with warnings.catch_warnings(action="ignore"):  # read-only arrays are never written to
        return torch.from_numpy(array)


def widened(values: Tensor) -> Tensor:
    """Return values in a type fit for arithmetic that holds them exactly: float32 or float64."""
    return values.float() if values.is_floating_point() and values.element_size() <= 4 else values.double()


def all_finite(values: Tensor) -> bool:
    """Tell whether a tensor holds no NaN and no infinity."""
    # The sum settles nearly every case in one pass.
    return bool(values.sum().isfinite()) or bool(values.isfinite().all())


def as_vectors(values: Any, name: str) -> Tensor:
    """Return finite vectors of shape (..., n, dim) as float32 or float64."""
    tensor = widened(as_tensor(values, name))
    if tensor.ndim < 2 or not tensor.numel():
        raise InputError(f"{name} has shape {tuple(tensor.shape)}: give (..., n, dim), not empty.")
    require((all_finite(tensor), f"{name} holds NaN or infinity: remove or replace those values."))
    return tensor


def dot(first: Any, second: Any) -> float:
    """Return the sum of two NumPy arrays' products without BLAS, whose threads would fight with torch's."""
    return float(np.einsum("i,i->", first.ravel(), second.ravel()))


def stacked(tensors: Iterable[Tensor], most: int) -> Tensor:
    """Stack up to `most` tensors as they come, where `torch.stack` would hold them all twice."""
    whole, count = torch.empty(0), 0
    for count, tensor in enumerate(islice(tensors, most), 1):
        if count == 1:
            whole = tensor.new_empty(most, *tensor.shape)
        whole[count - 1] = tensor
    return whole[:count]
