"""What every sweep needs as it starts, and the parent run for a sweeper that is not ours."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf

from bodhi_exp.app.command import Command
from bodhi_exp.app.config.builder import Builder
from bodhi_exp.app.config.job import is_grid, workdir_of
from bodhi_exp.app.config.overrides import key_of, parse, show
from bodhi_exp.app.config.paths import shareable
from bodhi_exp.app.config.schema import Summary
from bodhi_exp.app.config.sources import read_config
from bodhi_exp.app.runner import workspace_of
from bodhi_exp.app.sweeps.parent import SWEEPERS_FILES, Parent, sweep_lock
from bodhi_exp.app.sweeps.plan import OF_THE_COMMAND
from bodhi_exp.app.sweeps.workers import outliving_submitit_jobs
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import digest
from bodhi_exp.core.torchrun import torchrun_rank


def _with_best(options: Summary, objective: Any, folder: Path) -> Summary:
    """Lead the summary with the objective, and with the best trial if the sweeper names one."""
    names = [objective] if isinstance(objective, str) else list(objective or ())
    options = replace(options, metrics=list(dict.fromkeys([*names, *options.metrics])))
    results = folder / "optimization_results.yaml"
    found = read_config(results) if results.is_file() else {}
    if "best_params" not in found:
        return options
    best = " ".join(f"{key}={shareable(key, show(value))}" for key, value in found["best_params"].items())
    note = (
        f"The best trial has {best}, with {names[0]} {found['best_value']:.4g}. It was chosen on these data and this "
        "seed, so measure it again on others before you report it."
    )
    return replace(options, note=" ".join(filter(None, [options.note, note])))


@contextmanager
def _parent_run(config: DictConfig, command: Command, folder: Path) -> Iterator[None]:
    """Hold a parent run open while the sweeper chooses and launches its trials."""
    hydra, builder = config.hydra, Builder({}, {}, {})
    node: Any = OmegaConf.to_container(config.get("summary", OmegaConf.create()), resolve=True)
    options = builder.call("summary", Summary, node)
    require((not builder.problems, "\n".join(builder.problems)))
    given = [text for text in command.overrides if key_of(text) not in (*OF_THE_COMMAND, "hydra.sweep.dir")]
    identity, workdir = digest(sorted(given)), workdir_of(config.workdir, Path(hydra.runtime.cwd))
    parsed = [one for one in parse(command.overrides) if not one.is_hydra_override()]
    fixed = [key_of(one.input_line or "") for one in parsed if not one.is_sweep_override()]
    name = hydra.runtime.choices.get("experiment") or f"{hydra.runtime.choices['hydra/sweeper']} sweep"
    connection = workspace_of(command.id).connection(workdir).open()
    with sweep_lock(workdir, identity):
        earlier = None if config.force else Parent.resumable(connection, identity, None)
        parent = earlier or Parent.new(folder, connection, name, identity, {})
        with parent.running(config, command, hydra.sweeper.get("n_jobs") or 10**6, fixed=fixed):
            failure = None
            try:
                yield
            except Exception as error:  # it may stop at a failed trial; the others still get a summary
                failure = error
            if cells := [one.cell for one in parent.attempts().values() if one.command == command.id]:
                parent.describe(cells, _with_best(options, config.objective, parent.folder))
                parent.conclude(cells, command)
            if failure:
                raise failure


@contextmanager
def sweeping(config: DictConfig, command: Command, folder: Path) -> Iterator[None]:
    """Check a sweep's launcher and sweeper, and hold what it needs while Hydra runs it."""
    hydra = config.hydra
    optimises = not is_grid(hydra) and not hydra.sweeper._target_.endswith("BasicSweeper")
    require(
        (torchrun_rank() is None, "A sweep cannot run under torchrun: start one run at a time."),
        (
            not optimises or config.objective is not None,
            "This sweeper needs a metric to optimise: add objective=NAME, with a name from metrics.json.",
        ),
        (
            not optimises or not config.dry_run,
            "A dry run gives this sweeper nothing to optimise: try one trial's settings without -m.",
        ),
        (
            is_grid(hydra) or not config.dry_run or not (folder / SWEEPERS_FILES[0]).exists(),
            f"This sweeper's dry run would replace {SWEEPERS_FILES[0]}: choose another hydra.sweep.dir.",
        ),
    )
    of_store = {name: hydra.job.env_set[name] for name in hydra.job.env_set if name.startswith("MLFLOW_")}
    with ExitStack() as stack:
        stack.callback(workspace_of.cache_clear)
        stack.enter_context(env_override(of_store))  # the parent run must lie beside its jobs'
        if "submitit" in hydra.launcher._target_:
            stack.enter_context(outliving_submitit_jobs())
        if not is_grid(hydra) and not config.dry_run:
            stack.enter_context(_parent_run(config, command, folder))
        yield
