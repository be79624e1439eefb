"""Running a caller's model and leaving it as it was, however a function reaches it."""

import gc
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import get_ident
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bodhi_exp.core.code import is_framework

_DEEPEST = 8
VALUES = (
    nn.Module,
    Tensor,
    np.ndarray,
    np.generic,
    str,
    bytes,
    int,
    float,
    set,
    frozenset,
    torch.dtype,
    torch.device,
)
_CODE = (ModuleType, type, BuiltinFunctionType, type(None))


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _used_by(function: FunctionType) -> list[object]:
    if is_framework(function.__module__ or "builtins"):  # a decorator may still hold the user's function
        return [function.__wrapped__] if hasattr(function, "__wrapped__") else []
    used: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            used.append(cell.cell_contents)
    names = sorted(_names(function.__code__) & function.__globals__.keys())
    return used + [function.__globals__[name] for name in names]


def held_by(function: object) -> list[object]:
    """Return the `VALUES` that a function or an object holds, and any object that hides what it holds."""
    found: list[object] = []
    seen, level = set(), [function]
    for _ in range(_DEEPEST):
        below: list[object] = []
        for value in level:
            if id(value) in seen or isinstance(value, _CODE):
                continue
            seen.add(id(value))
            if isinstance(value, VALUES):
                found.append(value)
            elif inspect.isfunction(value):
                below += _used_by(value)
            elif isinstance(value, dict):
                below += value.values()
            elif isinstance(value, list | tuple):
                below += value
            elif parts := [part for part in gc.get_referents(value) if not isinstance(part, type)]:
                below += parts
            elif not hasattr(value, "__dict__") and type(value) is not object:
                found.append(value)
        level = below
    return found + level


def modules_of(function: object) -> list[nn.Module]:
    """Return the modules that a function or an object holds, or the module itself."""
    return [value for value in held_by(function) if isinstance(value, nn.Module)]


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[list[nn.Module]]:
    """Hold modules, and any other that this thread calls, in evaluation mode for a block. Yield a list of all."""
    modes: dict[nn.Module, bool] = {}
    reached, thread = list(modules), get_ident()

    def switch(module: nn.Module) -> None:
        for part in module.modules():
            if part not in modes:
                modes[part] = getattr(part, "training", False)  # a frozen module has no mode
                if modes[part]:
                    part.training = False

    def before_call(module: nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling() and module not in modes and get_ident() == thread:
            reached.append(module)
            switch(module)

    try:
        for module in modules:
            switch(module)
        with register_module_forward_pre_hook(before_call):
            yield reached
    finally:
        for part, was_training in modes.items():
            if was_training:
                part.training = True


@contextmanager
def buffers_kept(modules: Sequence[nn.Module]) -> Iterator[list[str]]:
    """Undo a block's changes to the modules' buffers. Afterwards the list holds the names of those that changed."""
    saved = [(name, buffer, buffer.clone()) for module in modules for name, buffer in module.named_buffers()]
    changed: list[str] = []
    try:
        yield changed
    finally:
        for name, buffer, before in saved:
            if buffer.shape == before.shape and not buffer.equal(before):
                changed.append(name)
                with torch.no_grad():
                    buffer.copy_(before)
