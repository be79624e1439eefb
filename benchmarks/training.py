"""A split step beside the unsplit one, bytes against tokens, and the memory of six parties, with SmolVLM."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import ROOT, Row
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.vqa.sample import VqaSample
from bodhi_exp.pruning.baselines import Uniform
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.checkpoints import History
from bodhi_exp.training.paradigms import Centralized, Paradigm, Split
from bodhi_exp.training.run import Run
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.smolvlm import SmolVlm


def _rounds(folder: Path, paradigm: Paradigm, schedule: Schedule, ratio: float = 0.0) -> History:
    pipeline = VlmPipeline(SmolVlm(), Uniform(ratio=ratio), cache=Cache(folder / "cache", memory=True))
    for question in (questions := VqaSample().questions()):
        pipeline.visual(Request.of(question))
    run = Run.of(questions, pipeline, folder / "run", paradigm=paradigm, schedule=schedule, lora=Lora())
    run.prepare("processes", fresh=True)
    run.train("processes")
    return run.history()


def _peak_gb(folder: Path) -> float:
    """Sum the resident memory of run.py and its parties. Shared pages count each time, so this is an upper bound."""
    options = [
        "task=finetune",
        "paradigm=federated",
        "schedule.rounds=1",
        "schedule.steps=5",
        "task.round_questions=0",
    ]
    peak, command = 0, [sys.executable, str(ROOT / "run.py"), *options, f"workdir='{folder}'"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children())))
            time.sleep(0.1)
    assert not process.returncode
    return peak / 1e9


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, schedule = Path(name), Schedule(rounds=5, steps=2)
        whole, split = (_rounds(folder, paradigm, schedule) for paradigm in (Centralized(), Split(clients=1)))
        # They would be equal but for dropout.
        assert all(abs(a["loss"] - b["loss"]) < 0.5 for a, b in zip(whole, split, strict=True))
        # Round by round, since both see the same batches. The first warms up.
        ratio = statistics.median(
            b["seconds"] / a["seconds"] for a, b in zip(whole[1:], split[1:], strict=True)
        )
        each = [
            statistics.median(row["seconds"] for row in rows[1:]) / schedule.steps for rows in (split, whole)
        ]
        detail = f"{each[0]:.2f} s, {each[1]:.2f} s for {schedule.batch_size} examples; averaging included"
        yield Row("A split step between two processes, times the unsplit step", ratio, 1.3, False, detail)

        (pruned,), full = _rounds(folder, Split(clients=1), Schedule(rounds=1, steps=2), 0.75), split[0]
        measured, predicted = (pruned[name] / full[name] for name in ("cut_bytes_up", "positions"))
        detail = f"with 16 of 64 tokens, {measured:.4f} of the bytes and {predicted:.4f} of the positions"
        yield Row(
            "Bytes at the cut, error of the prediction", abs(measured / predicted - 1), 0.01, False, detail
        )
        yield Row(
            "Five federated clients and a server, GB", _peak_gb(folder), 16, False, "run.py's own included"
        )
