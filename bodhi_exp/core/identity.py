"""Fingerprints of data, settings and code, so that nothing stale is reused."""

import dataclasses
import json
import os
from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from bodhi_exp.core.borrowing import enclosed_by, globals_of
from bodhi_exp.core.code import code_digest, is_framework, is_ours, is_users_own
from bodhi_exp.core.files import WORKDIR_MARK
from bodhi_exp.core.tensorfile import tensor_digest

OF_ANY_MODULE = frozenset(vars(nn.Module()))
_PLAIN = (str, int, float, Path)
PLACES = ("name", "root", "checkpoint", "text_encoder", "patch_encoder")


def digest(*parts: object) -> str:
    """Return a fingerprint of JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    """Return a fingerprint of a file's content. An untouched file is read once per process."""
    status = path.stat()
    return _content_digest(str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def path_digest(path: Path) -> str:
    """Return a fingerprint of a file's content, or of the names and the contents of all files below a folder.

    A work directory in the folder is left out, as every run changes it.
    """
    if not path.is_dir():
        return file_digest(path) if path.is_file() else ""
    files = sorted(file for file in path.rglob("*") if file.is_file() and file.suffix != ".pyc")
    for workdir in [file.parent for file in files if file.name == WORKDIR_MARK]:
        files = [file for file in files if not file.is_relative_to(workdir)]
    return digest([(file.relative_to(path), file_digest(file)) for file in files])


@lru_cache(maxsize=65536)
def _content_digest(path: str, *_status: int) -> str:
    state = xxhash.xxh3_128()
    with Path(path).open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def name_of(component: Any) -> str:
    """Return what a user would call a function or an object."""
    component = component.func if isinstance(component, partial) else component
    name = getattr(component, "__name__", type(component).__name__)
    return "an unnamed function" if name == "<lambda>" else str(name)


def describe(component: object, *, code: bool = True) -> Any:
    """Return a component's class, code, settings and weights as JSON-like values.

    Dataclass fields with `compare=False`, such as a batch size, do not affect results and are left out.
    So are the paths of a built-in component that has a `fingerprint` of what they hold, so that its files may move.

    Args:
        code: False leaves the code out, for what is stored and must still match after an edit.
    """
    return _describe(component, code, ())


def _describe(value: Any, code: bool, within: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, str | int | float | Path):
        return value
    if id(value) in within or isinstance(value, ModuleType):
        return None
    inner = partial(_describe, code=code, within=(*within, id(value)))
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, dict):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return tensor_digest(values=value.dequantize() if value.is_quantized else value.to_dense())
    if is_compiled(value):
        return inner(
            [[*compiled_code(part), dict(part.state_dict())] for part in value.modules() if is_compiled(part)]
        )
    if isinstance(value, partial):
        described = inner([value.func, value.args, value.keywords])
        if code and _is_outside(value.func):
            described.append(named_files([value.args, value.keywords]))
        return described
    if isinstance(value, MethodType):
        return [value.__name__, inner(value.__self__)]
    if isinstance(value, FunctionType | BuiltinFunctionType | type):
        named = [value.__module__, value.__qualname__] if code else value.__name__
        captured = _captured(value, code)
        if code and isinstance(captured, list):
            captured.append(named_files(captured))
        return [named, code and code_digest(value), inner(captured)]
    kind = type(value)
    content = value.fingerprint() if hasattr(value, "fingerprint") else None
    made = inner(kind) if code else kind.__name__
    settings = _settings(value)
    if code and _is_outside(kind):
        # A library's objects, and those with a fingerprint, keep what they have loaded in private containers.
        takes_all = content is None and is_users_own(kind.__module__)
        private = private_attributes(value).items()
        settings |= {name: one for name, one in private if takes_all or isinstance(one, _PLAIN)}
        content = [content, named_files(settings, with_folders=takes_all)]
    if content is not None and is_ours(kind.__module__):
        settings = {name: setting for name, setting in settings.items() if name not in PLACES}
    return [made, content, inner(settings) if settings else _opaque(value)]


def is_compiled(value: object) -> bool:
    """Tell whether it is a module that was scripted, traced or exported."""
    return isinstance(value, torch.jit.ScriptModule | torch.fx.GraphModule)


