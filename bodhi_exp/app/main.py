"""The command line: a Hydra app, with our own messages and exit statuses. Nothing heavy is imported here."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from bodhi_exp.app.config.mistakes import CONFIG_ERRORS, compose_leniently, composing
from bodhi_exp.app.config.overrides import key_of, parse
from bodhi_exp.app.config.sources import CONF, GROUP, register
from bodhi_exp.app.failures import INTERRUPTED, MISTAKE, SUCCESS, diagnose
from bodhi_exp.app.state import Command, Stop
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.progress import console

_TAKE_A_VALUE = ("-c", "--cfg", "-p", "--package", "-i", "--info")
_SWEEP = ("-m", "--multirun")


def job(config: DictConfig) -> Any:
    """Run one composed config. `@hydra.main` calls this for a single run and for each cell of a sweep."""
    from bodhi_exp.app.runner import run_job  # imports torch, so after `hydra.job.env_set`

    return run_job(config)


@contextmanager
def _as_arguments(arguments: Sequence[str]) -> Iterator[None]:
    """Hydra reads only `sys.argv`."""
    before, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        yield
    finally:
        sys.argv = before


def _explain(command: Command, flags: Sequence[str], name: str) -> list[str]:
    """Hydra has refused the command. Raise all its mistakes, or return overrides with which a sweep can start."""
    parsed = dict(zip(command.overrides, parse(command.overrides), strict=True))
    fixed = [text for text, override in parsed.items() if not override.is_sweep_override()]
    with composing(name) as compose:
        config, problems = compose_leniently(compose, fixed)
        if set(flags) & set(_SWEEP) or config.hydra.mode == RunMode.MULTIRUN:
            # They may fit an option that only some cells choose. Hydra leaves a sweep's values to the cells.
            hopeless = [
                t for t in problems if parsed[t].is_hydra_override() or t.startswith(("~", f"{GROUP}="))
            ]
            require(*((False, problems[text]) for text in hopeless))
            return [f"{t.replace('=', '=choice(', 1)})" if t in problems else t for t in command.overrides]
        advice = "Add -m to sweep over it, write a list as [a,b], or put text in inner quotes: \"key='a,b'\"."
        problems |= {text: f"{text} has several values. {advice}" for text in parsed if text not in fixed}
        if problems and not flags:
            from bodhi_exp.app.config.job import build_job

            HydraConfig.instance().set_config(config)
            build_job(
                OmegaConf.masked_copy(config, [str(k) for k in config if k != "hydra"]),
                {},
                [*problems.values()],
            )
        require(*((False, problem) for problem in problems.values()))
    return list(command.overrides)


def launch(command: Command, flags: Sequence[str] = (), name: str = "config") -> int:
    """Hand a command to Hydra, and return its exit status."""

    def attempt(overrides: Sequence[str]) -> None:
        try:
            with _as_arguments([*overrides, *flags]), command.active():
                hydra.main(str(CONF), name, version_base="1.3")(job)()
        except Stop:
            pass
        if command.error:
            raise command.error

    try:
        attempt(command.overrides)
    except CONFIG_ERRORS:
        if command.started or (mended := _explain(command, flags, name)) == list(command.overrides):
            raise
        attempt(mended)
    return command.status


def _own_options(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str], list[str]]:
    """Return the options that we read ourselves, the overrides, and the flags that are left to Hydra."""
    parser = argparse.ArgumentParser("bodhi-exp", add_help=False, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"bodhi-exp {metadata.version('bodhi-exp')}")
    for names in (["--config-dir", "-cd"], ["--rerun"], ["--config-path", "-cp"], ["--experimental-rerun"]):
        parser.add_argument(*names, type=lambda text: Path(text).expanduser().resolve())
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("--cfg", "-c")  # or -c would be taken for the start of -cd
    options, rest = parser.parse_known_args(arguments)
    overrides, flags = list[str](), ["--cfg", options.cfg] if options.cfg else []
    for before, word in zip(["", *rest], rest, strict=False):
        is_flag = word.startswith("-") or (before in _TAKE_A_VALUE and "=" not in word)
        (flags if is_flag else overrides).append(word)
    advice = "add your own files with --config-dir DIR, or repeat a run with --rerun FOLDER"
    require((not (options.config_path or options.experimental_rerun), f"conf/ cannot be replaced: {advice}."))
    return options, overrides, flags


def _run(arguments: Sequence[str], owns_process: bool) -> int:
    options, overrides, flags = _own_options(arguments)
    config_dir = options.config_dir
    if options.rerun:
        from bodhi_exp.app.rerun import prepare_rerun

        config_dir, overrides, of_sweep = prepare_rerun(options.rerun, config_dir, overrides)
        flags += ["--multirun"] * bool(of_sweep and not flags)
        options.config_name = of_sweep or "config"
    else:
        register(config_dir)
    commands = [overrides]
    for override in parse(overrides) if set(flags) & set(_SWEEP) else ():
        # Each preset gets a command of its own, or it would lose its own sweep.
        if override.key_or_group == GROUP and override.is_sweep_override():
            others = [text for text in overrides if key_of(text) != GROUP]
            commands = [[f"{GROUP}={name}", *others] for name in override.sweep_string_iterator()]
    command = partial(Command, config_dir=config_dir, again=bool(options.rerun), owns_process=owns_process)
    return max([launch(command(words), flags, options.config_name) for words in commands])


def run(arguments: Sequence[str], *, owns_process: bool = False) -> int:
    """Run a command line, and return its exit status."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra would otherwise print its errors and exit with status 1
    try:
        return _run(arguments, owns_process)
    except SystemExit as done:  # after help, or a flag that argparse does not know
        return MISTAKE if done.code else SUCCESS
    except KeyboardInterrupt:
        console.print("Interrupted. A sweep resumes if you run the same command again.")
        return INTERRUPTED
    except CONFIG_ERRORS as error:
        status, message = diagnose(InputError("\n".join(str(error).splitlines()[:8])))
    except Exception as error:
        status, message = diagnose(error)
    console.print(f"Error: {message}" if status == MISTAKE and "\n" not in message else f"Error:\n{message}")
    return status


def main() -> None:
    """Run this process's command line and exit with its status. This is the `bodhi-exp` program."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the run is marked as killed
    gc.set_threshold(100_000)  # collecting while the large libraries load costs seconds
    status = run(sys.argv[1:], owns_process=True)
    gc.freeze()  # and so does collecting them at exit
    sys.exit(status)
