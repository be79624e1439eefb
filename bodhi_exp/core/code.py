"""Fingerprints of the code that decides a value, and of no other code.

Our own code is followed name by name, from one definition to those that it uses. A user's code can reach its
parts in ways that no reader sees, so its module counts whole, with the modules of theirs that it imports.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import xxhash

_PACKAGE = Path(__file__).parents[1]
_OURS = _PACKAGE.name
# They word messages, draw reports and store values, and decide none.
_INERT = tuple(
    f"{_OURS}.{name}" for name in ("reporting", "core.errors", "core.progress", "core.cache", "core.code")
)
_MESSAGES = ("problem", "advice", "remedy", "too_large", "too_long", "_ADVICE")
_FRAMEWORKS = (*sys.stdlib_module_names, "torch", "numpy")


def is_ours(module: str) -> bool:
    """Tell whether a dotted name lies in the package bodhi_exp."""
    return module.partition(".")[0] == _OURS


def is_framework(module: str) -> bool:
    """Tell whether a module belongs to Python, torch or NumPy, whose code no fingerprint reads."""
    return module.partition(".")[0] in _FRAMEWORKS and module != "__main__"


class _WithoutProse(ast.NodeTransformer):
    """Removes docstrings, annotations, checks and their messages."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        """Drop a docstring, or a call of `require` that assigns nothing."""
        called = getattr(getattr(node.value, "func", None), "id", "")
        checks = called == "require" and not any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))
        return None if checks or isinstance(node.value, ast.Constant) else node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Descend into statements only."""
        # An expression holds no statement.
        return node if isinstance(node, ast.expr) else super().generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        """Keep that an error is raised, and drop which."""
        return ast.Raise()

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        """Drop an assignment to a name that is used only for messages."""
        return None if getattr(node.targets[0], "id", "") in _MESSAGES else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """Drop a variable's annotation."""
        return ast.Assign([node.target], node.value or ast.Constant(...))

    def visit_arg(self, node: ast.arg) -> ast.AST:
        """Drop a parameter's annotation."""
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST | None:
        """Drop a function's return type, and the whole of a `conditions` method."""
        node.returns = None
        # The method only checks settings. A plain function of that name may decide values.
        checks = node.name == "conditions" and [given.arg for given in node.args.args] == ["self"]
        return None if checks else self.generic_visit(node)


@dataclass(frozen=True)
class _Piece:
    """Some code, the names that it uses (as `name` and `name.attribute`), and the attributes that it reads."""

    text: str
    names: frozenset[str]
    attributes: frozenset[str]

    @classmethod
    def of(cls, *nodes: ast.AST) -> "_Piece":
        """One pass does it all, since every command pays for this."""
        words, names, attributes = list[str](), set[str](), set[str]()
        pending: list[Any] = list(nodes)
        while pending:
            if isinstance(part := pending.pop(), ast.Name):
                names.add(part.id)
            elif isinstance(part, ast.Attribute):
                attributes.add(part.attr)
                names.add(f"{getattr(part.value, 'id', '')}.{part.attr}")
            elif isinstance(part, ast.Call) and getattr(part.func, "id", "") == "import_module":
                names.add(f"import {getattr(part.args[0], 'value', '')}")
            if isinstance(part, ast.AST):
                words.append(type(part).__name__)
                pending += [getattr(part, name, None) for name in part._fields]
            elif isinstance(part, list):
                words.append(f"[{len(part)}")
                pending += part
            else:
                words.append(repr(part))
        return cls(" ".join(words), frozenset(names), frozenset(attributes))


