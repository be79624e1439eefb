"""What a federated server gets from the real training client, for any questions that the client may hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.stages import PREFIX
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.training.channel import Channel
from bodhi_exp.training.client import Client
from bodhi_exp.training.common import CommonWeights
from bodhi_exp.training.learner import Learner
from bodhi_exp.vlm.adapters import Adapter
from bodhi_exp.vlm.sequences import Batch

Observed = Literal["example", "step", "round"]
_RANK = 1  # the first client takes as many steps as any


class _Unconnected(Channel):
    """A federated client sends nothing until its round ends."""

    def _write(self, peer: int, payload: bytes) -> None:
        raise NotImplementedError

    def _read(self, peer: int) -> bytes:
        raise NotImplementedError


@dataclass(frozen=True)
class _Replica(Client):
    """A client that borrows another's model, and skips some micro-batches to get noise and dropout of its own."""

    lender: Client
    skipped: int

    @cached_property
    def pipeline(self) -> VlmPipeline:
        return self.lender.pipeline

    @cached_property
    def learner(self) -> Learner:
        return self.lender.learner

    def accumulate(self, channel: Channel, index: int, turn: int) -> tuple[Tensor, Batch]:
        return super().accumulate(channel, index, self.skipped + turn)


def rounds_in(observed: Observed, scenario: Scenario, round_number: int) -> range:
    """Return the rounds, counted from 0, behind what is seen of a round. An update may span several."""
    index = round_number - 1
    return scenario.plan().interval(index) if observed == "round" else range(index, index + 1)


def examples_in(observed: Observed, scenario: Scenario, round_number: int) -> int:
    """Return how many examples go into one gradient or update."""
    schedule = scenario.schedule
    if observed == "round":
        return scenario.plan().examples_of(_RANK) * len(rounds_in(observed, scenario, round_number))
    return 1 if observed == "example" else schedule.batch_size * schedule.accumulation


class FederatedVictim:
    """A real federated client, frozen at the start of a round, that gives a gradient or an update on demand.

    Args:
        round_number: Counted from 1. In any rounds before it, the client trains alone on `earlier`.
    """

    def __init__(
        self, scenario: Scenario, observed: Observed, round_number: int, earlier: Sequence[Question]
    ) -> None:
        self._plan = scenario.plan()
        self._observed, self._rounds, self._draws = observed, rounds_in(observed, scenario, round_number), 0
        scenario.vlm_pipeline.fit()
        self._client = Client(self._plan, _RANK, earlier, scenario.vlm.device)
        learner = self._client.learner
        if scenario.vlm_pipeline.adapter:
            scenario.vlm_pipeline.adapter.fill(learner.adapters, whole=True)
        for index in range(self._rounds[0]):
            self._client.train_round(_Unconnected(), index)
        self._state = {name: values.clone() for name, values in learner.state().items()}
        self._common = CommonWeights(learner.trained, scenario.paradigm.adapter_bits)
        weights = learner.weights()
        stages = {name: weights.pop(name) for name in list(weights) if name.startswith(PREFIX)}
        self.start = Adapter(self._plan.lora.config(learner.vlm.name), weights, stages=stages)

    @property
    def decay(self) -> float:
        """The factor by which an update's weight decay shrinks every weight. The server knows the schedule."""
        schedule, steps = self._plan.schedule, self._plan.steps_of(_RANK)
        rates = [schedule.rate(index, step, steps) for index in self._rounds for step in range(steps)]
        return float((1 - torch.tensor(rates).double() * schedule.weight_decay).prod())

    def send(self, questions: Sequence[Question]) -> Tensors:
        """Return the trained parameters as the server reads them from an update on these questions, or their gradient.

        Every call has its own noise and dropout.
        """
        plan, learner = self._plan, self._client.learner
        if self._observed == "example":
            plan = replace(plan, schedule=replace(plan.schedule, batch_size=1, accumulation=1))
        self._draws += 1
        turns = plan.steps_of(_RANK) * plan.schedule.accumulation
        # So many rounds are skipped that the update is one whole pass over the questions.
        skipped = self._draws * len(self._rounds) + -self._rounds[0] % len(self._rounds)
        client = _Replica(plan, _RANK, questions, self._client.device, self._client, skipped * turns)
        if self._observed == "round":
            for index in self._rounds:
                client.train_round(_Unconnected(), index)
            message = {name: part.clone() for name, part in self._common.pack(learner.trained).items()}
            learner.restore(self._state)
            return self._common.unpack(message)
        for turn in range(plan.schedule.accumulation):
            client.accumulate(_Unconnected(), self._rounds[0], turn)
        sent = {name: p.grad.cpu() for name, p in learner.trained.items() if p.grad is not None}
        for parameter in learner.trained.values():
            parameter.grad = None
        return sent
