"""A client: its own questions, its own layers, and the same step in every paradigm."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bodhi_exp.core.cache import Cache
from bodhi_exp.data.recording import ClientLog
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.encoders import Store
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.training import wire
from bodhi_exp.training.adapters import assign
from bodhi_exp.training.channel import SERVER, Channel, Message, party_name
from bodhi_exp.training.checkpoints import Checkpoints, History
from bodhi_exp.training.part import Learner, with_only
from bodhi_exp.training.plan import Plan
from bodhi_exp.training.rounds import announce, greeting, summary_of
from bodhi_exp.training.schedule import example
from bodhi_exp.vlm.sequences import Batch


@dataclass(frozen=True)
class Client:
    """Call it with its end of a channel. Nothing is loaded until then."""

    plan: Plan
    rank: int
    shard: Sequence[Question]
    policy: Policy
    cache: Cache | None
    device: torch.device

    @cached_property
    def learner(self) -> Learner:
        plan, layout = self.plan, self.plan.layout
        layers = [*layout.front, *layout.tail]
        vlm = with_only(plan.vlm, layers, self.device, front=True, head=not layout.server_has_head)
        learner = Learner(
            vlm, plan.lora.config(vlm.name), plan.schedule, plan.seed, frozen_a=plan.paradigm.exact
        )
        if plan.recomputes:
            learner.recompute()
        return learner

    @cached_property
    def _pruner(self) -> Pruner:
        return Pruner(self.policy, self.learner.vlm, Store(self.cache), self.plan.seed)

    @cached_property
    def _log(self) -> ClientLog | None:
        return ClientLog(self.plan.folder, party_name(self.rank)) if self.plan.record else None

    def __call__(self, channel: Channel) -> None:
        plan, checkpoints = self.plan, Checkpoints(self.plan.folder, self.rank)
        learner, history, done = self.learner, History(), max(rounds := checkpoints.rounds())
        if plan.paradigm.has_server:
            frozen = {name: p for name, p in learner.adapters.items() if name not in learner.trained}
            shared = (
                frozen if self.rank == 1 and plan.paradigm.averages else {}
            )  # for the server's adapter file
            channel.send(SERVER, "hello", greeting(plan, rounds) | shared)
            done = int(channel.receive(SERVER, "hello")["done"])
        if done:
            state, history = checkpoints.state(done)
            learner.restore(state)
        for index in range(done, plan.schedule.rounds):
            start, report = time.perf_counter(), self.train_round(channel, index)
            if plan.paradigm.has_server:
                self._end_round(channel, report)
            else:
                history.append(summary_of([report], channel, time.perf_counter() - start))
                announce(history, plan)
            own = None if plan.paradigm.averages else learner.weights()
            checkpoints.save(index + 1, learner.state(), history, own)

    def train_round(self, channel: Channel, index: int) -> Message:
        """Take this client's steps of one round, and return its report."""
        schedule, steps = self.plan.schedule, self.plan.steps_of(self.rank)

        def with_server(own: Tensor) -> Tensor:
            if not self.plan.layout.cuts:
                return own
            channel.send(SERVER, "norm", {"squared": own})
            return own + channel.receive(SERVER, "norm")["squared"]

        totals = torch.zeros(3, dtype=torch.float64)
        for step in range(steps):
            for turn in range(step * schedule.accumulation, (step + 1) * schedule.accumulation):
                loss, batch = self.accumulate(channel, index, turn)
                figures = (
                    float(loss) * schedule.batch_size,
                    int(batch.is_visual.sum()),
                    int(batch.attention_mask.sum()),
                )
                totals += torch.tensor(figures, dtype=torch.float64)
            self.learner.step(schedule.rate(index, step, steps), with_server)
        counts = {"examples": self.plan.examples_of(self.rank), "samples": len(self.shard)}
        sums = dict(zip(("loss", "tokens", "positions"), totals.tolist(), strict=True))
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in (counts | sums).items()}

    def accumulate(self, channel: Channel, index: int, turn: int) -> tuple[Tensor, Batch]:
        """Add one micro-batch's gradient to every party's, and return its loss and its input."""
        learner, layout, noising = self.learner, self.plan.layout, self.plan.noising
        size, occasion = self.plan.schedule.batch_size, f"{self.rank} {index} {turn}"
        first = index * self.plan.examples_of(self.rank) + turn * size
        questions = [example(self.shard, self.plan.seed, self.rank, first + row) for row in range(size)]
        clean = [self._pruner(question.photo, question.text).prompt for question in questions]
        prompts = [noising.prompt(prompt, f"{occasion} {row}") for row, prompt in enumerate(clean)]
        batch = learner.vlm.batch(prompts, [learner.vlm.styled(question.answer) for question in questions])
        front = learner.forward(layout.front, batch, occasion)
        sent = output = wire.unpadded(front)
        if noising.place == "cut":
            before, sent, output = output, noising.apply(output, occasion), noising.clipped(output)
        if self._log and noising.place == "cut":
            self._log.add(index + 1, turn, questions, before, sent)
        elif self._log:
            tokens = (torch.cat([prompt.visual.tokens for prompt in side]) for side in (clean, prompts))
            self._log.add(index + 1, turn, questions, *tokens)
        if not layout.cuts:
            return learner.backward(front), batch

        channel.send(SERVER, "activations", wire.to_message(batch, sent, labels=layout.server_has_head))
        if not layout.server_has_head:
            middle = channel.receive(SERVER, "activations")["values"].to(self.device).requires_grad_()
            loss = learner.backward(learner.forward(layout.tail, wire.refilled(batch, middle), occasion))
            assert middle.grad is not None
            channel.send(SERVER, "gradients", {"values": middle.grad})
        reply = channel.receive(SERVER, "gradients")
        output.backward(reply["values"].to(output))
        return reply["loss"] if layout.server_has_head else loss, batch

    def _end_round(self, channel: Channel, report: Message) -> None:
        channel.send(SERVER, "report", report)
        if self.plan.paradigm.averages:
            channel.send(SERVER, "adapters", self.learner.trained)
            assign(self.learner.trained, channel.receive(SERVER, "adapters"))
        else:
            channel.receive(SERVER, "report")
