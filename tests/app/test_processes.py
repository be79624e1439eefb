"""Sweeps in processes of their own: killed, parallel, and against a server."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import urllib.request

import pandas as pd
import pytest
import torch

from bodhi_exp.app.tracking.store import Store, tracking_uri
from tests.app.processes import finish, start, wait_for

GRID = ["-m", "dataset=synthetic", "replicates=0", "epsilon=0.1,1.0", "seed=0,1"]
STALLING = """
import os, pathlib, time
from bodhi_exp.mechanisms.noise import Noise

class Stalling(Noise):
    def apply(self, values, site):
        if "STALL" in os.environ and (self.epsilon, site.seed) == (1.0, 0):
            pathlib.Path(os.environ["STALL"]).touch()
            time.sleep(300)
        return super().apply(values, site)
"""


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_sweep_resumes_to_the_same_summary(bodhi, tmp_path, monkeypatch, stop):
    (tmp_path / "stalling.py").write_text(STALLING)
    monkeypatch.syspath_prepend(tmp_path)
    grid, marker = [*GRID, "mechanism._target_=stalling.Stalling"], tmp_path / "stalled"
    process = start(
        *grid, f"workdir='{bodhi.workdir}'", f"hydra.sweep.dir={tmp_path}/sweep", STALL=str(marker)
    )
    try:
        wait_for(marker.exists)
    finally:
        os.kill(process.pid, stop)
    assert finish(process)[0] == (130 if stop == signal.SIGINT else -stop)
    resumed = bodhi(*grid)
    assert resumed.status == 0 and "2 cells to run, 2 already finished" in resumed.output
    assert sorted(run.info.status for run in bodhi.store.search("")) == ["FINISHED"] * 5 + ["KILLED"]
    uninterrupted = bodhi(*grid, "force=true")
    assert (tmp_path / "sweep" / "summary.csv").read_text() == (
        uninterrupted.folder / "summary.csv"
    ).read_text()


FATED = """
import os, pathlib, signal
from bodhi_exp.mechanisms.noise import Noise

class Fated(Noise):
    def apply(self, values, site):
        if site.seed == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if site.seed == 1 and "SUBMITIT_EXECUTOR" in os.environ and not (mark := pathlib.Path("preempted")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGUSR2)
        return super().apply(values, site)
"""


@pytest.mark.parametrize(
    "launcher", [["joblib", "hydra.launcher.n_jobs=2"], ["submitit_local"]], ids=lambda x: x[0]
)
def test_a_killed_job_fails_alone_and_a_preempted_one_finishes(bodhi, tmp_path, launcher):
    (tmp_path / "fated.py").write_text(FATED)
    grid = [
        *GRID[:3],
        "seed=0,1",
        "mechanism._target_=fated.Fated",
        f"hydra/launcher={launcher[0]}",
        *launcher[1:],
    ]
    options = [f"workdir='{bodhi.workdir}'", f"hydra.sweep.dir={tmp_path}/sweep"]
    status, errors = finish(start(*grid, *options, fork_workers=True))
    assert status == 3 and "lack of memory" in errors and "Traceback" not in errors, errors
    assert pd.read_csv(tmp_path / "sweep/cells.csv").status.tolist() == ["FAILED", "FINISHED"]
    assert (tmp_path / "preempted").exists() == (launcher[0] == "submitit_local")
    assert not bodhi.store.search("attributes.status = 'RUNNING'")


def test_four_processes_share_a_fresh_store_and_a_cold_cache(small_siglip, tmp_path):
    workdir = tmp_path / "fresh"
    processes = [start(*small_siglip, f"seed={n}", f"workdir={workdir}") for n in range(4)]
    assert [finish(process)[0] for process in processes] == [0] * 4
    runs = Store(tracking_uri(workdir), workdir).search("attributes.status = 'FINISHED'")
    assert len(runs) == 4 and sum(run.data.metrics["images_encoded"] for run in runs) == 3


FREEZING = """
import os, signal
from bodhi_exp.mechanisms.noise import Noise

class Freezing(Noise):
    def apply(self, values, site):
        if site.seed == 1:
            os.killpg(int(os.environ["SERVER"]), signal.SIGSTOP)
        return super().apply(values, site)
"""


@pytest.fixture(scope="module")
def running_server(tmp_path_factory, empty_database):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folder = tmp_path_factory.mktemp("server")
    (database := folder / "server.db").write_bytes(empty_database.read_bytes())
    options = [
        "--backend-store-uri",
        f"sqlite:///{database}",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", *options]
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as server:
        try:
            wait_for(
                lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
            )
            yield server.pid, f"http://127.0.0.1:{port}", folder
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def server(running_server, tmp_path, monkeypatch):
    """A real MLflow server on loopback, with an experiment for this test. Yields its process and its folder."""
    pid, address, folder = running_server
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    yield pid, folder
    os.killpg(pid, signal.SIGCONT)


def test_a_sweep_against_a_real_server(bodhi, server):
    first, again, rebuilt = bodhi(*GRID), bodhi(*GRID), bodhi("task=report")
    assert (first.status, len(bodhi.store.search(""))) == (0, 5) and "0 cells to run" in again.output
    assert (rebuilt.folder / "summary.csv").read_text() == (first.folder / "summary.csv").read_text()
    assert list((server[1] / "mlartifacts").rglob("summary.tex"))


@pytest.mark.parametrize("seeds", [["seed=1"], ["-m", "seed=0,1,2"]], ids=["run", "sweep"])
def test_a_frozen_server_loses_no_result_and_gets_it_later(bodhi, server, tmp_path, monkeypatch, seeds):
    (tmp_path / "freezing.py").write_text(FREEZING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SERVER", str(server[0]))
    assert not bodhi.store.search("")
    with monkeypatch.context() as impatient:
        impatient.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3")
        impatient.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        result = bodhi(*GRID[1:3], *seeds, "mechanism._target_=freezing.Freezing")
    shown = "scale_ratio" if len(seeds) == 1 else "Measured / declared scale"
    assert result.status == 0 and shown in result.output and "Traceback" not in result.output
    os.killpg(server[0], signal.SIGCONT)
    advised = shlex.split(re.search("bodhi-exp (task=upload.*)", result.output)[1])
    assert [bodhi(*advised).metrics["sent"] for _ in range(2)] == [len(seeds) ** 2 - (len(seeds) > 1), 0]
    runs = bodhi.store.search("")
    assert [run.info.status for run in runs] == ["FINISHED"] * len(seeds) ** 2
    if len(seeds) > 1:
        assert (bodhi("task=report").folder / "cells.csv").read_text() == (
            result.folder / "cells.csv"
        ).read_text()
    else:
        assert runs[0].data.metrics["scale_ratio"] == result.metrics["scale_ratio"]


def test_workers_divide_the_threads_and_each_take_a_slot(tmp_path, monkeypatch):
    from bodhi_exp.app.sweeps.workers import _take_share

    threads = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    held = [_take_share.__wrapped__(tmp_path, 3) for _ in range(3)]
    assert [slot for slot, _ in held] == [0, 1, 2] and threads == [4, 4, 4]
