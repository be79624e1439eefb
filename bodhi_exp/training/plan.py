"""What all parties agree on before they start."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.learner import Learner
from bodhi_exp.training.paradigms import LayerRanges, Paradigm
from bodhi_exp.training.regularisers import Regulariser
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.adapters import Adapter
from bodhi_exp.vlm.base import Vlm

_MANY_EXAMPLES, _LARGE_BATCH = 16, 8


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings of a run. A party's copy holds no data and no loaded model.

    Args:
        pipeline: What every client runs, already cut as the paradigm says.
        folder: Where each party keeps its checkpoints and recordings.
        settings: All that decides the result. A checkpoint or a party with others is refused.
        start: The weights that every party starts from, if not new ones.
        penalty_start: A pretrained client's state, from which each client's regulariser takes its own part.
    """

    pipeline: VlmPipeline
    paradigm: Paradigm
    schedule: Schedule
    lora: Lora
    folder: Path
    settings: Mapping[str, Any]
    record: bool = False
    regulariser: Regulariser | None = None
    penalty_start: Tensors | None = None
    start: Adapter | None = None

    def __post_init__(self) -> None:
        clients, steps = len(self.paradigm.client_ranks), self.schedule.steps
        if steps < clients:
            raise InputError(
                f"schedule.steps={steps} are shared among {clients} clients: give {clients} or more."
            )
        if self.regulariser and not self.pipeline.cut:
            raise InputError("A regulariser acts on what crosses a cut: use paradigm=split or u_shaped.")
        if self.regulariser and self.schedule.batch_size < self.regulariser.fewest_in_batch:
            problem = f"schedule.batch_size={self.schedule.batch_size} is too few for this regulariser"
            raise InputError(f"{problem}: give {self.regulariser.fewest_in_batch} or more.")

    def learner(self, vlm: Vlm, stages: Mapping[str, nn.Parameter], *, recomputes: bool) -> Learner:
        """Return the learner of a party that holds this part of the model, and trains these stage parameters."""
        config = self.lora.config(vlm.name)
        learner = Learner(vlm, config, self.schedule, self.seed, frozen_a=self.paradigm.exact, stages=stages)
        if recomputes:
            learner.recompute()
        if self.start:
            learner.start_from(self.start)
        return learner

    @property
    def seed(self) -> int:
        """The run's seed, from which every party derives its random streams."""
        return self.pipeline.seed

    @cached_property
    def layout(self) -> LayerRanges:
        """The ranges of decoder layers that the clients and the server hold."""
        return self.paradigm.layout(self.pipeline.vlm.depth)

    @property
    def recomputes(self) -> bool:
        """Whether clients recompute activations in the backward pass, to save memory on many examples."""
        return len(self.paradigm.client_ranks) * self.schedule.batch_size >= _MANY_EXAMPLES

    @property
    def low_memory(self) -> bool:
        """Whether, for large batches, the server recomputes too and lets one client work at a time."""
        return bool(self.layout.cuts) and self.recomputes and self.schedule.batch_size >= _LARGE_BATCH

    def interval(self, index: int) -> range:
        """Return the rounds, counted from 0, whose training goes into the same average as this one's."""
        first = index - index % self.paradigm.average_every
        return range(first, min(first + self.paradigm.average_every, self.schedule.rounds))

    def averages_after(self, index: int) -> bool:
        """Tell whether the adapters are averaged at the end of round `index`, counted from 0."""
        return self.paradigm.averages and index == self.interval(index)[-1]

    def steps_of(self, rank: int) -> int:
        """Return how many optimiser steps a client takes in a round."""
        return self.schedule.steps_of(rank, len(self.paradigm.client_ranks))

    def examples_of(self, rank: int) -> int:
        """Return how many examples a client trains on in a round."""
        return self.steps_of(rank) * self.schedule.accumulation * self.schedule.batch_size
