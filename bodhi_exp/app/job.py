"""One run, ready to start: its task, its components and its identity."""

import inspect
import platform
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bodhi_exp.app.builder import FAILED, MISSING, Builder, parameters
from bodhi_exp.app.composer import CONF
from bodhi_exp.app.schema import Settings
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.errors import InputError, nearest, require
from bodhi_exp.core.identity import describe, digest

_LIBRARIES = (
    "bodhi-exp", "torch", "transformers", "timm", "numpy", "scipy", "scikit-learn", "scikit-image", "pillow",
    "pycocotools", "dp-accounting", "hydra-core", "mlflow", "peft", "ultralytics",
)  # fmt: skip
_OF_NO_CONSEQUENCE = ("workdir", "cache_limit_gb", "force", "summary")


@cache
def versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {"python": platform.python_version()} | {
        name: dist.version for name, dist in found.items() if dist
    }


@dataclass(frozen=True)
class Job:
    """
    Args:
        config: The resolved config.
        choices: The option chosen in each config group.
        task: The task's function, with its own options bound.
        components: The top-level settings that the function names, built.
        copies: The components' settings that only repeat a top-level one.
    """

    config: dict[str, Any]
    choices: dict[str, str]
    settings: Settings
    task: Any
    components: dict[str, Any]
    copies: set[str]

    @property
    def workdir(self) -> Path:
        return Path(self.settings.workdir).expanduser().resolve()

    @property
    def tracked(self) -> bool:
        """Housekeeping tasks, which live in the app, are not experiments."""
        return not self.settings.dry_run and not self.task.func.__module__.startswith("bodhi_exp.app.")

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of the data, the weights and the code. This reads them, and downloads any model that is missing."""
        content = {
            name: part.fingerprint() for name, part in self.components.items() if hasattr(part, "fingerprint")
        }
        return {**content, "code": code_digest(self.task.func)}

    @cached_property
    def key(self) -> str:
        """Equal for two jobs only if they would compute the same result."""
        config = {name: value for name, value in self.config.items() if name not in _OF_NO_CONSEQUENCE}
        code = [describe(target) for target in _targets(self.config)]
        decisive = {name: part for name, part in self.components.items() if name not in _OF_NO_CONSEQUENCE}
        components = describe([decisive, self.task.keywords])
        return digest(config, self.fingerprints, components, code, versions())

    def parameters(self) -> dict[str, str]:
        """Return the settings under short, flat names. A group's name holds the option chosen in it."""
        used = {
            name: value
            for name, value in self.config.items()
            if name not in _OF_NO_CONSEQUENCE
            and (name not in self.choices or name == "task" or self.components.get(name))
        }
        short = {name: value for name, value in _flatten(used) if name not in self.copies}
        return short | {
            group: option for group, option in self.choices.items() if group in used or group == "experiment"
        }


def _targets(*nodes: Any) -> Iterator[Callable[..., Any]]:
    """Yield the loaded functions and classes that configs name, as a factory's code matters too."""
    for node in nodes:
        if isinstance(node, dict):
            module, _, name = str(node.get("_target_", "")).rpartition(".")
            if target := getattr(sys.modules.get(module), name, None):
                yield from [] if module.startswith("bodhi_exp.") else [target]
        if isinstance(node, dict | list):
            yield from _targets(*(node.values() if isinstance(node, dict) else node))


def _flatten(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in node.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif name != "_target_":
            yield f"{prefix}{name}", show(value)


def show(value: Any) -> str:
    """Return a setting as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


@cache
def _defaults() -> Any:
    return OmegaConf.load(CONF / "config.yaml")


def _resolved(config: DictConfig) -> dict[str, Any]:
    try:
        resolved: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{getattr(error, 'full_key', 'A setting')}: {str(error).splitlines()[0]}") from None
    return dict(resolved)


def build_job(
    config: DictConfig, choices: dict[str, str], problems: Sequence[str], built: dict[str, Any]
) -> Job:
    """Check a config and build its components, or raise every problem at once. No model is loaded."""
    builder = Builder(built)
    builder.problems += problems
    raw: Any = OmegaConf.to_container(config)
    resolved, typed = _resolved(config), parameters(Settings)
    mistyped = [
        n
        for n in typed
        if n != "summary" and builder.check(n, resolved.get(n, MISSING), typed[n].annotation) is FAILED
    ]
    if mistyped:  # go on with the defaults, so that each component does not repeat the complaint
        resolved = _resolved(OmegaConf.create(raw | {name: _defaults()[name] for name in mistyped}))
    node = {name: resolved[name] for name in typed if name in resolved}
    node["summary"] = {"_target_": "bodhi_exp.app.schema.Summary", **(node.get("summary") or {})}
    settings = builder.call("", Settings, node)

    function = builder.target("task", resolved["task"])
    require((function is not FAILED, "\n".join(builder.problems)))
    task = builder.call("task", function, resolved["task"], later=True)
    wanted = {n: p for n, p in parameters(function).items() if n in resolved and n not in resolved["task"]}
    components = {name: builder.component(name, resolved[name]) for name in wanted}
    for name, component in components.items():
        components[name] = (
            component if component is FAILED else builder.check(name, component, wanted[name].annotation)
        )
    if "pruning" in wanted and resolved["alpha"] != _defaults().alpha and "${alpha}" not in str(raw["task"]):
        builder.problems.append(
            "alpha is the audit's error rate, which this task ignores: set pruning.alpha."
        )
    referenced = set(re.findall(r"\$\{(?:[\w.]+:)?(\w+)", str(raw)))
    for name in resolved.keys() - {*typed, *parameters(function), *choices, *referenced}:
        builder.problems.append(
            f"{name} is not a setting. Nearest: {nearest(name, resolved.keys() - {name})}."
        )
    require((not builder.problems, "\n".join(builder.problems)))

    # A task's module may settle which components it will really use, and check them against each other.
    prepare = getattr(inspect.getmodule(function), "prepare", None)
    copies = {name for name, value in _flatten(raw) if "." in name and re.fullmatch(r"\$\{\w+\}", value)}
    return Job(resolved, choices, settings, task, prepare(**components) if prepare else components, copies)
