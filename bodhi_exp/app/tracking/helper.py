"""MLflow in a process of its own, so that it loads on another core while torch does."""

import atexit
import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import Store, preload
from bodhi_exp.core.errors import InputError

_OPEN: dict[str, Store] = {}


def _end_with(parent: Any) -> None:
    parent.join()
    os._exit(0)


def _settle_in() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # it is still needed, to mark the run as killed
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()
    gc.set_threshold(100_000)
    atexit.register(os._exit, 0)  # an orderly exit is slow, and the command waits for it


def start_helper() -> Executor:
    """Start the process that talks to MLflow, and have it import MLflow at once."""
    helper = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _settle_in)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # which it inherits, while it starts
    try:
        helper.submit(preload)
    finally:
        signal.signal(signal.SIGINT, handler)
    return helper


def _open(uri: str, workdir: Path, look: bool, environment: dict[str, str]) -> None:
    os.environ.update(environment)  # a job may have set some since this process began
    _OPEN[uri] = Store(uri, workdir, look=look)


def _call(uri: str, method: str, *arguments: Any) -> tuple[Any, Exception | None, Any]:
    """Return the result, the error, and the first argument as the method has left it."""
    try:
        return getattr(_OPEN[uri], method)(*arguments), None, arguments[0]
    except Exception as error:  # MLflow's own classes would be imported on arrival
        return None, InputError(str(error)), arguments[0]


class RemoteStore:
    """A stand-in for a `Store` that runs its methods in the helper. Only plain values can pass."""

    def __init__(self, helper: Executor, uri: str, workdir: Path, *, look: bool) -> None:
        self._helper, self._uri = helper, uri
        helper.submit(_open, uri, workdir, look, dict(os.environ)).result()

    def _ask(self, method: str, *arguments: Any) -> Any:
        result, error, first = self._helper.submit(_call, self._uri, method, *arguments).result()
        if isinstance(record := arguments[0], RunRecord):
            record.run_id, record.sent = first.run_id, first.sent
        if error:
            raise error
        return result

    def __getattr__(self, method: str) -> Any:
        return partial(self._ask, method)
