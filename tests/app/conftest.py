import os
import sys

import pytest

PARTS = """
import json, os, pathlib
from hydra.experimental.callback import Callback
from bodhi_exp.mechanisms.noise import Noise

class Diary(Callback):
    def __init__(self, file):
        self.file = file

    def note(self, event):
        with open(self.file, "a") as file:
            print(event, file=file)

    def on_run_start(self, config, **_): self.note("run_start")
    def on_run_end(self, config, **_): self.note("run_end")
    def on_multirun_start(self, config, **_): self.note("multirun_start")
    def on_multirun_end(self, config, **_): self.note("multirun_end")
    def on_job_start(self, config, **_): self.note("job_start")
    def on_job_end(self, config, job_return, **_): self.note(f"job_end {job_return.status.name}")

class Witness:
    def __init__(self, *arguments, **settings):
        self.seen = {"arguments": arguments, **{k: f"{type(v).__name__} {v}" for k, v in settings.items()}}

    def apply(self, values, site):
        pathlib.Path("seen.json").write_text(json.dumps(self.seen | {"variable": os.environ.get("MINE")}))
        return values
"""


@pytest.fixture
def parts(tmp_path, monkeypatch):
    """The arguments for a config folder, in a current folder of its own."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    monkeypatch.chdir(tmp_path)
    for group in ("mechanism", "experiment"):
        (tmp_path / "parts" / group).mkdir(parents=True)
    (tmp_path / "parts/hydra_parts.py").write_text(PARTS)
    (tmp_path / "parts/mechanism/witness.yaml").write_text("_target_: hydra_parts.Witness")
    return ["--config-dir", "parts"]
