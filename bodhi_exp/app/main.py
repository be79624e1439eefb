"""The command line. Nothing heavy is imported until the settings have been read."""

import gc
import os
import signal
import sys
import uuid
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.types import RunMode

from bodhi_exp.app.composer import CONF, CONFIG_ERRORS, Composer, allow_local_imports, key_of, parse, register
from bodhi_exp.app.failures import INTERRUPTED, MISTAKE, SUCCESS, VIOLATION, diagnose
from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import console
from bodhi_exp.core.torchrun import torchrun_rank


def _run_once(composer: Composer, overrides: Sequence[str]) -> int:
    config, problems = composer.compose(overrides)
    from bodhi_exp.app.output import show_outcome
    from bodhi_exp.app.runner import Workspace, execute, perform

    workspace = Workspace(uuid.uuid4().hex)
    job = workspace.job(config, config.hydra, problems)
    folder = Path(config.hydra.run.dir).expanduser().resolve()
    if torchrun_rank():  # rank 0 alone reports and logs the run
        perform(job, workspace.context(job, folder))
        return SUCCESS
    name = " ".join(
        job.choices[group]
        for group in ("task", "backbone", "dataset")
        if group == "task" or job.components.get(group)
    )
    outcome = execute(job, workspace, folder, name, {})
    show_outcome(folder, outcome)
    return VIOLATION if outcome.violation else SUCCESS


def dispatch(composer: Composer, overrides: Sequence[str], *, multirun: bool) -> int:
    """Run one job, or a sweep if the command or its preset asks for one."""
    swept = [override for override in parse(overrides) if override.is_sweep_override()]
    for override in swept:
        if override.key_or_group == "experiment" and multirun:  # one sweep each, so that none loses its own
            others = [text for text in overrides if key_of(text) != "experiment"]
            names = override.sweep_string_iterator()
            return max([dispatch(composer, [f"experiment={name}", *others], multirun=True) for name in names])
    if not multirun and (steering := [o for o in overrides if key_of(o) in ("experiment", "hydra.mode")]):
        multirun = composer.compose(steering)[0].hydra.mode == RunMode.MULTIRUN
    if multirun:
        require((torchrun_rank() is None, "A sweep cannot run under torchrun: start one run at a time."))
        from bodhi_exp.app.sweep import run_sweep

        return run_sweep(composer, overrides).status
    advice = "Add -m to sweep over it, write a list as [a,b], or put text in inner quotes: \"key='a,b'\"."
    require(*((False, f"{override.input_line} has several values. {advice}") for override in swept))
    return _run_once(composer, overrides)


def _run(arguments: Sequence[str]) -> int:
    if "--version" in arguments:
        print(f"bodhi-exp {metadata.version('bodhi-exp')}")
        return SUCCESS
    options = get_args_parser().parse_intermixed_args(arguments)
    if options.help or options.hydra_help or options.cfg or options.info or options.shell_completion:
        register()
        hydra.main(str(CONF), "config", version_base="1.3")(_nothing)()
        return SUCCESS
    replaced = options.config_path or options.config_name or options.experimental_rerun
    require((not replaced, "The main config cannot be replaced: add your own files with --config-dir."))
    composer = Composer(options.config_dir)
    allow_local_imports(composer.config_dir)
    return dispatch(composer, options.overrides, multirun=options.multirun)


def _nothing(config: Any) -> None:
    """Stands in for a job while Hydra prints help or a config."""


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra would otherwise print its errors and exit with status 1
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        console.print("Interrupted. A sweep resumes if you run the same command again.")
        return INTERRUPTED
    except CONFIG_ERRORS as error:
        status, message = MISTAKE, "\n".join(str(error).splitlines()[:8])
    except Exception as error:
        status, message = diagnose(error)
    console.print(f"Error: {message}" if status == MISTAKE and "\n" not in message else f"Error:\n{message}")
    return status


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the run is marked as killed
    gc.set_threshold(100_000)  # collecting while the large libraries load costs seconds
    status = run(sys.argv[1:])
    gc.freeze()  # and so does collecting them at exit
    sys.exit(status)
