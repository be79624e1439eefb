"""The cells of a sweep: composed, checked and fingerprinted before any of them runs."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from omegaconf import DictConfig

from bodhi_exp.app.composer import Composer, expand, key_of, parse
from bodhi_exp.app.failures import MISTAKE, diagnose
from bodhi_exp.app.job import Job, show
from bodhi_exp.app.runner import Workspace
from bodhi_exp.app.workers import Cell
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import track

_STEERING = ("experiment", "size")  # these decide what a preset sweeps over
_NOT_IDENTITY = ("force", "workdir", "cache_limit_gb")


@dataclass(frozen=True)
class SweepPlan:
    """
    Args:
        config: The first sound cell's, for the launcher and the sweep's own settings.
        job: That cell's job.
        identity: Equal for the same command, whatever has become of the data or code.
    """

    cells: Sequence[Cell]
    configs: Sequence[DictConfig]
    config: DictConfig
    job: Job
    workspace: Workspace
    identity: str

    @property
    def content(self) -> str:
        return digest(sorted(cell.key for cell in self.cells))

    @property
    def new_folder(self) -> Path:
        return Path(self.config.hydra.sweep.dir).expanduser().resolve()


def _values(overrides: Sequence[str]) -> dict[str, str]:
    return {override.key_or_group: show(override.value()) for override in parse(overrides)}


def _fitted(
    composer: Composer, grid: list[list[str]], varied: Sequence[str], given: Sequence[str]
) -> list[list[str]]:
    """In a sweep over a group, give a fixed setting only to the options that have it.

    One that the user has `given`, and that no option has, stays, so that it is reported.
    """

    @cache
    def lacks(choice: str, setting: str) -> bool:
        steering = [
            o for o in grid[0] if key_of(o) in (*_STEERING, "task", "attack") and key_of(o) != key_of(choice)
        ]
        problems = composer.compose([*steering, choice, setting])[1]
        return any(problem.startswith(f"{key_of(setting)} is not a setting of") for problem in problems)

    def fits(cell: Sequence[str], setting: str) -> bool:
        group = key_of(setting).partition(".")[0]
        if key_of(setting) in (*varied, group) or group not in map(key_of, cell):
            return True
        own, *others = (o for overrides in (cell, *grid) for o in overrides if key_of(o) == group)
        return not lacks(own, setting) or (
            setting in given and all(lacks(choice, setting) for choice in others)
        )

    return [[override for override in cell if fits(cell, override)] for cell in grid]


def plan_sweep(composer: Composer, overrides: Sequence[str]) -> SweepPlan:
    steering, problems = composer.compose(
        [o for o in overrides if key_of(o) in _STEERING or key_of(o).startswith("hydra")]
    )
    require((not problems, "\n".join(problems)))
    basic = steering.hydra.sweeper._target_.endswith("BasicSweeper")
    require((basic, "Only Hydra's basic sweeper is supported: list the values to try, such as K=2,4,8."))
    preset = dict(steering.hydra.sweeper.params or {})
    grid = expand(overrides, preset)
    # A preset's limit on images does not bind a data set that has none, such as the synthetic one.
    if "dataset.limit" in preset and any(
        p.startswith("dataset.limit is not") for p in composer.compose(grid[0])[1]
    ):
        del preset["dataset.limit"]
        grid = expand(overrides, preset)
    values = [_values(cell) for cell in grid]
    varied = [key for key in values[0] if len({cell[key] for cell in values}) > 1]
    require(
        *(
            (key not in ("workdir", "dry_run", "force"), f"{key} cannot vary within a sweep.")
            for key in varied
        )
    )

    workspace = Workspace(uuid.uuid4().hex)
    cells, configs, sound = [], [], None
    for number, cell in enumerate(track(_fitted(composer, grid, varied, overrides), "Checking the cells")):
        config, problems = composer.compose(cell)
        configs.append(config)
        own, failure = {key: values[number][key] for key in varied}, None
        try:
            job = workspace.job(config, config.hydra, problems)
            key, sound = job.key, sound or (config, job)
        except Exception as error:
            key, failure = "failed", diagnose(error)
        cells.append(Cell(number, cell, own, f"{key}-{digest(own)[:8]}", failure))
    if sound is None:
        status, message = cells[0].failure or (MISTAKE, "")
        raise InputError(message) if status == MISTAKE else RuntimeError(message)
    commands = sorted(
        sorted(
            item for item in cell.items() if item[0] not in _NOT_IDENTITY and not item[0].startswith("hydra")
        )
        for cell in values
    )
    return SweepPlan(cells, configs, *sound, workspace, digest(commands))
