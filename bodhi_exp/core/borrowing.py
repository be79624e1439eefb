"""Running a caller's model and leaving it as it was, however a function reaches it."""

import gc
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from threading import get_ident
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bodhi_exp.core.code import is_framework, is_users_own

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


def _is_users_namespace(value: object) -> bool:
    """Tell whether it is a module or a class of the user's own, and not of an installed library."""
    if isinstance(value, ModuleType):
        return is_users_own(value.__name__)
    return isinstance(value, type) and is_users_own(value.__module__)


def enclosed_by(function: FunctionType) -> list[object]:
    """Return the values of the variables that a function takes from the functions around it."""
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    return values


def globals_of(function: FunctionType) -> list[object]:
    """Return the global values that a function names, also through a user's module, as in `models.session`."""
    names = _names(function.__code__)
    values = [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]
    for holder in filter(_is_users_namespace, [*enclosed_by(function), *values]):
        values += [vars(holder)[name] for name in sorted(names & vars(holder).keys())]
    return values


def _used_by(function: FunctionType) -> list[object]:
    if is_framework(function.__module__ or "builtins"):  # a decorator may still hold the user's function
        return [function.__wrapped__] if hasattr(function, "__wrapped__") else []
    return [function.__defaults__, function.__kwdefaults__, *enclosed_by(function), *globals_of(function)]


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


def _callers() -> Iterator[nn.Module]:
    """Yield the modules whose methods are running. No hook sees a call such as `model.forward_features(x)`."""
    frame = inspect.currentframe()
    while frame:
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module):
            yield owner
        frame = frame.f_back


class Loan:
    """The use of some modules in a block that leaves them as they were.

    Args:
        evaluate: Hold them, and any other module that this thread calls, in evaluation mode.

    Attributes:
        modules: All that were given or called, without their submodules.
        changed: After the block, the names of the buffers that had to be restored.
    """

    def __init__(self, modules: Sequence[nn.Module], *, evaluate: bool = True) -> None:
        self.modules, self.changed = list(modules), list[str]()
        self._evaluate, self._thread = evaluate, get_ident()
        self._modes: dict[nn.Module, bool] = {}
        self._buffers: list[tuple[str, Tensor, Tensor]] = []

    def _take(self, module: nn.Module) -> None:
        new = [part for part in module.modules() if part not in self._modes]
        for part in new:
            self._modes[part] = getattr(part, "training", False)  # a frozen module has no mode
            self._buffers += [(name, one, one.clone()) for name, one in part.named_buffers(recurse=False)]
        if self._evaluate:
            _set_mode([part for part in new if self._modes[part]], training=False)

    def _before_call(self, module: nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling() or module in self._modes or get_ident() != self._thread:
            return
        for owner in [*reversed(list(_callers())), module]:
            if owner not in self._modes:
                self.modules.append(owner)
                self._take(owner)

    def __enter__(self) -> Self:
        for module in self.modules:
            self._take(module)
        if self._evaluate:
            self._hook = register_module_forward_pre_hook(self._before_call)
        return self

    def __exit__(self, *_: object) -> None:
        if self._evaluate:
            self._hook.remove()
            _set_mode([part for part, was_training in self._modes.items() if was_training], training=True)
            for part, was_training in self._modes.items():
                if getattr(part, "training", False) != was_training:  # its parent's `train` has set it
                    part.training = was_training
        for name, buffer, before in self._buffers:
            if buffer.shape != before.shape or not buffer.equal(before):
                self.changed.append(name)
                buffer.data = before


def _set_mode(parts: Sequence[nn.Module], *, training: bool) -> None:
    for part in parts:
        if type(part).train is nn.Module.train:
            part.training = training  # an exported module refuses `train`
        else:
            part.train(training)