def compiled_code(module: Any) -> list[Any]:
    """Return a compiled module's own code and constants, which are all that a frozen one has."""
    if isinstance(module, torch.fx.GraphModule):
        return [module.code, *(value for value in vars(module).values() if isinstance(value, Tensor))]
    if "forward" not in module._c._method_names():
        return []
    code, constants = module.code_with_constants
    return [code, *constants.const_mapping.values()]


def attributes_of(component: Any) -> dict[str, Any]:
    """Return the attributes that are neither a dataclass's fields, nor private, nor cached."""
    kind, own = type(component), getattr(component, "__dict__", {})
    fields = getattr(kind, "__dataclass_fields__", ())
    cached = {name for name in own if isinstance(getattr(kind, name, None), cached_property)}
    return {
        name: v for name, v in own.items() if name[0] != "_" and name not in fields and name not in cached
    }


def _is_outside(definition: object) -> bool:
    module = getattr(definition, "__module__", None) or "builtins"
    return not is_ours(module) and not is_framework(module)


def private_attributes(component: Any) -> dict[str, Any]:
    """Return what an object keeps to itself, as in `self._count = count`, apart from its cached properties."""
    found = {}
    for name, value in getattr(component, "__dict__", {}).items():
        is_cached = isinstance(getattr(type(component), name, None), cached_property)
        if name[0] == "_" and not is_cached and name not in OF_ANY_MODULE:
            found[name] = value
    return found


def named_files(value: Any, *, with_folders: bool = True) -> list[str]:
    """Return digests of the files and folders that a user's settings name, which it may read at any time.

    The current folder and those above it do not count: a setting such as "." or "/" is seldom a path.
    """
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [found for part in parts for found in named_files(part, with_folders=with_folders)]
    place = os.path.expanduser(value) if isinstance(value, str | Path) else ""  # noqa: PTH111
    if not os.path.exists(place):  # noqa: PTH110  (unlike pathlib, these two take any text)
        return []
    path = Path(place).resolve()
    counts = path.is_file() or (with_folders and not Path.cwd().is_relative_to(path))
    return [path_digest(path)] if counts else []


def _settings(component: Any) -> dict[str, Any]:
    fields = dataclasses.fields(component) if dataclasses.is_dataclass(component) else ()
    found = {f.name: getattr(component, f.name) for f in fields if f.compare} | attributes_of(component)
    if isinstance(component, nn.Module):  # users' modules often keep their settings private
        found |= {name: value for name, value in vars(component).items() if name not in OF_ANY_MODULE}
        found |= dict(component.named_children()) | dict(component.named_parameters(recurse=False))
        found |= dict(component.named_buffers(recurse=False))
        if hooks := [*component._forward_pre_hooks.values(), *component._forward_hooks.values()]:
            found["hooks"] = hooks
    return found


def _instructions(code: CodeType) -> list[Any]:
    constants = [
        _instructions(c) if isinstance(c, CodeType) else _opaque(c) or repr(c) for c in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]


def _captured(definition: Any, code: bool) -> Any:
    """Return what a user's function or class holds beyond its source: it may be a lambda, or made by a factory."""
    if is_ours(definition.__module__ or "") or is_framework(definition.__module__ or "builtins"):
        return None
    if isinstance(definition, type):
        own: Mapping[str, Any] = vars(definition)
        made_here = "<locals>" in definition.__qualname__ or definition.__module__ == "__main__"
        return {name: v for name, v in own.items() if made_here and not name.startswith(("__", "_abc"))}
    if not isinstance(definition, FunctionType):
        return None
    # Stored runs have the digest without code, so that must go on seeing only the function's own names.
    used = globals_of(definition) if code else map(definition.__globals__.get, definition.__code__.co_names)
    return [
        code and _instructions(definition.__code__),
        [definition.__defaults__, definition.__kwdefaults__],
        enclosed_by(definition),
        [value for value in used if isinstance(value, nn.Module) or hasattr(value, "__array__")],
    ]


def _opaque(value: object) -> str | None:
    """Tell apart values that have no attributes, such as arrays and sets."""
    if isinstance(value, bytes | slice | range | complex | torch.dtype | np.dtype):
        return repr(value)
    if hasattr(value, "tolist"):
        return digest(value.tolist())
    return digest(sorted(map(repr, value))) if isinstance(value, set | frozenset) else None
