"""Handing a command to Hydra, once its config is known to compose. Nothing heavy is imported until a job needs it."""

import atexit
import copy
import gc
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from bodhi_exp.app.command import Command
from bodhi_exp.app.config.mistakes import CONFIG_ERRORS, compose_leniently, composing
from bodhi_exp.app.config.overrides import key_of, literal, parse, within, without_hydra
from bodhi_exp.app.config.sources import CONF, GROUP
from bodhi_exp.app.help import plain_help
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.progress import warn

SWEEP_FLAGS = {"-m", "--multirun"}
GC_THRESHOLD = 100_000  # collecting garbage while the large libraries load costs a second


@dataclass(frozen=True)
class JobFunction:
    """What `@hydra.main` calls, for a single run and for each cell of a sweep under any launcher."""

    command: Command

    def __call__(self, config: DictConfig) -> Any:
        gc.set_threshold(GC_THRESHOLD)  # for a launcher's worker, which has not been through `main`
        atexit.unregister(gc.freeze)  # or it would run once for each cell
        atexit.register(gc.freeze)
        from bodhi_exp.app.jobs import run_job  # imports torch, so after `hydra.job.env_set`

        return run_job(config, self.command)


def _composed(command: Command) -> tuple[DictConfig, dict[str, str]]:
    """Return the config that all of a command's jobs start from, and the fault of each override that Hydra refuses."""
    parse(command.overrides)  # with our advice, if one cannot be read
    with composing():
        loader = GlobalHydra.instance().config_loader()
    compose = partial(loader.load_configuration, command.config_name, run_mode=RunMode.MULTIRUN)
    return compose_leniently(compose, command.overrides)


def _call_hydra(command: Command, arguments: Sequence[str]) -> None:
    before, sys.argv = sys.argv, [sys.argv[0], *arguments]  # Hydra reads nothing else
    try:
        hydra.main(str(CONF), command.config_name, version_base="1.3")(JobFunction(command))()
    finally:
        sys.argv = before
    if command.error:
        raise command.error


def _warn_of_other_mode(overrides: Sequence[str], *, is_sweep: bool) -> None:
    """Hydra passes over a sweep's settings in a single run, and the other way round."""
    keys = [key_of(text) for text in overrides]
    if is_sweep:
        idle, reason = ["hydra.run.dir"], "a sweep's folder is hydra.sweep.dir"
    else:
        idle = [f"hydra{part}" for part in (".sweep", ".sweeper", "/sweeper")]
        reason = "it is for a sweep, which needs -m"
    folders = {"hydra.run.dir", "hydra.sweep.dir"}  # a script that serves for both modes may give both
    for key in keys:
        if within(key, *idle) and not (key in folders and folders <= set(keys)):
            warn(f"{key} is not used: {reason}.")


def _run(command: Command, config: DictConfig, refused: Mapping[str, str]) -> None:
    advice = "Add -m to sweep over it, write a list as [a,b], or put text in inner quotes: \"key='a,b'\"."
    swept = [one.input_line for one in parse(command.overrides) if one.is_sweep_override()]
    problems = [*refused.values(), *(f"{text} has several values. {advice}" for text in swept)]
    command.config = copy.deepcopy(config)
    HydraConfig.instance().set_config(config)
    if problems:
        from bodhi_exp.app.config.job import build_job

        build_job(without_hydra(config), {}, problems)  # raises them, with any others that it finds
    _warn_of_other_mode(command.overrides, is_sweep=False)
    folder = Path(config.hydra.run.dir).expanduser()  # Hydra would make a folder named ~
    is_new = not folder.exists()
    try:
        _call_hydra(command, [*command.overrides, f"hydra.run.dir={literal(folder)}"])
    finally:
        if is_new:  # Hydra makes it before any check, and a refused run leaves it empty
            with suppress(OSError):
                folder.rmdir()


def _sweep(command: Command, config: DictConfig, refused: Mapping[str, str]) -> None:
    from bodhi_exp.app.sweeps.start import sweeping

    # A refused value may fit an option that only some cells choose. Hydra leaves a swept one to the cells.
    hopeless = [
        text for text in refused if within(key_of(text).replace("/", "."), "hydra", GROUP) or text[0] == "~"
    ]
    require(*((False, refused[text]) for text in hopeless))
    overrides = [
        f"{text.replace('=', '=choice(', 1)})" if text in refused else text for text in command.overrides
    ]
    _warn_of_other_mode(overrides, is_sweep=True)
    folder = Path(config.hydra.sweep.dir).expanduser()
    with sweeping(config, command, folder):
        _call_hydra(command, [*overrides, f"hydra.sweep.dir={literal(command.sweep_folder or folder)}", "-m"])


def launch(command: Command, flags: Sequence[str] = ()) -> int:
    """Run a command with Hydra's flags, and return its exit status."""
    if flags and set(flags) <= {"-h", "--help"} and not command.overrides and command.config_name == "config":
        print(plain_help())
        return command.status
    if set(flags) - SWEEP_FLAGS - {"-r", "--run"}:  # such as --help or --cfg, which run nothing
        try:
            _call_hydra(command, [*command.overrides, *flags])
        except CONFIG_ERRORS as error:
            raise InputError("\n".join(_composed(command)[1].values()) or str(error)) from None
        return command.status
    config, refused = _composed(command)
    if set(flags) & SWEEP_FLAGS or config.hydra.mode == RunMode.MULTIRUN:
        _sweep(command, config, refused)
    else:
        _run(command, config, refused)
    return command.status
