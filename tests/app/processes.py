"""Programs in processes of their own. They are forked from one server, so that the libraries are imported once.

The workers that a program starts are new Pythons, as a user's are, unless it is started with `fork_workers`.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import AbstractContextManager, suppress
from multiprocessing import forkserver
from pathlib import Path

import pytest
from joblib.externals.loky.backend.context import set_start_method
from submitit import Job

from tests import shortcuts

RUN = [sys.executable, str(Path(__file__).parents[2] / "run.py")]
_Popen = subprocess.Popen
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "bodhi_exp.app.jobs",
        "bodhi_exp.app.sweeps.grid",
        "bodhi_exp.tasks.audit",
        "bodhi_exp.tasks.frontier",
        "mlflow.store.tracking.sqlalchemy_store",
        "onnx",
        "peft",
        "transformers.models.llava.modeling_llava",
        "transformers.models.siglip.modeling_siglip",
    ]
)


def _run_python(arguments, environment, stdin, log, fork_workers):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background shells ignore it
    sys.stdin = os.fdopen(os.dup(stdin.fileno()))
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.dup2(2, 1)
    shortcuts.take()
    Job._results_timeout_s = 1  # submitit would wait 15 s for a killed job's result
    if fork_workers:
        forkserver._forkserver.ensure_running = lambda: None  # it would start a second server
        set_start_method("forkserver")
        subprocess.Popen = ForkedPython
    is_module = arguments[0] == "-m"
    sys.argv = arguments[1:] if is_module else arguments
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:  # a forked process, unlike a real one, would wait for joblib's idle workers to time out
        for worker in multiprocessing.active_children():
            worker.terminate()


class ForkedPython(AbstractContextManager):
    """Stands in for `subprocess.Popen` of a Python script or module. Its output goes to stderr.txt by default."""

    def __new__(cls, args, *others, **options):
        return super().__new__(cls) if args[0] == sys.executable else _Popen(args, *others, **options)

    def __init__(self, args, env=os.environ, stderr=None, fork_workers=True, **_):
        arguments = [str(word) for word in args[1:] if word != "-u"]
        reader, writer = _FORKS.Pipe(duplex=False)
        log = stderr.name if stderr else "stderr.txt"
        self._process = _FORKS.Process(
            target=_run_python, args=[arguments, dict(env), reader, log, fork_workers]
        )
        self._process.start()
        self.pid, self.stdin = self._process.pid, os.fdopen(os.dup(writer.fileno()), "wb")

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __exit__(self, *_):
        self.stdin.close()
        self.wait()


def start(*arguments, fork_workers=False, **variables):
    """Start a command in the current folder."""
    return ForkedPython([*RUN, *arguments], os.environ | variables, fork_workers=fork_workers)


def finish(process):
    """Return a program's exit status and its output."""
    return process.wait(), Path("stderr.txt").read_text()


def wait_for(condition):
    for _ in range(1200):
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.1)
    pytest.fail("it never happened")
