"""The cells of a grid: composed, checked and fingerprinted before any of them runs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf, flag_override

from bodhi_exp.app.config.job import Job, build_job
from bodhi_exp.app.config.mistakes import compose_leniently
from bodhi_exp.app.config.overrides import expand, key_of, parse, values_of, without_hydra
from bodhi_exp.app.config.usage import complaints
from bodhi_exp.app.failures import JobError, diagnose
from bodhi_exp.app.runner import Workspace, perform
from bodhi_exp.app.sweeps.cells import Cell
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import track, warn

OF_THE_COMMAND = ("force", "workdir", "cache_limit_gb", "dry_run")


@dataclass(frozen=True)
class GridPlan:
    """A grid's cells after each was checked, and what the sound ones have in common.

    Args:
        job: The first sound cell's.
        parameters: The settings that all sound cells use alike.
        identity: Equal for the same command, whatever has become of the data or code.
    """

    cells: Sequence[Cell]
    job: Job
    parameters: Mapping[str, str]
    identity: str


class _Configs:
    """The cells' configs. Composing takes a tenth of a second, so cells that differ only in numbers share one."""

    def __init__(self, master: DictConfig, loader: ConfigLoader, varied: Sequence[str]) -> None:
        self._compose, self._folder = partial(loader.load_sweep_config, master), master.hydra.sweep.dir
        self._varied = {key for key in varied if not loader.get_group_options(key.partition("@")[0])}
        self._made: dict[tuple[str, ...], tuple[Any, dict[str, str]]] = {}
        self._current: tuple[Any, Any, Any] = (None, None, None)

    def _numbers(self, overrides: Sequence[str]) -> dict[str, Any]:
        values = parse([text for text in overrides if key_of(text) in self._varied])
        return {o.key_or_group: o.value() for o in values if isinstance(o.value(), int | float)}

    def composed(self, overrides: Sequence[str]) -> tuple[Any, dict[str, str]]:
        """Return a config of this shape, and the problem with each key that Hydra refuses."""
        numbers = self._numbers(overrides)
        shape = tuple(key_of(text) if key_of(text) in numbers else text for text in overrides)
        if shape not in self._made:
            config, problems = compose_leniently(self._compose, overrides)
            made = config, {key_of(text): problem for text, problem in problems.items()}
            raw: Any = OmegaConf.to_container(config)
            raw["hydra"] = [raw["hydra"]["sweep"], raw["hydra"]["job"]["env_set"]]
            if "override" in str(raw):  # it refers to its own command line
                return made
            self._made[shape] = made
        return self._made[shape]

    @contextmanager
    def as_job(self, number: int, overrides: Sequence[str]) -> Iterator[tuple[DictConfig, str, list[str]]]:
        """Make a cell Hydra's current job. Yield its config, its subfolder and its problems."""
        whole, problems = self.composed(overrides)
        if self._current[0] is not whole:
            HydraConfig.instance().set_config(whole)
            own = without_hydra(whole)
            OmegaConf.copy_cache(whole, own)
            self._current = whole, own, HydraConfig.get()
        _, own, hydra = self._current
        for key, value in self._numbers(overrides).items():
            if key not in problems:
                OmegaConf.update(whole, key, value)
                OmegaConf.update(own, key, value)
        for job in (hydra.job, whole.hydra.job):
            with flag_override(job, "readonly", False):
                job.num, job.id = number, str(number)
        subdir = str(whole.hydra.sweep.subdir)
        with flag_override(hydra.runtime, "readonly", False):
            hydra.runtime.output_dir = f"{self._folder}/{subdir}"
        with env_override(dict(hydra.job.env_set)):
            yield own, subdir, list(problems.values())


def _fitted(
    grid: list[list[str]], configs: _Configs, varied: Sequence[str], given: Sequence[str]
) -> list[list[str]]:
    """In a sweep over a group, give a fixed setting only to the options that have it.

    One that the user has `given`, and that no option has, stays, so that it is reported.
    """
    lacking = [
        {key for key, problem in configs.composed(cell)[1].items() if " is not a setting of " in problem}
        for cell in grid
    ]
    kept = {*varied, *(set.intersection(*lacking) & set(map(key_of, given)))}
    return [
        [o for o in cell if key_of(o) not in lacks - kept] for cell, lacks in zip(grid, lacking, strict=True)
    ]


def plan_grid(
    master: DictConfig,
    loader: ConfigLoader,
    overrides: Sequence[str],
    preset: Mapping[str, Any],
    workspace: Workspace,
) -> GridPlan:
    """Check every cell, and warn of the settings that none uses. Raise if none is sound.

    In a dry run each cell's task makes its own checks too, once for all seeds.
    """
    grid = expand(overrides, preset, loader)
    known = {text: values_of([text]) for text in {text for cell in grid for text in cell}}
    values = [{key: value for text in cell for key, value in known[text].items()} for cell in grid]
    varied = [key for key in values[0] if len({cell[key] for cell in values}) > 1]
    require(
        *(
            (key not in varied, f"{key} cannot vary within a sweep.")
            for key in ("workdir", "dry_run", "force")
        )
    )

    configs, outer = _Configs(master, loader, varied), HydraConfig.instance().cfg
    cells, usages, given, first, shared = [], [], dict[str, None](), None, None
    rehearsed = set[str]()
    for number, cell in enumerate(track(_fitted(grid, configs, varied, overrides), "Checking the cells")):
        own = {key: values[number][key] for key in varied}
        planned = Cell(number, cell, own, f"failed-{digest(own)[:8]}", subdir=f"cell{number:03}")
        try:
            with configs.as_job(number, cell) as (config, subdir, problems):
                planned = replace(planned, subdir=subdir)
                job = build_job(config, workspace.built, problems, judge=False)
                setting = digest({key: value for key, value in own.items() if key != "seed"})
                if job.settings.dry_run and setting not in rehearsed:
                    perform(job, workspace.context(job, Path(master.hydra.sweep.dir).resolve()))
                    rehearsed.add(setting)
                cells.append(
                    replace(planned, key=f"{job.key}-{digest(own)[:8]}", settings_key=job.settings_key)
                )
        except Exception as error:
            cells.append(replace(planned, failure=diagnose(error)))
            continue
        usages.append(job.usage)
        given |= dict.fromkeys(job.given)
        first, parameters = first or job, job.parameters()
        shared = parameters if shared is None else dict(shared.items() & parameters.items())
    HydraConfig.instance().cfg = outer
    if first is None or shared is None:
        raise JobError(*next(cell.failure for cell in cells if cell.failure))
    errors, warnings = complaints(list(given), usages, varied)
    folder, most = Counter(cell.subdir for cell in cells).most_common(1)[0]
    problem = f"hydra.sweep.subdir gives {folder or 'no name'} to {most} cells: add ${{hydra.job.num}} to it."
    require(*((False, error) for error in errors), (most == 1 and folder.strip("./"), problem))
    for message in warnings:
        warn(message)
    commands = [sorted(item for item in cell.items() if item[0] not in OF_THE_COMMAND) for cell in values]
    return GridPlan(cells, first, shared, digest(commands))
