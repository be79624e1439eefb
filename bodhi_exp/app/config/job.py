"""One run, ready to start: its task, its components, the settings that it uses, and its identity."""

import platform
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bodhi_exp.app.config.builder import FAILED, Builder, parameters
from bodhi_exp.app.config.overrides import key_of, leaves, show, typed, within
from bodhi_exp.app.config.paths import anchored
from bodhi_exp.app.config.schema import Settings
from bodhi_exp.app.config.sources import CONF, GROUP, preset_named, read_config
from bodhi_exp.app.config.usage import Usage, complaints, references
from bodhi_exp.backbones.base import Pretrained
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.code import code_digest, is_ours
from bodhi_exp.core.errors import InputError, nearest, require
from bodhi_exp.core.identity import describe, digest, named_files, path_digest
from bodhi_exp.mechanisms.noise import calibration_for
from bodhi_exp.tasks.base import Task
from bodhi_exp.tasks.unused import Unused

_READ_BY_TASKS = ("public_images", "task.sensitivity_checkpoint")  # paths that no component covers
OF_NO_CONSEQUENCE = ("workdir", "cache_limit_gb", "force", "dry_run", "summary", "objective")
_LIBRARIES = (
    "bodhi-exp", "torch", "transformers", "timm", "numpy", "scipy", "scikit-learn", "scikit-image", "pillow",
    "pycocotools", "dp-accounting", "hydra-core", "mlflow", "peft", "ultralytics", "rapidocr", "onnxruntime",
)  # fmt: skip


@cache
def versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that decide results."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {"python": platform.python_version()} | {
        name: dist.version for name, dist in found.items() if dist
    }


@dataclass(frozen=True)
class Job:
    """One run whose settings are checked and whose components are built, with no model loaded.

    Args:
        raw, config: The config, before and after its interpolations are resolved.
        choices: The option chosen in each config group.
        given: The settings that the command line or a preset names.
        origin: The folder in which the command was typed.
        environment: What `hydra.job.env_set` sets.
    """

    raw: dict[str, Any]
    config: dict[str, Any]
    choices: dict[str, str]
    settings: Settings
    task: Task
    usage: Usage
    given: Sequence[str]
    origin: Path
    environment: Mapping[str, str]

    @property
    def workdir(self) -> Path:
        """The absolute folder that holds the cache, the MLflow store and, by default, the runs."""
        return workdir_of(self.settings.workdir, self.origin)

    @property
    def tracked(self) -> bool:
        """Whether the run is logged to MLflow. Dry runs and housekeeping tasks are not."""
        return self.task.is_experiment and not self.settings.dry_run

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        return self.task.inputs()

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Digests of the data, the weights and the code, by component.

        This reads them, and downloads any model that is missing.
        """
        found = {
            name: part.fingerprint() for name, part in self._inputs.items() if hasattr(part, "fingerprint")
        }
        for name, value in leaves(self.config):
            if name in _READ_BY_TASKS and value and self.usage.uses(name):
                found[name] = path_digest(Path(value).expanduser())
        return found | {"code": code_digest(build_job, type(self.task))}

    def check_inputs(self) -> None:
        """Raise if a file is missing or a model is of the wrong kind. A real run finds that out as it loads them."""
        self.fingerprints  # noqa: B018
        for name, part in self._inputs.items():
            if not is_ours(type(part).__module__):
                continue
            if isinstance(part, Pretrained):
                part.layer_places  # noqa: B018
            elif name == "vlm":
                part.config  # noqa: B018

    @cached_property
    def settings_key(self) -> str:
        """A digest of the settings alone, which stays the same when the data or the code changes."""
        config = {name: value for name, value in self.config.items() if name not in OF_NO_CONSEQUENCE}
        return digest(config, self.environment)

    @cached_property
    def key(self) -> str:
        """A digest that two jobs share only if they would compute the same result."""
        factories = [_factory(node) for name, node in _users_nodes(self.config) if self.usage.uses(name)]
        return digest(self.settings_key, self.fingerprints, describe(self._inputs), factories, versions())

    def parameters(self) -> dict[str, str]:
        """Return the settings that are used, under short, flat names. A group's name holds its option."""
        copies = _copies(self.raw)
        values = {
            name: show(value)
            for name, value in leaves(self.config)
            if self.usage.uses(name) and value != {}
            and name not in copies and not name.endswith("_target_") and not within(name, *OF_NO_CONSEQUENCE)
        }  # fmt: skip
        return values | {g: option for g, option in self.choices.items() if g == GROUP or self.usage.uses(g)}


