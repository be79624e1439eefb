"""The MLflow store: an SQLite file in the work directory, or the user's MLFLOW_TRACKING_URI."""

import logging
import os
import re
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import psutil
from filelock import FileLock

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import atomic

FORMAT = "1"
EXPERIMENT = "bodhi-exp"
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # the default waits four minutes for a server that is down
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}


def _sqlite_uri(path: Path) -> str:
    return "sqlite:///" + path.as_posix().replace("%", "%25").replace("?", "%3F")


def tracking_uri(workdir: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(workdir / "mlflow.db")


def _create_database(path: Path, artifacts: Path) -> None:
    """Migrate under a lock and a temporary name: a half-made or contested store does not recover."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        with atomic(path) as temporary:
            SqlAlchemyStore(_sqlite_uri(temporary), artifacts.as_uri()).engine.dispose()


def _process_mark(pid: int) -> str:
    return f"{pid}:{psutil.Process(pid).create_time() - psutil.boot_time():.0f}"  # ids are reused


def _is_alive(mark: str) -> bool:
    try:
        pid, _, started = mark.partition(":")
        same = abs(int(_process_mark(int(pid)).partition(":")[2]) - int(started)) <= 2
        return same and psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError):
        return False


def safe_key(name: str) -> str:
    """One key with a character that MLflow refuses would lose its whole batch."""
    return re.sub(r"[^\w\-. /]|\.\.|^[./]|/$|(?<=/)[./]", "_", name)[:250]


class Store:
    def __init__(self, uri: str, workdir: Path) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient  # takes two seconds

        logging.getLogger("alembic").setLevel(logging.WARNING)
        self.uri = uri
        workdir.mkdir(parents=True, exist_ok=True)
        served = uri.startswith(("http", "databricks"))
        try:
            if uri.startswith("sqlite:///"):
                _create_database(
                    Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])), workdir / "artifacts"
                )
            with FileLock(workdir / ".experiment.lock"):
                self.client = MlflowClient(uri)
                self.experiment = self._experiment(None if served else (workdir / "artifacts").as_uri())
        except (InputError, OSError):
            raise
        except Exception as error:  # MLflow passes on its drivers' own errors
            cause = re.sub(r"//[^/\s]*@", "//", f"{uri}: {str(error).splitlines()[0][:200]}")  # no passwords
            raise InputError(
                f"Cannot open the MLflow store {cause}\nCheck MLFLOW_TRACKING_URI and workdir."
            ) from None
        for run in self.search(
            f"attributes.status = 'RUNNING' and tags.`bodhi.host` = '{socket.gethostname()}'"
        ):
            if not _is_alive(run.data.tags.get("bodhi.process", "")):
                self.end(run.info.run_id, "KILLED")

    def _experiment(self, artifacts: str | None) -> str:
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
        if (found := self.client.get_experiment_by_name(name)) is None:
            try:
                kind = {"mlflow.experimentKind": "custom_model_development"}  # opens on runs, not on traces
                return str(self.client.create_experiment(name, artifacts, kind))
            except MlflowException:
                if (found := self.client.get_experiment_by_name(name)) is None:  # else another host was first
                    raise
        if found.lifecycle_stage != "active":
            raise InputError(
                f"The MLflow experiment {name} was deleted: restore it, or set MLFLOW_EXPERIMENT_NAME."
            )
        return str(found.experiment_id)

    def search(self, condition: str) -> list[Any]:
        """Return every matching run, newest first."""
        runs, token = [], None
        while True:
            page = self.client.search_runs([self.experiment], condition, max_results=1000, page_token=token)
            runs += page
            if not (token := page.token):
                return runs

    def children(self, parent: str) -> list[Any]:
        return self.search(f"tags.`mlflow.parentRunId` = '{parent}'")

    def _ownership(self) -> dict[str, str]:
        return {
            "bodhi.format": FORMAT,
            "bodhi.host": socket.gethostname(),
            "bodhi.process": _process_mark(os.getpid()),
        }

    def start(self, name: str, tags: Mapping[str, str], parameters: Mapping[str, str]) -> str:
        from mlflow.entities import Param

        tags = {safe_key(key): value[:5000] for key, value in {**tags, **self._ownership()}.items()}
        run = str(self.client.create_run(self.experiment, tags=tags, run_name=name[:250]).info.run_id)
        self.client.log_batch(
            run, params=[Param(safe_key(key), value[:6000]) for key, value in parameters.items()]
        )
        return run

    def reopen(self, run: str, tags: Mapping[str, str]) -> None:
        self.log(run, tags={**tags, **self._ownership()})
        self.client.update_run(run, status="RUNNING")

    def log(
        self, run: str, metrics: Iterable[tuple[str, float, int]] = (), tags: Mapping[str, str] | None = None
    ) -> None:
        """Log (name, value, step) triples and tags, in as few requests as possible."""
        from mlflow.entities import Metric, RunTag

        now = int(time.time() * 1000)
        self.client.log_batch(
            run,
            metrics=[Metric(safe_key(name), value, now, step) for name, value, step in metrics],
            tags=[RunTag(safe_key(name), value[:5000]) for name, value in (tags or {}).items()],
        )

    def attach(self, run: str, files: Sequence[Path]) -> None:
        for file in files:
            self.client.log_artifact(run, str(file))

    def end(self, run: str, status: str) -> None:
        self.client.set_terminated(run, status)


@cache
def _open(uri: str, workdir: Path, invocation: str) -> Store:
    return Store(uri, workdir)


def open_store(workdir: Path, invocation: str = "") -> Store:
    """Return the store, opened once per process and command."""
    return _open(tracking_uri(workdir), workdir, invocation)
