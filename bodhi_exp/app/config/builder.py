"""Building components from their configs, with every setting checked against its annotation."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf.errors import OmegaConfBaseException

from bodhi_exp.core.code import is_ours
from bodhi_exp.core.constraints import converted
from bodhi_exp.core.errors import InputError, nearest
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import seeded_globally, stream

MISSING = "???"
_COSTLY = ("backbone", "vlm", "dataset")
FAILED: Any = object()


@cache
def _callable(target: str) -> Callable[..., Any]:
    # Partial, so that the constructor's own errors reach us unwrapped.
    function: Callable[..., Any] = instantiate({"_target_": target, "_partial_": True}).func
    return function


@cache
def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of a function or a constructor by name, with annotations evaluated."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # annotations that exist only for the type checker
        signature = inspect.signature(function)
    except ValueError:  # a built-in, such as torch.tanh
        signature = inspect.signature(lambda **settings: None)
    return dict(signature.parameters)


def settings_of(target: str) -> Collection[str]:
    """Return the names of the settings that a `_target_` takes, or none if it cannot be imported."""
    try:
        return parameters(_callable(target))
    except InstantiationException:
        return ()


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float)


def _same_weights(path: str) -> AbstractContextManager[None]:
    """A module's first weights are the same in every run."""
    return seeded_globally(stream(0, "component", path))


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _undeclared(function: Callable[..., Any], prefix: str, name: str) -> str | None:
    """Return the problem if a user's class has an attribute of this name, which its constructor does not take."""
    for kind in getattr(function, "__mro__", ()):
        has_value = name in vars(kind) and not callable(vars(kind)[name])
        if (has_value or name in inspect.get_annotations(kind)) and not is_ours(
            f"{kind.__module__}.{kind.__name__}"
        ):
            return (
                f"{prefix}{name} is an attribute of {kind.__name__}, but its constructor does not take it: put "
                f"@dataclass(frozen=True, kw_only=True) above the class, and give {name} a type annotation."
            )
    return None


class Builder:
    """Builds components, and collects every problem in `problems` so that all are reported at once.

    Args:
        built: Components to use again, by setting, if their config is the same. Models then load once.
        environment: The variables that are set for this job, which a component may read.
        copies: For each setting that only repeats a top-level one, the name of that, which errors give.
    """

    def __init__(
        self, built: dict[str, tuple[str, Any]], environment: Mapping[str, str], copies: Mapping[str, str]
    ) -> None:
        self.problems: list[str] = []
        self._built, self._environment, self._copies = built, environment, copies

    def located(self, path: str, error: InputError, settings: Collection[str]) -> list[str]:
        """Return the lines of a component's error, with the config's key for any setting that starts one."""
        lines = []
        for line in str(error).splitlines():
            name = re.split("[= ]", line)[0]
            if path and name in settings:
                line = self._copies.get(f"{path}.{name}", f"{path}.{name}") + line.removeprefix(name)
            lines.append(line)
        return lines

    def _fail(self, *problems: str) -> Any:
        self.problems += [problem for problem in problems if problem not in self.problems]
        return FAILED

    def check(self, path: str, value: Any, annotation: Any) -> Any:
        """Return a value converted to its annotated type, or FAILED."""
        if isinstance(value, str) and value == MISSING:
            return self._fail(f"{path} is required: add {path}=... to the command.")
        if annotation is inspect.Parameter.empty or isinstance(annotation, str) or not _is_plain(value):
            return value
        try:
            return converted(self._copies.get(path, path), value, annotation)
        except InputError as error:
            return self._fail(str(error))

    def component(self, path: str, node: Any) -> Any:
        """Build a top-level setting, or use the last one again if it is ours or holds a model or data."""
        targets = re.findall(r"'_target_': '([^']*)'", str(node))
        if path not in _COSTLY and not all(map(is_ours, targets)):  # it may keep a state, such as a generator
            return self.build(path, node)
        key = digest(node, self._environment)
        if self._built.get(path, (None,))[0] != key:
            if (value := self.build(path, node)) is FAILED:
                return FAILED
            self._built[path] = key, value
        return self._built[path][1]

    def build(self, path: str, node: Any) -> Any:
        """Return a config node with each `_target_` in it constructed, or FAILED. `path` is its name."""
        if isinstance(node, list):
            items = [self.build(f"{path}.{index}", item) for index, item in enumerate(node)]
            return FAILED if any(item is FAILED for item in items) else items
        if not isinstance(node, dict):
            return node
        if "_target_" not in node:
            values = {key: self.build(f"{path}.{key}", value) for key, value in node.items()}
            return FAILED if any(value is FAILED for value in values.values()) else values
        if (function := self.target(path, node)) is FAILED:
            return FAILED
        return self.call(path, function, node, later=bool(node.get("_partial_")))

    def target(self, path: str, node: Mapping[str, Any]) -> Any:
        """Return the class or function that a node's `_target_` names, or FAILED."""
        try:
            return _callable(node["_target_"])
        except InstantiationException as error:
            advice = "Its module must be installed, in the current folder, or in the --config-dir."
            return self._fail(f"{path}: cannot import {node['_target_']} ({_root_cause(error)}). {advice}")

    def _by_hydra(self, path: str, node: Mapping[str, Any]) -> Any:
        """A node that says how its arguments are to be passed gets them just so, unchecked and unconverted."""
        try:
            with _same_weights(path):
                return instantiate(node)
        except (InstantiationException, OmegaConfBaseException) as error:
            return self._fail(f"{path}: {str(_root_cause(error)).splitlines()[0]}")

    def call(
        self, path: str, function: Callable[..., Any], node: Mapping[str, Any], *, later: bool = False
    ) -> Any:
        """Call a function with a node's settings, or with `later` return it with them bound."""
        if node.keys() & {"_args_", "_recursive_", "_convert_"}:
            return self._by_hydra(path, {**node, "_partial_": later})
        known, prefix = parameters(function), f"{path}." if path else ""
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
        arguments, failed = dict[str, Any](), False
        for name, raw in node.items():
            if name in ("_target_", "_partial_") or (node.get("_partial_") and raw == MISSING):
                continue
            if name not in known and not takes_any:
                unknown = f"{prefix}{name} is not a setting. Nearest: {nearest(name, known)}."
                value = self._fail(_undeclared(function, prefix, name) or unknown)
            elif (value := self.build(prefix + name, raw)) is not FAILED and name in known:
                value = self.check(prefix + name, value, known[name].annotation)
            if value is FAILED:
                failed = True
            else:
                arguments[name] = value
        if later:
            return FAILED if failed else partial(function, **arguments)
        by_name = [p for p in known.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        absent = [p.name for p in by_name if p.default is p.empty and p.name not in arguments]
        itself = ""
        if path in ("backbone", "mechanism") and inspect.isfunction(function):
            itself = f" To use the function itself as the {path}, add _partial_: true."
        if absent:
            lacking = [prefix + name for name in absent if name not in node]  # the others have failed already
            return self._fail(*(f"{key} is required: add +{key}=...{itself}" for key in lacking))
        try:  # even after a failure, as the remaining settings may have problems of their own
            with _same_weights(path):
                result = function(**arguments)
        except InputError as error:
            return self._fail(*self.located(path, error, known))
        except ValueError as error:
            return self._fail(f"{path}: {error}")
        except TypeError as error:  # a subclass of a Protocol seems to take any argument, and takes none
            problems = [_undeclared(function, prefix, name) for name in arguments if name not in known]
            if "__init__()" not in str(error) or not any(problems):
                raise
            return self._fail(*filter(None, problems))
        return FAILED if failed else result
