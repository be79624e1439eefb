"""A second device that computes on the CPU. As a GPU may, it refuses mixed placement, `.numpy()`, and float64.

Registering it cannot be undone, and changes what PyTorch takes for the accelerator. So only a process of its own does.
"""

from contextlib import nullcontext
from functools import partial

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend
from torch.utils.checkpoint import set_checkpoint_early_stop

NAME = "simulated"
aten = torch.ops.aten
_COPIES = {aten.copy_.default, aten._to_copy.default}
_INDEXED = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
# From these PyTorch builds the operations that make a tensor from none.
_BASIC = aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default
_kept = []  # a library's kernels last as long as it does


class PlacementError(BaseException):
    """No `except Exception` in the product may take it for something else."""


class Placed(torch.Tensor):
    """A tensor on the device. `held` has its values."""

    operations = 0
    has_float64 = False  # CUDA has it, and MPS has not
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64 and not cls.has_float64:
            raise PlacementError(f"{NAME} has no float64.")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        placed = cls._make_wrapper_subclass(cls, held.shape, **layout, device=f"{NAME}:0")
        placed.held = held
        return placed

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **kwargs or {})

    def __repr__(self):
        return f"Placed({self.held})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def tolist(self):
        return self.held.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise PlacementError(f"A tensor on {self.device} cannot become a NumPy array.")
        return self.held.numpy()


def _check(operation, args, kwargs):
    """As on CUDA, a copy may cross, and scalars and a device tensor's indices may lie on the CPU."""
    if operation in _COPIES:
        return
    values = [args[0], *args[2:]] if operation in _INDEXED else args
    flat = [x for one in (*values, *kwargs.values()) for x in (one if isinstance(one, list) else [one])]
    written = operation._schema.is_mutable and isinstance(args[0], torch.Tensor)
    for value in flat:
        on_cpu = isinstance(value, torch.Tensor) and not isinstance(value, Placed)
        if on_cpu and (value.ndim or (written and value is args[0])):
            raise PlacementError(f"{operation} got tensors on both {NAME} and {value.device}.")
        if isinstance(value, torch.Generator):
            raise PlacementError(f"{operation} got a generator on the CPU for a tensor on {NAME}.")


def _mapped(function, value):
    """As `tree_map`, in a fraction of its time."""
    return (
        type(value)([_mapped(function, x) for x in value])
        if isinstance(value, list | tuple)
        else function(value)
    )


def _run(operation, *args, **kwargs):
    if operation is aten._copy_from.default:
        operation, args = aten.copy_.default, (args[1], args[0])
    _check(operation, args, kwargs)
    Placed.operations += 1
    leaves, given = kwargs.get("device") is not None and kwargs["device"].type != NAME, {}

    def unwrapped(value):
        if isinstance(value, torch.Tensor):
            given[id(held := getattr(value, "held", value))] = value
            return held
        return torch.device("cpu") if isinstance(value, torch.device) and value.type == NAME else value

    def wrapped(value):
        if leaves or not isinstance(value, torch.Tensor):
            return value
        if not operation._schema.is_mutable or id(value) not in given:
            return Placed(value)
        if (own := given[id(value)]).shape != value.shape or own.stride() != value.stride():
            own.data = Placed(value)  # the operation changed its shape
        return own

    options = {name: _mapped(unwrapped, value) for name, value in kwargs.items()}
    return _mapped(wrapped, operation(*_mapped(unwrapped, args), **options))


class _Backend(_DummyBackendModule):
    """Its random numbers are the CPU's."""

    def device(self, _):
        return nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)


def register():
    """Add the device to this process."""
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    for operation in _BASIC:
        library.impl(operation, partial(_run, operation), "PrivateUse1")
    torch.__future__.set_swap_module_params_on_conversion(True)  # as on CUDA, `to` keeps tied weights tied
    # Recomputation stops early by raising, and on this backend any exception in a backward pass aborts the process.
    _kept.append(whole := set_checkpoint_early_stop(False))
    whole.__enter__()
