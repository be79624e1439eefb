"""The Hydra callback that prepares a run or a sweep for the current command."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from bodhi_exp.app.config.overrides import key_of, within
from bodhi_exp.app.state import CURRENT, Stop
from bodhi_exp.core.progress import warn


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _expand_home(node: DictConfig) -> None:
    """Hydra would make a folder named `~`."""
    if str(node.dir).startswith("~"):
        node.dir = str(Path(node.dir).expanduser())


def _warn_of_other_mode(overrides: Sequence[str], *, sweep: bool) -> None:
    """Hydra passes over a sweep's settings in a single run, and the other way round."""
    keys = [key_of(text) for text in overrides]
    if sweep:
        idle, reason = ["hydra.run.dir"], "a sweep's folder is hydra.sweep.dir"
    else:
        idle = [f"hydra{part}" for part in (".sweep", ".sweeper", "/sweeper", ".launcher", "/launcher")]
        reason = "it is for a sweep, which needs -m"
    folders = {"hydra.run.dir", "hydra.sweep.dir"}  # a script that serves for both modes may give both
    for key in keys:
        if within(key, *idle) and not (key in folders and folders <= set(keys)):
            warn(f"{key} is not used: {reason}.")


class Hooks(Callback):
    """The Hydra callback that prepares a run or a sweep for the current command.

    conf/config.yaml lists it first, so it starts before a user's callbacks and ends after them.
    """

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Warn of sweep settings, start loading MLflow, and see that a refused run leaves no empty folder."""
        (command := CURRENT.get()).started = True
        _warn_of_other_mode(command.overrides, sweep=False)
        if config.get("dry_run") is False and not config.task._target_.startswith("bodhi_exp.app."):
            command.prepare_to_track()
        _expand_home(config.hydra.run)
        if not (folder := Path(config.hydra.run.dir).absolute()).exists():  # Hydra makes it before any check
            command.exits.callback(_remove_if_empty, folder)

    def on_run_end(self, config: DictConfig, **kwargs: Any) -> None:
        """Stop Hydra if the run failed, so that only our message is shown."""
        if CURRENT.get().error:  # before Hydra adds a message of its own
            raise Stop

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Check the sweep's launcher and sweeper, and stop Hydra if they cannot run."""
        (command := CURRENT.get()).started = True
        _warn_of_other_mode(command.overrides, sweep=True)
        command.prepare_to_track()
        try:
            from bodhi_exp.app.sweeps.start import begin_sweep  # imports torch

            _expand_home(config.hydra.sweep)
            begin_sweep(config, command)
        except Exception as error:
            command.error = error
            raise Stop from None
