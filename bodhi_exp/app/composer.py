"""From command-line overrides to a composed config, with errors that a user can act on."""

import os
import re
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bodhi_exp.core.errors import nearest, require
from bodhi_exp.core.progress import console

_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE / "_config" if (_PACKAGE / "_config").is_dir() else _PACKAGE.parent  # a wheel, or a checkout
CONF, PRESETS = _ROOT / "conf", _ROOT / "experiments"
CONFIG_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)


def presets() -> dict[str, Any]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return {path.stem: yaml.load(path.read_bytes(), loader) for path in sorted(PRESETS.glob("*.yaml"))}


def register() -> None:
    """Add the resolvers, and offer the files of experiments/ as the group `experiment`."""
    OmegaConf.register_new_resolver("unique", lambda: uuid.uuid4().hex[:6], use_cache=True, replace=True)
    OmegaConf.register_new_resolver(
        "sized", lambda small, full, *, _root_: full if _root_.size == "full" else small, replace=True
    )
    for name, preset in presets().items():
        ConfigStore.instance().store(name, preset, group="experiment", package="_global_")


def parse(overrides: Sequence[str]) -> list[Override]:
    parser, parsed, problems = OverridesParser.create(), [], []
    for text in overrides:
        try:
            parsed.append(parser.parse_override(text))
        except HydraException:
            key, equals, value = text.partition("=")
            quoted = f"\"{key}='{value}'\""
            advice = f"A value with '=', a comma, brackets or non-ASCII letters needs inner quotes: {quoted}."
            problems.append(f"Cannot read '{text}'. {advice if equals else 'Write key=value; see --help.'}")
    require((not problems, "\n".join(problems)))
    return parsed


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def expand(overrides: Sequence[str], preset: Mapping[str, Any]) -> list[list[str]]:
    """Return the overrides of every cell. The command line wins over a preset's sweep."""
    given = {key_of(text) for text in overrides}
    swept = [f"{key}={value}" for key, value in preset.items() if key_of(key) not in given]
    parsed = parse([*swept, *overrides])
    for override in parsed:
        discrete = not override.is_sweep_override() or override.is_discrete_sweep()
        require((discrete, f"{override.input_line} is not a list of values: use a,b,c or range(start,stop)."))
    (cells,) = BasicSweeper.split_arguments(parsed, None)
    return [list(cell) for cell in dict.fromkeys(map(tuple, cells))]


class Composer:
    """Hydra, with the built-in configs and optionally a folder of the user's."""

    def __init__(self, config_dir: str | None = None) -> None:
        register()
        search_path = create_config_search_path(str(CONF))
        self.config_dir = None if config_dir is None else Path(config_dir).expanduser().resolve()
        if self.config_dir is not None:
            require((self.config_dir.is_dir(), f"--config-dir {config_dir} is not a folder."))
            # Hydra wants its store, which holds the presets, to come last.
            search_path.prepend(
                "command-line", f"file://{self.config_dir}", SearchPathQuery(provider="schema")
            )
            for path in self.config_dir.rglob("*.yaml"):
                if (CONF / path.relative_to(self.config_dir)).exists():
                    console.print(f"Warning: {path} has a built-in's name and is ignored. Rename it.")
        GlobalHydra.instance().clear()
        self.hydra = Hydra.create_main_hydra2(task_name="bodhi-exp", config_search_path=search_path)

    def _load(self, overrides: Sequence[str]) -> DictConfig:
        return self.hydra.config_loader.load_configuration(
            "config", list(overrides), RunMode.RUN, from_shell=True
        )

    def _groups(self, parent: str = "") -> Iterator[str]:
        """Hydra's own listing copies every preset for each group, which takes seconds."""
        loader: Any = self.hydra.config_loader
        for name in loader.repository.get_group_options(parent, ObjectType.GROUP):
            yield (group := f"{parent}/{name}".lstrip("/"))
            yield from self._groups(group)

    def compose(self, overrides: Sequence[str]) -> tuple[DictConfig, list[str]]:
        """Return the config without the overrides that Hydra refuses, and what is wrong with each of those."""
        try:
            return self._load(overrides), []
        except CONFIG_ERRORS:
            pass
        groups = set(self._groups())
        # A task or preset brings groups, and a group brings its settings.
        ordered = sorted(
            overrides, key=lambda o: (key_of(o) not in ("experiment", "task"), key_of(o) not in groups)
        )
        config, accepted, problems = self._load([]), list[str](), []
        for override in ordered:
            try:
                config = self._load([*accepted, override])
                accepted.append(override)
            except CONFIG_ERRORS as error:
                problems.append(_explain(override, error, config, groups))
        return config, problems


def _keys(node: Any, prefix: str = "") -> list[str]:
    if not isinstance(node, dict):
        return []
    names = {f"{prefix}{key}": value for key, value in node.items() if key not in ("hydra", "_target_")}
    return [key for name, value in names.items() for key in (name, *_keys(value, f"{name}."))]


def _explain(override: str, error: Exception, config: DictConfig, groups: set[str]) -> str:
    key, message = key_of(override), str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        return f"{override} is not known: choose from {', '.join(error.options)}."
    if message.startswith("Could not override"):
        if key in groups:
            return f"{override} does not apply to task={config.hydra.runtime.choices.get('task')}."
        group = key.partition(".")[0]
        choice = config.hydra.runtime.choices.get(group)
        owner = f" of {group}={choice}" if choice and "." in key else ""
        return (
            f"{key} is not a setting{owner}. Nearest: {nearest(key, _keys(OmegaConf.to_container(config)))}."
        )
    return f"{override}: {re.sub(r'[ ]+', ' ', ' '.join(message.splitlines()[:3]))}"


def allow_local_imports(config_dir: Path | None) -> None:
    """Let `_target_` name a module in the current folder or in the config folder, in workers too."""
    for folder in filter(None, (Path.cwd(), config_dir)):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    if config_dir and str(config_dir) not in (known := os.environ.get("PYTHONPATH", "")).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [known, str(config_dir)]))
