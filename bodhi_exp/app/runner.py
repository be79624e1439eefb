"""Running one job, and recording how it really ended."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from bodhi_exp.app.builder import parameters
from bodhi_exp.app.failures import diagnose
from bodhi_exp.app.job import Job, build_job, versions
from bodhi_exp.app.output import write_config, write_outcome
from bodhi_exp.app.store import Store, open_store
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.files import WORKDIR_MARK, write_text
from bodhi_exp.reporting.folder import plain_metrics
from bodhi_exp.tasks.base import Context, Outcome


@dataclass
class Workspace:
    """What the runs of one command share within a process: components, their models, and the cache."""

    invocation: str
    built: dict[str, Any] = field(default_factory=dict)
    caches: dict[tuple[Path, float], Cache] = field(default_factory=dict)

    def job(self, config: DictConfig, hydra: Any, problems: Sequence[str] = ()) -> Job:
        """Build the job of a composed config, given its `hydra` node."""
        chosen: Any = OmegaConf.to_container(hydra.runtime.choices)
        choices = {group: option for group, option in chosen.items() if option and not set(group) & set("/@")}
        return build_job(
            OmegaConf.masked_copy(config, [str(k) for k in config if k != "hydra"]),
            choices,
            problems,
            self.built,
        )

    def store(self, workdir: Path) -> Store:
        return open_store(workdir, self.invocation)

    def context(self, job: Job, folder: Path) -> Context:
        job.workdir.mkdir(parents=True, exist_ok=True)
        (job.workdir / WORKDIR_MARK).touch()
        place = job.workdir / "cache", job.settings.cache_limit_gb
        cache = self.caches.setdefault(place, Cache(*place))
        return Context(
            folder, cache, choose_device(job.settings.device), job.settings.seed, job.settings.dry_run
        )


@contextmanager
def recorded(store: Store, run: str, folder: Path) -> Iterator[None]:
    """Give an MLflow run its true end status, and its cause if it fails."""
    try:
        yield
    except KeyboardInterrupt:
        store.end(run, "KILLED")
        raise
    except BaseException as error:
        message = diagnose(error)[1]
        with suppress(Exception):  # a full disk must not hide the first error
            store.log(run, tags={"error": message[-2000:]})
            store.end(run, "FAILED")
            write_text(folder / "error.txt", message + "\n")
        raise
    store.end(run, "FINISHED")


def _log(store: Store, run: str, outcome: Outcome) -> None:
    metrics = plain_metrics(outcome.metrics)
    points = [(name, float(value), 0) for name, value in metrics.items() if isinstance(value, int | float)]
    for name, values in outcome.series.items():
        # The slash tells a curve from an overall figure.
        key = name if "/" in name else f"series/{name}"
        points += [(key, float(value), step) for step, value in enumerate(values) if math.isfinite(value)]
    words = {name: value for name, value in metrics.items() if isinstance(value, str)}
    store.log(
        run,
        points,
        {
            **words,
            "bodhi.headline": ",".join(outcome.headline),
            "bodhi.violation": str(int(outcome.violation)),
        },
    )


def perform(job: Job, context: Context) -> Outcome:
    given = {"context": context} if "context" in parameters(job.task.func) else {}
    outcome: Outcome = job.task(**given, **job.components)
    return outcome


def _perform(job: Job, context: Context) -> tuple[Outcome, list[Path]]:
    outcome = perform(job, context)
    return outcome, [write_config(context.folder, job.config), *write_outcome(context.folder, outcome)]


def execute(job: Job, workspace: Workspace, folder: Path, name: str, tags: Mapping[str, str]) -> Outcome:
    context = workspace.context(job, folder)
    if not job.tracked:
        return _perform(job, context)[0]
    provenance = {
        **{f"fingerprint.{part}": value for part, value in job.fingerprints.items()},
        **{f"version.{library}": version for library, version in versions().items()},
        "device": str(context.device),
        "folder": str(folder),
    }
    store = workspace.store(job.workdir)
    run = store.start(name, {**provenance, **tags}, job.parameters())
    with recorded(store, run, folder):
        (folder / "error.txt").unlink(missing_ok=True)
        write_config(folder, job.config)  # there even if the task fails
        outcome, shareable = _perform(job, context)
        _log(store, run, outcome)
        store.attach(run, [*shareable, *([folder / "report.html"] if job.settings.log_full_report else [])])
    return outcome
