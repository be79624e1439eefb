"""`--rerun FOLDER`: the overrides that give an old run's settings again.

The stored config has its interpolations resolved, so as a config it would ignore a new `epsilon`. It is therefore
composed afresh, with an override for each value that differs.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Transformer
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bodhi_exp.app.command import Command
from bodhi_exp.app.config.mistakes import Compose, compose_leniently, composing
from bodhi_exp.app.config.overrides import key_of, leaves, literal, parse, within
from bodhi_exp.app.config.paths import anchored
from bodhi_exp.app.config.sources import CONF, GROUP, SearchPath, read_config, register
from bodhi_exp.app.tracking.record import Invocation, RunRecord
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import WORKDIR_MARK
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.vlm.llava import UNRECORDED_INPUT

_OF_THE_COMMAND = ("workdir", "dry_run", "force", "summary", "objective")
_ABSENT: Any = object()
# What a class did in the runs that were stored without these keys. Its defaults are now other values.
_BEFORE_THEY_WERE_SETTINGS: dict[str, Mapping[str, Any]] = {
    "bodhi_exp.attacks.membership.Membership": {"canaries": 0, "epochs": None, "reference": False},
    "bodhi_exp.attacks.defences.SharedPruner": {"bonus": "volume"},
    "bodhi_exp.attacks.idlg.Idlg": {"earlier_steps": 0},
    "bodhi_exp.client.codecs.Pca": {"tokens_per_channel": 0},
    "bodhi_exp.pruning.dtp.Dtp": {"bonus": "volume"},
    "bodhi_exp.pruning.dtp.Fixed": {"bonus": "volume"},
    "bodhi_exp.pruning.peers.VisionZip": {"adapted": True},
    "bodhi_exp.tasks.train_dtp.train_dtp": {"borrowed_questions": 0, "off_topic": False},
    "bodhi_exp.vlm.llava.Llava": UNRECORDED_INPUT,
}


def _with_later_settings(node: Any) -> Any:
    """Return a stored config in which each component also has the keys that it has gained since."""
    if not isinstance(node, dict):
        return node
    own = {name: _with_later_settings(value) for name, value in node.items()}
    return {**_BEFORE_THEY_WERE_SETTINGS.get(node.get("_target_", ""), {}), **own}


def _as_it_ran(stored: dict[str, Any]) -> dict[str, Any]:
    """The first release stored settings that it ignored. They would now take effect, or be refused."""
    task = stored["task"]["_target_"].rpartition(".")[2]
    ignored = {"prune": ["mechanism"], "attack": ["backbone"], "frontier": ["backbone"]}.get(task, [])
    noiseless = (stored.get("mechanism") or {}).get("_target_", "").endswith(".NoNoise")
    if task == "prune" or (noiseless and task != "audit"):
        ignored += [field.name for field in fields(Noise)]
    return {name: value for name, value in stored.items() if name not in ignored}


def _value(config: Any, name: str) -> Any:
    try:
        value = OmegaConf.select(config, name, default=_ABSENT)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException:
        return _ABSENT


def _option(group: str, node: Mapping[str, Any], compose: Compose, before: Sequence[str]) -> str | None:
    """Return the option that a stored component was made from: of its class, with the most values in common."""
    folders = [root / group for root in (CONF, SearchPath.config_dir) if root]
    likeness = {}
    for path in sorted(path for folder in folders for path in folder.glob("*.yaml")):
        own = read_config(path)
        if (own.get("task", own) if group == "task" else own).get("_target_") in (None, node.get("_target_")):
            config = compose([*before, f"{group}={path.stem}"])
            if _value(config, f"{group}._target_") == node.get("_target_"):
                likeness[path.stem] = sum(_value(config, n) == v for n, v in leaves(node, f"{group}."))
    return max(likeness, key=likeness.__getitem__, default=None)


def _choices(stored: Mapping[str, Any], command: Invocation, compose: Compose) -> list[str]:
    """Return the overrides that choose each group's option, where that is not the default or was named."""
    chosen, known, named = list[str](), command.choices, set(map(key_of, command.overrides))
    defaults = compose([]).hydra.runtime.choices
    for group in sorted(stored, key=lambda name: name != "task"):  # a task brings groups of its own
        if group in defaults and isinstance(stored[group], dict):
            option = known.get(group) or _option(group, stored[group], compose, chosen)
            override = f"{group}={option}"
            needed = option and (option != defaults[group] or group in named)
            if needed and not compose_leniently(compose, [*chosen, override])[1]:
                chosen.append(override)
                defaults = compose(chosen).hydra.runtime.choices
    return chosen


