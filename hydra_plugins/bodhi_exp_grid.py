"""bodhi-exp's default sweeper. Hydra takes plugins only from this package, and imports it in every app."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import DictConfig


class GridSweeper(Sweeper):
    """Takes the settings of Hydra's basic sweeper. `bodhi_exp.app.sweeps.grid` does the work."""

    def __init__(self, max_batch_size: int | None = None, params: Mapping[str, Any] | None = None) -> None:
        """The settings are read from the config, where they stand under `hydra.sweeper`."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        """Keep what Hydra hands to a sweeper before the sweep starts."""
        self.hydra_context, self.config, self._task_function = hydra_context, config, task_function

    def sweep(self, arguments: list[str]) -> Any:
        """Run the unfinished cells of the grid that the overrides and the preset span."""
        from bodhi_exp.app.sweeps.grid import run_grid

        assert self.hydra_context and self.config
        launcher = partial(
            Plugins.instance().instantiate_launcher, self.hydra_context, self._task_function, self.config
        )
        return [
            run_grid(self._task_function.command, self.config, self.hydra_context.config_loader, launcher)
        ]