@dataclass(frozen=True)
class _Source:
    """One parsed module."""

    tree: ast.Module
    package: str

    @cached_property
    def imports(self) -> dict[str, set[str]]:
        """The dotted paths that each local name may stand for. Below the app, ours are all at the top."""
        found = defaultdict(set)
        for node in self.tree.body if is_ours(self.package) else ast.walk(self.tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level = getattr(node, "level", 0)
                base = [self.package.rsplit(".", level - 1)[0] if level else "", getattr(node, "module", "")]
                for alias in node.names:
                    found[alias.asname or alias.name].add(".".join(filter(None, [*base, alias.name])))
        return dict(found)

    @cached_property
    def definitions(self) -> dict[str, list[ast.stmt]]:
        """The top-level statements that define each name."""
        found = defaultdict(list)
        for node in self.tree.body:
            targets = [part for target in getattr(node, "targets", []) for part in ast.walk(target)]
            for name in filter(None, [getattr(node, "name", ""), *(getattr(t, "id", "") for t in targets)]):
                found[name].append(node)
        return dict(found)

    @cached_property
    def _pieces(self) -> dict[str, dict[str, _Piece]]:
        return {}

    def pieces(self, name: str) -> dict[str, _Piece]:
        """Return a definition under "", and apart from it each ordinary method of a class."""
        if name not in self._pieces:
            parts = defaultdict[str, list[ast.AST]](list)
            for node in self.definitions[name]:
                is_class = isinstance(node, ast.ClassDef)
                for part in ast.iter_child_nodes(node) if is_class else [node]:
                    method = part.name if is_class and isinstance(part, ast.FunctionDef) else ""
                    parts["" if method.startswith("__") else method].append(part)
            self._pieces[name] = {method: _Piece.of(*nodes) for method, nodes in parts.items()}
        return self._pieces[name]


@cache
def _parsed(content: bytes, package: str) -> _Source:
    tree = ast.parse(content)
    return _Source(_WithoutProse().visit(tree) if is_ours(package) else tree, package)


def _source(root: Path, module: str) -> _Source | None:
    stem = root.joinpath(*module.split("."))
    for path, package in ((stem / "__init__.py", module), (Path(f"{stem}.py"), module.rpartition(".")[0])):
        if path.is_file():
            return _parsed(path.read_bytes(), package)
    return None


@cache
def _our_source(module: str) -> _Source | None:
    return None if module.startswith(_INERT) else _source(_PACKAGE.parent, module)


@cache
def _installed(top: Path) -> str:
    """An installed library may have thousands of modules, so its files count by their size and date."""
    files = sorted(top.rglob("*.py")) or [Path(f"{top}.py")]
    return xxhash.xxh3_128_hexdigest(
        repr([(f.name, f.stat().st_size, f.stat().st_mtime) for f in files]).encode()
    )


class _Reach:
    """The code that some definitions can reach. Of the `partial` classes, only methods that are named count."""

    def __init__(self, partial: Collection[str], attributes: Collection[str]) -> None:
        self.found: dict[str, str] = {}
        self._partial, self._attributes = partial, set(attributes)
        self._seen: set[str] = set()
        self._waiting: dict[str, tuple[str, _Source, _Piece]] = {}

    def add(self, module: str, name: str) -> None:
        """Add a module's definition to `found`, with all the code that it uses."""
        if is_ours(module):
            self._ours(f"{module}.{name}")
        elif not is_framework(module) and (file := getattr(sys.modules.get(module), "__file__", None)):
            module = Path(file).stem if module == "__main__" else module
            root = Path(file).parents[module.count(".") + file.endswith("__init__.py")]
            if root.name in ("site-packages", "dist-packages"):
                self.found[module] = _installed(root / module.partition(".")[0])
                self._partial = ()  # it may call any method
            else:
                self._theirs(root, module)
        while ready := [key for key in self._waiting if self._is_called(key)]:
            for key in ready:
                self._take(key, *self._waiting.pop(key))

    def _is_called(self, key: str) -> bool:
        owner, _, method = key.partition(":")
        return not method or owner not in self._partial or method in self._attributes

    def _take(self, key: str, module: str, source: _Source, piece: _Piece) -> None:
        self.found[key] = piece.text
        self._attributes |= piece.attributes
        for path in _paths(module, source, piece):
            self._ours(path)

    def _ours(self, path: str) -> None:
        module, _, name = path.rpartition(".")
        if path in self._seen or not is_ours(module) or (source := _our_source(module)) is None:
            return
        self._seen.add(path)
        for other in source.imports.get(name, ()):
            self._ours(other)
        if name in source.definitions:
            self._waiting |= {
                f"{path}:{m}": (module, source, piece) for m, piece in source.pieces(name).items()
            }

    def _theirs(self, root: Path, module: str) -> None:
        if module in self._seen or is_ours(module):
            return
        self._seen.add(module)
        if source := _source(root, module):
            self._take(module, module, source, _Piece.of(source.tree))
            for path in (path for paths in source.imports.values() for path in paths):
                for length in range(path.count(".") + 1):
                    self._theirs(root, path.rsplit(".", length)[0])


def _paths(module: str, source: _Source, piece: _Piece) -> Iterator[str]:
    for name in piece.names:
        if is_ours(late := name.removeprefix("import ")) and late != name and (whole := _our_source(late)):
            yield from (f"{late}.{defined}" for defined in whole.definitions)
        first, dot, attribute = name.partition(".")
        yield from (f"{path}{dot}{attribute}" for path in source.imports.get(first, ()))
        if name in source.definitions:
            yield f"{module}.{name}"


@cache
def code_digest(*definitions: Any, methods: tuple[str, ...] = ()) -> str:
    """Return a fingerprint of some functions and classes, and of the code that they use.

    Args:
        methods: Of the classes, count only these methods and those that they call.
    """
    parts = [part for one in definitions for part in getattr(one, "__mro__", [one])]
    names = [(part.__module__ or "builtins", part.__qualname__.partition(".")[0]) for part in parts]
    reach = _Reach({f"{module}.{name}" for module, name in names} if methods else (), methods)
    for module, name in names:
        reach.add(module, name)
    return xxhash.xxh3_128_hexdigest(repr([names, sorted(reach.found.items())]).encode())
