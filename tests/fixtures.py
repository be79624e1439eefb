import gc
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from hypothesis import settings

from bodhi_exp.app.config import reads
from bodhi_exp.app.config.job import build_job
from bodhi_exp.app.config.mistakes import composing
from bodhi_exp.app.config.overrides import without_hydra
from bodhi_exp.app.config.sources import register
from bodhi_exp.app.main import _own_options, run
from bodhi_exp.app.output import show_outcome
from bodhi_exp.app.runner import Workspace, run_tracked
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import Store, tracking_uri
from bodhi_exp.app.tracking.tracker import Tracker
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.progress import warn_once
from tests import shortcuts, small_models
from tests.docs.metric_names import assert_described
from tests.training.small import questions
from tests.vlm.tiny import tiny_folder

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("MLFLOW_EXPERIMENT_NAME", None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
shortcuts.take()


def pytest_collection_modifyitems(items):
    """The tests that fork programs go first, and so to one worker: each worker's fork server takes ten seconds."""
    items.sort(key=lambda item: not hasattr(item.module, "finish"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through the libraries again


def pytest_sessionfinish():
    gc.freeze()  # or collecting the libraries at exit takes seconds


def pytest_runtest_teardown():
    for kind in reads._WATCHED:  # or a command's watch for unread settings would slow down every later test
        kind.__getattribute__ = object.__getattribute__


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def tmp_path(tmp_path):
    """pytest uses a passed test's path again, but MLflow would still be connected to the store that was there."""
    return Path(tempfile.mkdtemp(dir=tmp_path))


@pytest.fixture(scope="session")
def real_data():
    if not (folder := Path(os.environ.get("BODHI_TEST_DATA", "absent"))).is_dir():
        pytest.skip("BODHI_TEST_DATA does not hold the real samples")
    return folder.resolve()


@pytest.fixture(scope="session")
def real_weights():
    """Return a function that skips the test if a model is neither cached nor served.

    It asks the Hub's own client, so that a fault in our loading still fails the test.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def require(name):
        try:
            hf_hub_download(name, "config.json")
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            pytest.skip(f"the Hub does not serve {name} ({type(error).__name__})")

    return require


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Return a function from a kind of model to a folder with a small random one."""
    root = tmp_path_factory.mktemp("models")

    def folder(kind):
        if not (root / kind).exists():
            torch.manual_seed(0)
            small_models.MAKERS[kind](root / kind)
        return root / kind

    return folder


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from bodhi_exp.app.tracking.store import _create_database

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    _create_database(path, path.parent / "artifacts")
    return path


def contents(folder):
    """Return every file in and below a folder."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Result:
    status: int
    output: str
    folder: Path

    @property
    def metrics(self):
        assert self.status in (0, 1), self.output
        metrics = json.loads((self.folder / "metrics.json").read_text())
        assert_described(metrics, self.folder)
        return metrics


class Command:
    """Runs command lines in this process, in one work directory."""

    def __init__(self, workdir, capsys):
        self.workdir, self._capsys, self._count = workdir, capsys, 0

    def __call__(self, *arguments, folder=None):
        self._count += 1
        folder = folder or self.workdir / f"result{self._count}"
        warn_once.cache_clear()  # a real command is a new process
        status = self._run([*map(str, arguments), f"workdir='{self.workdir}'"], folder)
        return Result(status, "".join(self._capsys.readouterr()), folder)

    def _run(self, arguments, folder):
        return run([*arguments, f"hydra.run.dir='{folder}'", f"hydra.sweep.dir='{folder}'"])

    @property
    def store(self):
        return Store(tracking_uri(self.workdir), self.workdir)


class TaskCall(Command):
    """Builds one task from overrides, calls it and writes its result, without Hydra's runner or MLflow."""

    def _run(self, arguments, folder):
        options, overrides, _ = _own_options(arguments)
        register(options.config_dir)
        with composing() as compose:
            HydraConfig.instance().set_config(config := compose(overrides))
        workspace = Workspace()
        try:
            job = build_job(without_hydra(config), workspace.built)
            workspace.warn_of_unused(job)
            outcome = run_tracked(job, workspace, Tracker(RunRecord(""), folder, None), "hydra.run.dir")
        except InputError as error:
            print(error)
            return 2
        finally:
            HydraConfig.instance().cfg = None
        show_outcome(folder, outcome)
        return int(outcome.violation)


@pytest.fixture
def run_task(tmp_path, capsys):
    (workdir := tmp_path / "task dir").mkdir()
    return TaskCall(workdir, capsys)


@pytest.fixture
def bodhi(tmp_path, capsys, empty_database):
    (workdir := tmp_path / "work dir").mkdir()
    shutil.copy(empty_database, workdir)
    return Command(workdir, capsys)


@pytest.fixture
def compose():
    register()
    with composing() as function:
        yield function


@pytest.fixture
def small_siglip(model_folder):
    """Overrides for a quick audit of real photographs."""
    return [f"backbone.name={model_folder('siglip')}", "dataset.limit=3", "replicates=19"]


@pytest.fixture
def pruner_options(tmp_path_factory, tmp_path):
    for number, question in enumerate(questions(24)):
        (folder := tmp_path / "labels" / ("person" if number % 2 else "other")).mkdir(
            parents=True, exist_ok=True
        )
        (folder / question.photo.name).write_bytes(question.photo.source)
    encoders = {"text_encoder": "clip", "patch_encoder": "dinov2"}
    data = ["sensitivity_data=folders", f"sensitivity_data.root={tmp_path / 'labels'}"]
    return lambda owner: [
        *data,
        *(f"{owner}.{key}={tiny_folder(tmp_path_factory, kind)}" for key, kind in encoders.items()),
    ]
