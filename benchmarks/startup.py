"""What a command costs before and beside its work, against importing torch and MLflow."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.common import ROOT, Row, best_times

GRID = ["-m", "epsilon=0.001,0.01,0.1,1,10", "K=2,4,8", "tau=0.8,0.9", "seed=range(10)"]
SMALL = ["-m", "dataset=synthetic", "replicates=0", "epsilon=0.01,0.1,1", "seed=range(20)"]


def _python(*arguments: str) -> None:
    environment = {**os.environ, "MLFLOW_DISABLE_TELEMETRY": "true"}
    # Pip has compiled the libraries that we are timed beside.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=environment)


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        run = partial(_python, str(ROOT / "run.py"), f"workdir='{Path(folder)}'")
        run()
        run(*SMALL)
        imports, helping, dry, warm, checking, resuming = best_times(
            partial(_python, "-c", "import torch, mlflow"),
            partial(_python, str(ROOT / "run.py"), "--help"),
            partial(run, *GRID, "dry_run=true"),
            run,
            partial(run, *SMALL, "dry_run=true"),
            partial(run, *SMALL),
            repeats=5,
        )
    for work, seconds, target in [
        ("--help", helping, 0.25),
        ("A dry run of 300 cells", dry, 8),
        ("The default audit from a warm cache", warm, 1.4),
    ]:
        yield Row(
            f"{work}, times the imports",
            seconds / imports,
            target,
            False,
            f"{seconds:.1f} s, {imports:.1f} s",
        )
    detail = f"{resuming:.1f} s, {checking:.1f} s"
    yield Row("Resuming 60 finished cells, times their dry run", resuming / checking, 1, False, detail)
