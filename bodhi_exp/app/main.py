"""The command line: its options, its messages and its exit status. Nothing heavy is imported here."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from bodhi_exp.app.command import Command
from bodhi_exp.app.config.mistakes import CONFIG_ERRORS
from bodhi_exp.app.config.overrides import key_of, parse
from bodhi_exp.app.config.sources import GROUP, register
from bodhi_exp.app.failures import INTERRUPTED, MISTAKE, SUCCESS, diagnose
from bodhi_exp.app.launch import GC_THRESHOLD, SWEEP_FLAGS, launch
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.progress import console

_TAKE_A_VALUE = ("-c", "--cfg", "-p", "--package", "-i", "--info")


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


def _one_for_each_preset(command: Command) -> list[Command]:
    """Split a sweep over presets into commands, as each preset would otherwise lose its own sweep."""
    for override in parse(command.overrides):
        if override.key_or_group == GROUP and override.is_sweep_override():
            others = [text for text in command.overrides if key_of(text) != GROUP]
            names = override.sweep_string_iterator()
            return [replace(command, overrides=[f"{GROUP}={name}", *others]) for name in names]
    return [command]


def _run(arguments: Sequence[str]) -> int:
    options, overrides, flags = _own_options(arguments)
    if options.rerun:
        from bodhi_exp.app.rerun import rerun_command

        command, is_sweep = rerun_command(options.rerun, options.config_dir, overrides)
        if is_sweep and not flags:
            flags = ["--multirun"]
    else:
        register(options.config_dir)
        command = Command(overrides, options.config_dir, options.config_name)
    commands = _one_for_each_preset(command) if set(flags) & SWEEP_FLAGS else [command]
    return max(launch(one, flags) for one in commands)


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra would otherwise print its errors and exit with status 1
    try:
        return _run(arguments)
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
    gc.set_threshold(GC_THRESHOLD)
    status = run(sys.argv[1:])
    gc.freeze()  # or Python would spend a second collecting the libraries at exit
    sys.exit(status)
