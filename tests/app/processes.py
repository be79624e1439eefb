"""Commands in processes of their own. They are forked from one server, so that the libraries are imported once."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from submitit import Job

from bodhi_exp.app.main import main
from tests import shortcuts

RUN = [sys.executable, str(Path(__file__).parents[2] / "run.py")]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "bodhi_exp.app.jobs",
        "bodhi_exp.app.sweeps.grid",
        "bodhi_exp.tasks.audit",
        "mlflow.store.tracking.sqlalchemy_store",
        "transformers.models.siglip.modeling_siglip",
    ]
)


def _command():
    shortcuts.take()
    Job._results_timeout_s = 1  # submitit would wait that long for a killed job's result
    main()


def _forked(program, arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background shells ignore it
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv[1:] = arguments
    try:
        program()
    finally:  # a forked process, unlike a real one, would wait for joblib's idle workers to time out
        for worker in multiprocessing.active_children():
            worker.terminate()


def start(*arguments, program=_command, **variables):
    """Start a command in the current folder, where its standard error goes to stderr.txt."""
    process = _FORKS.Process(
        target=_forked, args=[program, list(map(str, arguments)), os.environ | variables]
    )
    process.start()
    return process


def finish(process):
    """Return a command's exit status and its standard error."""
    process.join()
    return process.exitcode, Path("stderr.txt").read_text()


def wait_for(condition):
    for _ in range(1200):
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.1)
    pytest.fail("it never happened")