def _differences(stored: Mapping[str, Any], config: Any, pinned: Sequence[str]) -> Iterator[str]:
    """Yield overrides that give the config the stored values, and leave its interpolations where they agree."""
    OmegaConf.set_struct(config, False)
    HydraConfig.instance().set_config(config)
    for name, node in stored.items():
        if not isinstance(node, dict):
            continue
        if _value(config, f"{name}._target_") not in (_ABSENT, node.get("_target_")):
            yield f"~{name}"  # another class has other settings
            del config[name]
        elif OmegaConf.is_dict(config.get(name)):
            # Its file has gained these since, or the run removed them. The class's defaults held.
            gained = (f"{name}.{key}" for key in config[name] if key not in node)
            # Hydra deletes no null.
            yield from (f"~{key}" for key in gained if _value(config, key) is not None)
    for name, value in sorted(
        leaves(stored), key=lambda item: (item[0].count("."), "mechanism" not in item[0])
    ):
        settled = name.endswith(".calibration") and _value(config, name) == "auto" and name not in pinned
        if value != "???" and not settled and (_value(config, name) != value or name in pinned):
            yield f"++{name}={literal(value)}"
            OmegaConf.update(config, name, value, merge=False, force_add=True)


def _anchored_override(text: str, origin: Path) -> str:
    (override,), key = parse([text]), key_of(text).rpartition(".")[2]
    several = override.is_choice_sweep()
    if override.is_sweep_override() and not several:
        return text
    values = list(override.sweep_iterator(Transformer.encode)) if several else [override.value()]
    moved = anchored(values, origin, key)
    return text if moved == values else f"{text.partition('=')[0]}={','.join(map(literal, moved))}"


def _of_sweep(command: Invocation, named: Sequence[str]) -> list[str]:
    """Return a sweep's overrides, less those that are `named` anew and those that held only for its command."""
    left = (*named, "workdir", "dry_run", "force", "hydra.sweep.dir", "hydra.mode")
    kept = [text for text in command.overrides if not within(key_of(text), *left)]
    origin = Path(command.origin)
    return kept if origin == Path.cwd() else [_anchored_override(text, origin) for text in kept]


def _of_run(folder: Path, record: RunRecord | None, named: Sequence[str]) -> list[str]:
    """Return the overrides that give a run's stored settings, less those that are `named` anew."""
    stored = read_config(folder / "config.yaml") if (folder / "config.yaml").is_file() else None
    if not isinstance(stored, dict) or "task" not in stored:
        advice = "give the folder of a run, or of one cell of a sweep"
        raise InputError(f"--rerun {folder} has no run's config.yaml: {advice}.")
    if {"task", GROUP} & set(named):
        raise InputError("--rerun keeps the run's task: leave task and experiment out.")
    command = record.command if record else Invocation()
    stored = _with_later_settings(stored if record else _as_it_ran(stored))
    if command.origin and Path(command.origin) != Path.cwd():
        stored = anchored(stored, Path(command.origin))
    with composing() as compose:
        chosen = _choices(stored, command, compose)
        settings = {name: value for name, value in stored.items() if name not in _OF_THE_COMMAND}
        # A component's own value stays its own, though it may equal the top-level one.
        pinned = [key for key in map(key_of, command.overrides) if "." in key or key == "c"]
        values = list(_differences(settings, compose(chosen), pinned))
    values += [f"++hydra.job.env_set.{name}={literal(value)}" for name, value in command.environment.items()]
    return [text for text in (*chosen, *values) if not within(key_of(text), *named)]


def rerun_command(folder: Path, config_dir: Path | None, further: Sequence[str]) -> tuple[Command, bool]:
    """Return the command that repeats a folder's run with `further` overrides, and whether it is a sweep."""
    record, named = RunRecord.read(folder), [key_of(text) for text in further]
    old = record.command if record else Invocation()
    if config_dir is None and old.config_dir:
        config_dir = Path(old.config_dir)
    register(config_dir)
    workdir = next((parent for parent in folder.parents if (parent / WORKDIR_MARK).is_file()), old.workdir)
    if workdir and "workdir" not in named:
        further = [f"workdir={literal(workdir)}", *further]
    if record and record.is_sweep:
        return Command([*_of_sweep(old, named), *further], config_dir, old.config_name, again=True), True
    return Command([*_of_run(folder, record, named), *further], config_dir, again=True), False
