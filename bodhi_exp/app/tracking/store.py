"""The MLflow store: an SQLite file in the work directory, or the user's MLFLOW_TRACKING_URI."""

import logging
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock

from bodhi_exp.app.tracking.record import RunRecord, is_alive, milliseconds
from bodhi_exp.app.tracking.relocation import redirect, relocate
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import atomic, remove_partial_files
from bodhi_exp.reporting.folder import ROWS_FILE, read_rows, whole_rows

FORMAT = "1"
EXPERIMENT = "bodhi-exp"
TEXTS = ("verdict", "conclusion", "model")  # results that MLflow holds as tags
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # opens on runs, not on traces
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # The defaults wait a quarter of an hour for a server that has frozen.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}


class StoreError(InputError):
    """The store cannot be opened."""

    timed_out = False

    @classmethod
    def of(cls, uri: str, cause: Exception) -> "StoreError":
        """Return the error for a store that failed to open, with advice and without any password."""
        advice = "Check MLFLOW_TRACKING_URI and workdir."
        error = cls(f"Cannot open the MLflow store {cls.describe(uri)}: {cls.describe(cause)}\n{advice}")
        error.timed_out = bool(re.search("timed out|timeout", str(cause), re.IGNORECASE))
        return error

    @staticmethod
    def describe(cause: object) -> str:
        """Return the start of a message, without the password of any address in it."""
        return re.sub(r"//[^/\s]*@", "//", str(cause).partition("\n")[0])[:200]


def _sqlite_uri(path: Path) -> str:
    return "sqlite:///" + path.as_posix().replace("%", "%25").replace("?", "%3F")


def local_uri(workdir: Path) -> str:
    """Return the address of the SQLite store in a work directory."""
    return _sqlite_uri(workdir / "mlflow.db")


def tracking_uri(workdir: Path) -> str:
    """Return the address to log to: MLFLOW_TRACKING_URI if it is set, or else the local store's."""
    return os.environ.get("MLFLOW_TRACKING_URI") or local_uri(workdir)


def _sqlite_file(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///"):
        return None
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])).absolute()


def _artifact_folder(uri: str, workdir: Path) -> str | None:
    """Return where this user's files go, or None if the store keeps files itself. A database keeps none.

    Whoever shares an SQLite file shares its folder too. Any other database's users may have no disk in common.
    """
    if not uri.startswith(_DATABASES):
        return None
    if database := _sqlite_file(uri):
        beside = database.parent / "artifacts"
        if os.access(beside if beside.exists() else beside.parent, os.W_OK):
            return beside.as_uri()
    return (workdir / "artifacts").as_uri()


def _create_database(path: Path, artifacts: Path) -> None:
    """Migrate under a lock and a temporary name: a half-made or contested store does not recover."""
    if path.exists():  # the lock may be another user's
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        remove_partial_files(path.parent.glob(f".{path.name}.*"))
        with atomic(path) as temporary:
            SqlAlchemyStore(_sqlite_uri(temporary), artifacts.as_uri()).engine.dispose()


def _check_name(uri: str, name: str) -> None:
    """No path is chosen for the user, since one such as /Shared would show the runs to the whole workspace."""
    if uri.startswith("databricks") and not name.startswith("/"):
        problem = f"Databricks names an experiment by its path in the workspace, and '{name}' is not one"
        raise InputError(f"{problem}: set MLFLOW_EXPERIMENT_NAME=/Users/YOUR_LOGIN/{name}.")


def safe_key(name: str) -> str:
    """Return a name that MLflow accepts. One key that it refuses would lose its whole batch."""
    return re.sub(r"[^\w\-. /]|\.\.|^[./]|/$|(?<=/)[./]", "_", name)[:250]


