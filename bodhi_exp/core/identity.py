"""Fingerprints of data, settings and code, so that nothing stale is reused."""

import ast
import dataclasses
import json
import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import xxhash


def digest(*parts: object) -> str:
    """Return a fingerprint of JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    """Return a fingerprint of a file's content. An untouched file is read once per process."""
    status = path.stat()
    return _content_digest(str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=65536)
def _content_digest(path: str, *_status: int) -> str:
    state = xxhash.xxh3_128()
    with Path(path).open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


@cache
def _imported_names(path: Path, package: str) -> set[str]:
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            anchor = package.rsplit(".", node.level - 1)[0] if node.level else ""
            base = ".".join(filter(None, [anchor, node.module]))
            names |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
    return names


@cache
def code_digest(module: str) -> str:
    """Return a fingerprint of a loaded module's source and of the project code that it imports."""
    file = getattr(sys.modules[module], "__file__", None)
    if file is None or not file.endswith(".py"):
        return module
    root = Path(file).parents[module.count(".") + file.endswith("__init__.py")]
    installed = root.name in ("site-packages", "dist-packages")
    sources = {module: file_digest(Path(file))}
    pending = [module]
    visited = set()
    while pending:
        name = pending.pop()
        if name in visited or (installed and name.split(".")[0] != module.split(".")[0]):
            continue
        visited.add(name)
        stem = root.joinpath(*name.split("."))
        for path, package in ((stem / "__init__.py", name), (Path(f"{stem}.py"), name.rpartition(".")[0])):
            if path.is_file():
                sources[name] = file_digest(path)
                pending += _imported_names(path, package)
    return digest(sources)


def describe(component: object) -> Any:
    """Return a component's class, code and settings as JSON-like values.

    Dataclass fields with `compare=False`, such as a batch size, do not affect results and are left out.
    """
    if isinstance(component, list | tuple):
        return [describe(item) for item in component]
    if isinstance(component, dict):
        return {str(key): describe(item) for key, item in component.items()}
    if component is None or isinstance(component, str | int | float | Path):
        return component
    kind = type(component)
    if dataclasses.is_dataclass(component):
        settings = {f.name: getattr(component, f.name) for f in dataclasses.fields(component) if f.compare}
    else:
        settings = {k: v for k, v in getattr(component, "__dict__", {}).items() if not k.startswith("_")}
    content = component.fingerprint() if hasattr(component, "fingerprint") else None
    code = [code_digest(base.__module__) for base in kind.__mro__ if _is_project_class(base)]
    return [kind.__qualname__, code, content, describe(settings) if settings else _opaque(component)]


def _is_project_class(kind: type) -> bool:
    return kind.__module__.split(".")[0] not in (*sys.stdlib_module_names, "torch", "numpy")


def _opaque(value: object) -> str | None:
    """Tell apart values that have no attributes, such as arrays and sets."""
    if hasattr(value, "tolist"):
        return digest(value.tolist())
    return digest(sorted(map(repr, value))) if isinstance(value, set | frozenset) else None
