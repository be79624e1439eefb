"""Finding every override that Hydra refuses, with advice on each. Hydra itself stops at the first."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bodhi_exp.app.config.overrides import key_of, leaves
from bodhi_exp.app.config.sources import CONF
from bodhi_exp.core.errors import nearest
from bodhi_exp.core.extras import missing_extra

CONFIG_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)

Compose = Callable[[list[str]], DictConfig]


@contextmanager
def composing() -> Iterator[Compose]:
    """Yield Hydra's compose function, for use outside a job."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        yield partial(hydra.compose, "config", return_hydra_config=True)


def compose_leniently(compose: Compose, overrides: Sequence[str]) -> tuple[DictConfig, dict[str, str]]:
    """Return the config without the overrides that Hydra refuses, and what is wrong with each of those."""
    try:
        return compose(list(overrides)), {}
    except CONFIG_ERRORS:
        pass
    # A task or preset brings groups, and a group brings its settings.
    ordered = sorted(overrides, key=lambda o: (key_of(o) not in ("experiment", "task"), not _is_group(o)))
    config, accepted, problems = compose([]), list[str](), {}
    for override in ordered:
        try:
            config = compose([*accepted, override])
            accepted.append(override)
        except CONFIG_ERRORS as error:
            problems[override] = _explain(override, error, config)
    return config, problems


def _is_group(override: str) -> bool:
    key = key_of(override)
    return "/" in key or "@" in key or (CONF / key).is_dir()


def _explain(override: str, error: Exception, config: DictConfig) -> str:
    key, message, choices = key_of(override), str(error).strip(), config.hydra.runtime.choices
    if isinstance(error, MissingConfigException) and override == "hydra/sweeper=optuna":
        return str(missing_extra(override, "optuna", "its Hydra plugin is not installed"))
    if isinstance(error, MissingConfigException) and error.options:
        return f"{override} is not known: choose from {', '.join(error.options)}."
    if not message.startswith("Could not override"):
        return f"{override}: {re.sub(r'[ ]+', ' ', ' '.join(message.splitlines()[:3]))}"
    if _is_group(override):
        return f"{override} does not apply to task={choices.get('task')}."
    group, values = key.partition(".")[0], OmegaConf.to_container(config)
    assert isinstance(values, dict)
    settings: Any = {name: value for name, value in values.items() if (name == "hydra") == (group == "hydra")}
    known = {*settings, *(name for name, _ in leaves(settings) if not name.endswith("_target_"))}
    owner = f" of {group}={choices[group]}" if choices.get(group) and "." in key else ""
    problem = f"{key} is not a setting{owner}. Nearest: {nearest(key, known)}."
    if owner and not (CONF / group / f"{choices[group]}.yaml").exists():  # a user's file may list only some
        from bodhi_exp.app.config.builder import settings_of  # imports torch, which --help must not wait for

        parent, _, last = key.rpartition(".")
        target = dict(leaves(settings)).get(f"{parent}._target_")
        if isinstance(target, str) and last in settings_of(target):
            return f"{key} is a setting{owner}, but its YAML file does not list it: write +{override}."
        problem += f" If its class has it, write +{override}."
    return problem