class Store:
    """An open MLflow store, and our experiment in it.

    Opening it makes the experiment and marks this host's dead runs as killed, unless it is opened only to `look`.
    """

    def __init__(self, uri: str, workdir: Path, *, look: bool = False) -> None:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT)
        _check_name(uri, name)
        for variable, value in _ENVIRONMENT.items():
            os.environ.setdefault(variable, value)
        from mlflow import MlflowClient  # takes two seconds

        logging.getLogger("alembic").setLevel(logging.WARNING)
        self.uri = uri
        self._tags: dict[str, dict[str, str]] = {}  # what each run is known to have
        self._described: set[str] = set()
        self.experiment, self._own_artifacts = "", None
        workdir.mkdir(parents=True, exist_ok=True)
        try:
            if database := _sqlite_file(uri):
                _create_database(database, database.parent / "artifacts")
            artifacts = _artifact_folder(uri, workdir)
            with FileLock(workdir / ".experiment.lock"):
                if uri == local_uri(workdir):
                    relocate(workdir)
                self.client = MlflowClient(uri)
                if look and self.client.get_experiment_by_name(name) is None:
                    return
                experiment = self._experiment(name, artifacts)
            self.experiment = str(experiment.experiment_id)
            # An experiment has one place for files, and we gave it that of whoever came first.
            place = experiment.artifact_location
            chosen_by_us = (
                re.fullmatch("file:.*/artifacts", place) and _KIND.items() <= experiment.tags.items()
            )
            self._own_artifacts = artifacts if chosen_by_us and place != artifacts else None
            if not look:
                self._mark_dead_runs()
        except (InputError, OSError):
            raise
        except Exception as error:  # MLflow passes on its drivers' own errors
            raise StoreError.of(uri, error) from None

    @classmethod
    def of(cls, workdir: str | Path, *, look: bool = False) -> "Store":
        """Open the store to which a work directory's runs are logged."""
        return cls(tracking_uri(Path(workdir)), Path(workdir), look=look)

    def _mark_dead_runs(self) -> None:
        for run in self.search(
            f"attributes.status = 'RUNNING' and tags.`bodhi.host` = '{socket.gethostname()}'"
        ):
            if not is_alive(run.data.tags.get("bodhi.process", "")):
                self.mark_killed(run.info.run_id)

    def _experiment(self, name: str, artifacts: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        if (found := self.client.get_experiment_by_name(name)) is None:
            try:
                return self.client.get_experiment(self.client.create_experiment(name, artifacts, _KIND))
            except MlflowException:
                if (found := self.client.get_experiment_by_name(name)) is None:  # else another host was first
                    raise
        if found.lifecycle_stage != "active":
            raise InputError(
                f"The MLflow experiment {name} was deleted: restore it, or set MLFLOW_EXPERIMENT_NAME."
            )
        return found

    def search(self, condition: str, *, deleted_too: bool = False) -> list[Any]:
        """Return every matching run, newest first."""
        from mlflow.entities import ViewType

        if not self.experiment:
            return []
        runs, token, view = [], None, ViewType.ALL if deleted_too else ViewType.ACTIVE_ONLY
        while True:
            page = self.client.search_runs(
                [self.experiment], condition, view, max_results=1000, page_token=token
            )
            runs += page
            if not (token := page.token):
                return runs

    def children(self, parent: str) -> list[Any]:
        """Return the runs of a sweep's cells or of a comparison's rows, newest first, given their parent's id."""
        return self.search(f"tags.`mlflow.parentRunId` = '{parent}'")

    def child_statuses(self, parent: str) -> dict[str, str]:
        """Return the status of each of a sweep's runs, by id, as `status` does."""
        runs = self.search(f"tags.`mlflow.parentRunId` = '{parent}'", deleted_too=True)
        return {run.info.run_id: _status(run.info) for run in runs}

    def status(self, run: str) -> str | None:
        """Return a run's status, or "DELETED"; None if this store has no such run."""
        from mlflow.exceptions import MlflowException

        try:
            info = self.client.get_run(run).info
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return _status(info)

    def tag(self, run: str, tags: Mapping[str, str]) -> None:
        """Set tags on a run, with their names and lengths made acceptable to MLflow."""
        from mlflow.entities import RunTag

        self.client.log_batch(run, tags=[RunTag(name, value) for name, value in _safe(tags, 5000).items()])

    def attach(self, run: str, file: Path) -> None:
        """Upload a file as an artifact of a run."""
        self.client.log_artifact(run, str(file))

    def mark_killed(self, run: str) -> None:
        """End a run with the status KILLED."""
        self.client.set_terminated(run, "KILLED")

    def supersede(self, run: str, *, itself: bool) -> None:
        """Mark the rows of a cell's run that no longer counts, and that run `itself`."""
        for row in self.children(run):
            self.tag(row.info.run_id, {"superseded": "true"})
        if itself:
            self.tag(run, {"superseded": "true"})

    def send(self, record: RunRecord, folder: Path) -> None:
        """Bring a record's run up to date, in as few requests as possible. Its status goes last."""
        from mlflow.entities import Metric, Param, RunTag

        tags = _safe({**record.tags, "bodhi.format": FORMAT, "bodhi.record": record.id}, 5000)
        is_new = record.run_id is None
        if is_new:  # a kill may have come between making its run and storing the id
            for made in self.search(f"tags.`bodhi.record` = '{record.id}'"):
                record.run_id, record.sent = str(made.info.run_id), {}
        if record.run_id is None:
            created = self.client.create_run(self.experiment, record.started, tags, record.name[:250])
            record.run_id, record.sent = str(created.info.run_id), {}
            self._tags[record.run_id] = tags
        elif record.status == "RUNNING" and record.run_id not in self._tags:
            self.client.update_run(record.run_id, status="RUNNING")
        run, now = record.run_id, milliseconds()
        if self._own_artifacts and is_new:
            redirect(self.uri, run, self._own_artifacts)
        if record.note:
            tags = tags | {"mlflow.note.content": record.note.replace("=RUN)", f"={run})")[:5000]}
        points = [
            Metric(safe_key(name), value, now, step)
            for name, values in record.series.items()
            for step, value in enumerate(values)
            if value is not None and step >= record.sent.get(name, 0)
        ]
        points += [
            Metric(safe_key(name), value, record.ended or now, 0) for name, value in record.metrics.items()
        ]
        parameters = {} if run in self._described else _safe(record.parameters, 6000)
        self.client.log_batch(
            run,
            points,
            [Param(name, value) for name, value in parameters.items()],
            [RunTag(name, value) for name, value in tags.items() - self._tags.get(run, {}).items()],
        )
        record.sent = {name: len(values) for name, values in record.series.items()}
        self._tags[run] = tags
        self._described.add(run)
        if record.status != "RUNNING":
            for name in record.attachments:
                if (folder / name).is_file():
                    self.attach(run, folder / name)
            if record.status == "FINISHED" and ROWS_FILE in record.files:
                record.row_runs = self._send_rows(record, run, folder)
            self.client.set_terminated(run, record.status, record.ended)

    def _send_rows(self, record: RunRecord, parent: str, folder: Path) -> list[str]:
        """Give each row of a comparison one nested run, and return their ids. It completes an earlier attempt."""
        from mlflow.entities import Metric, Param, RunTag

        rows, runs = read_rows(folder), []
        texts = {name: record.tags[name] for name in TEXTS if name in record.tags}
        made = self.search(f"tags.`mlflow.parentRunId` = '{parent}'", deleted_too=True)
        # With the host and the process, a row that a kill interrupts does not stay RUNNING.
        tags = {name: value for name, value in record.tags.items() if name in ("bodhi.host", "bodhi.process")}
        tags |= {"mlflow.parentRunId": parent, "bodhi.format": FORMAT, "bodhi.kind": "row"}
        for number, whole in enumerate(whole_rows(rows, record.parameters, {**texts, **record.metrics})):
            info = self._one_of([run.info for run in made if run.data.tags.get("bodhi.row") == str(number)])
            if info is None:
                name = rows[number].name if record.parent is None else f"{rows[number].name} ({record.name})"
                own = tags | {"bodhi.row": str(number)}
                info = self.client.create_run(self.experiment, record.started, own, name[:250]).info
            runs.append(str(info.run_id))
            if _status(info) in ("FINISHED", "DELETED"):
                continue
            numbers = {k: v for k, v in whole.metrics.items() if isinstance(v, int | float)}
            words = {k: v for k, v in whole.metrics.items() if isinstance(v, str) and v}
            # The rows of a sweep's cells are compared too.
            words["bodhi.comparison"] = record.parent or record.id
            settings = {k: str(v) for k, v in whole.settings.items()}
            self.client.log_batch(
                info.run_id,
                [Metric(safe_key(k), v, record.ended or record.started, 0) for k, v in numbers.items()],
                [Param(k, v) for k, v in _safe(settings, 6000).items()],
                [RunTag(k, v) for k, v in _safe(words, 5000).items()],
            )
            self.client.set_terminated(info.run_id, "FINISHED", record.ended)
        return runs

    def _one_of(self, made: list[Any]) -> Any:
        """Return the best of the runs that were made for one row, or None, and delete the others.

        A server that was frozen may have carried out both a request and its repetition.
        """
        made = sorted(made, key=lambda info: (info.status != "FINISHED", info.lifecycle_stage != "active"))
        for surplus in made[1:]:
            if surplus.lifecycle_stage == "active":
                self.client.delete_run(surplus.run_id)
        return made[0] if made else None

    def catch_up(self, record: RunRecord, folder: Path, known: str | None = None) -> bool:
        """Send a record if this store lacks it or its end, and tell whether it did. `known` is its status here."""
        status = known or (record.run_id and self.status(record.run_id))
        if status in (record.status, "DELETED"):
            return False
        record.run_id = record.run_id if status else None
        try:
            self.send(record, folder)
        finally:
            record.write(folder)
        return True


def _status(info: Any) -> str:
    return str(info.status) if info.lifecycle_stage == "active" else "DELETED"


def _safe(values: Mapping[str, str], length: int) -> dict[str, str]:
    return {safe_key(name): value[:length] for name, value in values.items()}
