"""Tuning an adapter inside an attack, as a victim or as the attacker's reference."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from bodhi_exp.training.run import Run
from bodhi_exp.vlm.adapters import Adapter


def tuned_adapter(run: Run) -> Adapter:
    """Train in this process and keep no files. Return the one adapter, or the first client's."""
    with TemporaryDirectory() as folder:
        run = replace(run, plan=replace(run.plan, folder=Path(folder)))
        run.prepare("in_process")
        run.train("in_process")
        return next(iter(run.adapters(run.plan.schedule.rounds).values()))