def workdir_of(setting: str, origin: Path) -> Path:
    """Return the work directory, which stays where it is under `hydra.job.chdir`."""
    return (origin / Path(setting).expanduser()).resolve()


def _users_nodes(node: Any, name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each part of a config whose `_target_` is not ours, with its top-level setting."""
    if isinstance(node, dict):
        if "_target_" in node and not is_ours(node["_target_"]):
            yield name, node
        for key, value in node.items():
            yield from _users_nodes(value, name or key)
    elif isinstance(node, list):
        for value in node:
            yield from _users_nodes(value, name)


def _factory(node: dict[str, Any]) -> Any:
    """Describe the code that builds a user's component and the files that it is given, which that may not keep."""
    module, _, name = node["_target_"].rpartition(".")
    return describe(getattr(sys.modules.get(module), name, None)), named_files(node)


def _resolved(config: DictConfig) -> dict[str, Any]:
    try:
        resolved: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{getattr(error, 'full_key', 'A setting')}: {str(error).splitlines()[0]}") from None
    return dict(resolved)


def _off_default(raw: Mapping[str, Any]) -> list[str]:
    """Return the top-level settings that differ from conf/config.yaml. Hydra does not say who set them."""
    defaults = dict(read_config(CONF / "config.yaml"))
    if raw.get("plant"):  # every plant's file makes its secret the default concept
        defaults["concepts"] = read_config(CONF / "plant" / "code.yaml")["concepts"]
    return [name for name in raw if name in defaults and raw[name] != defaults[name]]


def _named_by(preset: Mapping[str, Any]) -> list[str]:
    """Return the config groups that a preset chooses, and the settings that it gives."""
    chosen = [key for entry in preset.get("defaults", ()) if isinstance(entry, dict) for key in entry]
    groups = [key.rpartition("/")[2] for key in chosen if "hydra/" not in key]
    return groups + [name for name, _ in leaves(preset) if not within(name, "defaults", "hydra", "summary")]


def _given(raw: Mapping[str, Any], preset: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    """Return the settings that were chosen: on the command line, in a preset, or in any other file."""
    on_command_line = [key_of(text).rpartition("@")[2] for text in overrides if not text.startswith("~")]
    names = dict.fromkeys([*on_command_line, *_off_default(raw), *_named_by(preset)])
    return [name for name in names if name.partition(".")[0] in raw]


def _calibrated(node: Any, path: str, given: Sequence[str]) -> Any:
    """Settle `calibration: auto` in a component. It cannot tell a default `c` from a given one itself."""
    if not isinstance(node, dict):
        return node
    node = {name: _calibrated(value, f"{path}.{name}", given) for name, value in node.items()}
    if node.get("calibration") == "auto" and "c" in node:
        c = node["c"] if node["c"] != 1 or {"c", f"{path}.c"} & set(given) else None
        node["calibration"] = calibration_for(node.get("clip_norm"), node.get("delta"), c)
    return node


def is_grid(hydra: Any) -> bool:
    """Tell whether a config's `hydra` node has our own sweeper."""
    return bool(hydra.sweeper._target_.endswith(".GridSweeper"))


def _taken_by_app(task: Task, hydra: Any) -> set[str]:
    """Return the settings that the app itself reads for this task."""
    taken = {"task", "workdir", "dry_run"}
    if hydra.mode == RunMode.MULTIRUN:
        taken |= {"force", "summary"} if is_grid(hydra) else {"force", "summary", "objective"}
    if task.is_experiment:
        taken |= {"seed", "device", "cache_limit_gb", "log_full_report"}
    return taken


def _settings(builder: Builder, resolved: dict[str, Any]) -> Any:
    """Return the app's own settings, or FAILED."""
    node = {name: resolved[name] for name in parameters(Settings) if name in resolved}
    node["summary"] = {"_target_": f"{Settings.__module__}.Summary", **(node.get("summary") or {})}
    return builder.call("", Settings, node)


def _referred_to(node: Mapping[str, Any]) -> set[str]:
    return {target.partition(".")[0] for item in leaves(node) for target in references(*item)}


def _own_keys(builder: Builder, raw: Mapping[str, Any], known: set[str]) -> set[str]:
    """Return the user's own top-level keys that Hydra's settings refer to. One that nothing refers to is a mistake."""
    if not (strangers := raw.keys() - known):
        return set()
    by_hydra = _referred_to({"hydra": OmegaConf.to_container(HydraConfig.get())})
    for name in sorted(strangers - by_hydra - _referred_to(raw)):
        builder.problems.append(
            "A preset outside --config-dir needs a first line of '# @package _global_'."
            if name == GROUP
            else f"{name} is not a setting. Nearest: {nearest(name, raw.keys() - {name})}."
        )
    return strangers & by_hydra


def _copies(raw: Mapping[str, Any]) -> dict[str, str]:
    """Return the components' settings that only repeat a top-level one, each with the name of that."""
    return {
        name: value[2:-1]
        for name, value in leaves(raw)
        if "." in name and re.fullmatch(r"\$\{\w+\}", str(value))
    }


def _task(
    builder: Builder, kind: type[Task], raw: dict[str, Any], resolved: dict[str, Any], origin: Path
) -> Task:
    """Build a task from its own options and from the top-level settings that it names, or raise every problem."""
    with_options = builder.call("task", kind, resolved["task"], later=True)
    shared = {}
    for name, parameter in parameters(kind).items():
        if name in resolved and name not in resolved["task"]:
            part = builder.component(name, resolved[name])
            shared[name] = part if part is FAILED else builder.check(name, part, parameter.annotation)
    has_alpha = resolved["alpha"] != read_config(CONF / "config.yaml")["alpha"]
    if has_alpha and "pruning" in shared and "${alpha}" not in str(raw["task"]):
        builder.problems.append(
            "alpha is the audit's error rate, which this task ignores: set pruning.alpha."
        )
    require((not builder.problems, "\n".join(builder.problems)))

    workdir = workdir_of(resolved["workdir"], origin)
    if "workdir" in shared:
        shared["workdir"] = str(workdir)
    if keep_in := getattr(shared.get("dataset"), "keep_in", None):  # it is read before the task starts
        keep_in(Cache(workdir / "cache", resolved["cache_limit_gb"]))
    try:
        task: Task = with_options(**shared)
    except InputError as error:
        raise InputError("\n".join(builder.located("task", error, resolved["task"]))) from None
    return task


def _usage(
    task: Task,
    raw: dict[str, Any],
    preset: Mapping[str, Any],
    given: Sequence[str],
    by_app: set[str],
    title: str,
) -> Usage:
    """Return which settings take effect: those that the task or the app takes, less those that the task leaves."""
    idle = {}
    for name, why in task.unused().items():
        if why.of_control and "mechanism" in given:  # whoever names a control knows that it adds no noise
            why = replace(why, misleads=False)
        idle[f"task.{name}" if name.partition(".")[0] in raw["task"] else name] = why
    taken = by_app | {name for name in parameters(type(task)) if name not in raw["task"]}
    if "${sized" in str(preset):
        taken.add("size")
    if "vqa_split" in preset:  # a preset asks for official parts of whichever data set has some
        taken.add("vqa_split")
    else:
        idle["vqa_split"] = Unused("the data set has no official parts, or dataset.split is set")
    return Usage.of(raw, taken, idle, title)


def build_job(
    config: DictConfig, built: dict[str, Any], problems: Sequence[str] = (), *, judge: bool = True
) -> Job:
    """Check the config of Hydra's current job and build its components, or raise every problem at once.

    No model is loaded.

    Args:
        built: Components to use again.
        judge: Refuse an unused setting that would mislead. A grid does that over all its cells instead.
    """
    hydra: Any = HydraConfig.get()
    choices = {g: o for g, o in hydra.runtime.choices.items() if o and not set(g) & set("/@")}
    environment = dict(hydra.job.env_set)
    raw: Any = OmegaConf.to_container(config)
    origin, builder = Path(hydra.runtime.cwd), Builder(built, environment, _copies(raw))
    builder.problems += problems
    resolved = _resolved(config)
    settings = _settings(builder, resolved)
    resolved = anchored(resolved, origin) if hydra.job.chdir else resolved
    preset = preset_named(choices[GROUP], hydra.runtime.config_sources) if GROUP in choices else {}
    given = _given(raw, preset, typed(hydra))
    resolved = {name: _calibrated(node, name, given) for name, node in resolved.items()}

    kind = builder.target("task", resolved["task"])
    require((kind is not FAILED, "\n".join(builder.problems)))
    is_task = isinstance(kind, type) and issubclass(kind, Task)
    require((is_task, f"task._target_ must name a subclass of {Task.__module__}.Task."))
    known = {*read_config(CONF / "config.yaml"), *parameters(Settings), *parameters(kind), *choices}
    own_keys = _own_keys(builder, raw, known - {GROUP})
    task = _task(builder, kind, raw, resolved, origin)
    usage = _usage(
        task, raw, preset, given, own_keys | _taken_by_app(task, hydra), choices.get("task", "this")
    )
    if judge and (errors := complaints(given, [usage])[0]):
        raise InputError("\n".join(errors))
    return Job(raw, resolved, choices, settings, task, usage, given, origin, environment)
