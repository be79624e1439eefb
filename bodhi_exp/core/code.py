"""Fingerprints of code. They cover whole files, since a stale result is worse than one that is computed again."""

import ast
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

_PACKAGE = Path(__file__).parents[1]
_OURS = _PACKAGE.name
_IMPORTED_PACKAGE = re.compile(rb"^\s*(?:from|import) bodhi_exp\.(\w+)", re.MULTILINE)
_INSTALLED = ("site-packages", "dist-packages")
_FRAMEWORKS = (*sys.stdlib_module_names, "torch", "numpy")


def is_ours(module: str) -> bool:
    """Tell whether a dotted name lies in the package bodhi_exp."""
    return module.partition(".")[0] == _OURS


def is_framework(module: str) -> bool:
    """Tell whether a module belongs to Python, torch or NumPy, whose code no fingerprint reads."""
    return module.partition(".")[0] in _FRAMEWORKS and module != "__main__"


def is_users_own(module: str) -> bool:
    """Tell whether a module is the user's own code: not ours, not Python's, and no installed library."""
    folders = Path(getattr(sys.modules.get(module), "__file__", None) or "").parts
    return not (is_ours(module) or is_framework(module) or set(folders) & set(_INSTALLED))


@cache
def _our_package(name: str) -> tuple[str, set[str]]:
    """Return a digest of one of our packages, such as "core", and the names of the others that it imports."""
    text = b"".join(file.read_bytes() for file in sorted((_PACKAGE / name).rglob("*.py")))
    return xxhash.xxh3_128_hexdigest(text), {found.decode() for found in _IMPORTED_PACKAGE.findall(text)}


def _add_ours(module: str, found: dict[str, str]) -> None:
    package = module.partition(".")[2].partition(".")[0]
    if not package or not (_PACKAGE / package).is_dir():
        package = "app"  # a name of the top level may be from anywhere
    if (name := f"{_OURS}.{package}") not in found:
        found[name], imported = _our_package(package)
        for other in imported:
            _add_ours(f"{_OURS}.{other}", found)


def _imports(source: bytes, package: list[str]) -> Iterator[str]:
    """Yield every dotted name that a module in a package imports, which may be a module's."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else []
            origin = [*above, node.module] if node.module else above
            yield from (".".join([*origin, alias.name]) for alias in node.names)


def _add_users(root: Path, module: str, found: dict[str, str]) -> None:
    """Add a user's module, if it lies below `root`, and the modules that it imports."""
    place = root.joinpath(*module.split("."))
    file = next((one for one in (place / "__init__.py", Path(f"{place}.py")) if one.is_file()), None)
    if file is None or module in found:
        return
    source = file.read_bytes()
    found[module] = xxhash.xxh3_128_hexdigest(source)
    for name in _imports(source, list(file.parent.relative_to(root).parts)):
        if is_ours(name):
            _add_ours(name, found)
        else:
            for depth in range(name.count(".") + 1):
                _add_users(root, name.rsplit(".", depth)[0], found)


@cache
def _installed(top: Path) -> str:
    """An installed library may have thousands of modules, so its files count by their size and date."""
    files = sorted(top.rglob("*.py")) or [Path(f"{top}.py")]
    return xxhash.xxh3_128_hexdigest(
        repr([(f.name, f.stat().st_size, f.stat().st_mtime) for f in files]).encode()
    )


def _add(module: str, found: dict[str, str]) -> None:
    if is_ours(module):
        _add_ours(module, found)
    elif not is_framework(module) and (file := getattr(sys.modules.get(module), "__file__", None)):
        module = Path(file).stem if module == "__main__" else module
        root = Path(file).parents[module.count(".") + file.endswith("__init__.py")]
        if root.name in _INSTALLED:
            found[module] = _installed(root / module.partition(".")[0])
        else:
            _add_users(root, module, found)


@cache
def code_digest(*definitions: Any) -> str:
    """Return a fingerprint of some functions and classes, and of all the code that they may use.

    One of ours counts with its whole package, and every package of ours that this imports. A user's counts
    with its module, and the modules of theirs that this imports.
    """
    parts = [part for one in definitions for part in getattr(one, "__mro__", [one])]
    names = [(part.__module__ or "builtins", part.__qualname__) for part in parts]
    found: dict[str, str] = {}
    for module, _ in names:
        _add(module, found)
    return xxhash.xxh3_128_hexdigest(repr([names, sorted(found.items())]).encode())
