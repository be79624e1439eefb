"""A client in fine-tuning: it trains its own layers on its own questions, alike in every paradigm."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from bodhi_exp.client.message import Message
from bodhi_exp.client.pipeline import Request, Sent
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import render
from bodhi_exp.core.streams import seed_torch
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.data.recording import ClientLog
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.training.channel import SERVER, Channel, party_name
from bodhi_exp.training.checkpoints import Checkpoints, History
from bodhi_exp.training.common import CommonWeights
from bodhi_exp.training.learner import Learner
from bodhi_exp.training.plan import Plan
from bodhi_exp.training.regularisers import SIDE, Exposure, Penalty
from bodhi_exp.training.rounds import announce, greeting, summary_of
from bodhi_exp.training.shards import example
from bodhi_exp.vlm.adapters import assign
from bodhi_exp.vlm.layers import with_only
from bodhi_exp.vlm.sequences import Batch


@dataclass(frozen=True)
class Client:
    """One client's part in a run. Call it with its end of a channel; nothing is loaded until then."""

    plan: Plan
    rank: int
    shard: Sequence[Question]
    device: torch.device

    @cached_property
    def pipeline(self) -> VlmPipeline:
        """The plan's pipeline, with a model that holds only this client's layers."""
        layout, shared = self.plan.layout, self.plan.pipeline
        layers = [*layout.front, *layout.tail]
        own = with_only(shared.vlm, layers, self.device, front=True, head=not layout.server_has_head)
        return replace(shared, encoder=own)

    @cached_property
    def learner(self) -> Learner:
        """This client's adapters, trainable stages and optimiser."""
        stages = self.pipeline.links.trained_by(server=False)
        return self.plan.learner(self.pipeline.vlm, stages, recomputes=self.plan.recomputes)

    @cached_property
    def penalty(self) -> Penalty | None:
        """This client's regulariser with its learned state, if the plan has one."""
        if self.plan.regulariser is None:
            return None
        probe = torch.ones(2, self.pipeline.vlm.width_at(self.pipeline.cut), device=self.device)
        width = self.pipeline.links.cut(probe, Site(0, "width")).values.shape[1]
        seed_torch(self.plan.seed, "regulariser", self.rank)
        penalty = self.plan.regulariser.penalty(width, self.device)
        if self.plan.penalty_start:
            penalty.restore(self.plan.penalty_start)
        return penalty

    @cached_property
    def _sums(self) -> dict[str, float]:
        """The round's figures, summed over its examples so far."""
        return defaultdict(float)

    @cached_property
    def _log(self) -> ClientLog | None:
        return ClientLog(self.plan.folder, party_name(self.rank)) if self.plan.record else None

    def __call__(self, channel: Channel) -> None:
        plan, checkpoints = self.plan, Checkpoints(self.plan.folder, self.rank)
        learner, history, rounds = self.learner, History(), checkpoints.rounds()
        done = max(rounds)
        common = CommonWeights(learner.trained if plan.paradigm.averages else {}, plan.paradigm.adapter_bits)
        if plan.paradigm.has_server:
            channel.send(SERVER, "hello", greeting(plan, rounds, learner.adapters))
            done = int(channel.receive(SERVER, "hello")["done"])
        if done:
            state, history = checkpoints.state(done)
            learner.restore(state)
            common.restore(state)
            if self.penalty:
                self.penalty.restore(state)
        for index in range(done, plan.schedule.rounds):
            start, report = time.perf_counter(), self.train_round(channel, index)
            if plan.paradigm.has_server:
                self._end_round(channel, report, common if plan.averages_after(index) else None)
            else:
                history.append(summary_of([report], channel, time.perf_counter() - start))
                announce(history, plan)
            own = None if plan.paradigm.averages else learner.weights()
            state = learner.state() | common.state() | (self.penalty.state() if self.penalty else {})
            checkpoints.save(index + 1, state, history, own)

    def train_round(self, channel: Channel, index: int) -> Tensors:
        """Take this client's steps of round `index`, counted from 0, and return its summed figures."""
        schedule, steps = self.plan.schedule, self.plan.steps_of(self.rank)

        def with_server(own: Tensor) -> Tensor:
            if not self.plan.layout.cuts:
                return own
            channel.send(SERVER, "norm", {"squared": own})
            return own + channel.receive(SERVER, "norm")["squared"]

        sums, regulariser = self._sums, self.plan.regulariser
        sums.clear()
        sums.update(loss=0, tokens=0, positions=0)
        for step in range(steps):
            if self.plan.low_memory:
                channel.wait_for_call(SERVER)
            for turn in range(step * schedule.accumulation, (step + 1) * schedule.accumulation):
                loss, batch = self.accumulate(channel, index, turn)
                sums["loss"] += float(loss) * schedule.batch_size
                sums["tokens"] += int(batch.is_visual.sum())
                sums["positions"] += int(batch.attention_mask.sum())
                del batch  # and what its graph still holds
            self._check_buffers()
            rate = schedule.rate(index, step, steps) * (regulariser.client_rate if regulariser else 1)
            self.learner.step(rate, with_server)
        counts = {"examples": self.plan.examples_of(self.rank), "samples": len(self.shard)}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in (counts | sums).items()}

    def _check_buffers(self) -> None:
        """Refuse a stage that learns in its buffers, since only parameters are averaged and saved."""
        start = dict(self.plan.pipeline.links.named_buffers())
        for name, now in self.pipeline.links.named_buffers():
            if not torch.equal(now.cpu(), start[name].cpu()):
                advice = "hold what it learns in parameters, or put it in evaluation mode"
                raise InputError(
                    f"The defence changes its buffer {name}, which fine-tuning cannot save: {advice}."
                )

    def accumulate(self, channel: Channel, index: int, turn: int) -> tuple[Tensor, Batch]:
        """Add one micro-batch's gradient to every party's, and return its loss and its input."""
        learner, layout, pipeline = self.learner, self.plan.layout, self.pipeline
        size, noise_key = self.plan.schedule.batch_size, f"{self.rank} {index} {turn}"
        first = index * self.plan.examples_of(self.rank) + turn * size
        questions = [example(self.shard, self.plan.seed, self.rank, first + row) for row in range(size)]
        requests = [Request.of(question, f"{noise_key} {row}") for row, question in enumerate(questions)]
        front = partial(learner.forward, layout.front, noise_key=noise_key)
        sent = pipeline.send(requests, noise_key, front) if layout.cuts else None
        visuals = sent.visuals if sent else [pipeline.visual(request) for request in requests]
        passages = [visual.passage for visual in visuals]
        own_loss = torch.stack([passage.loss for passage in passages]).mean().to(self.device)
        learner.add_loss(own_loss + sent.passage.loss if sent else own_loss, keep_graph=True)
        if self._log:
            noised = [sent.passage] if sent and pipeline.stages.noise_at == "cut" else passages
            sides = torch.cat([p.clean for p in noised]), torch.cat([p.noised for p in noised])
            self._log.add(index + 1, turn, questions, *sides)
        if sent is None:
            batch = front(pipeline.batch(requests, visuals))
            return learner.backward(batch), batch

        assert sent.batch
        self._regularise(sent, first // size)
        channel.send(SERVER, "activations", sent.message.parts)
        if not layout.server_has_head:
            returned = Message(channel.receive(SERVER, "activations"))
            middle = returned.parts["values"].to(self.device).requires_grad_()
            output = learner.forward(layout.tail, returned.as_reply(middle, sent.batch), noise_key)
            loss = learner.backward(output)
            assert middle.grad is not None
            channel.send(SERVER, "gradients", {"values": middle.grad})
        reply = channel.receive(SERVER, "gradients")
        sent.passage.values.backward(reply["values"].to(sent.passage.values))
        return reply["loss"] if layout.server_has_head else loss, sent.batch

    def _regularise(self, sent: Sent, number: int) -> None:
        if self.penalty is None:
            return
        seen = [render(visual.picture.load(), (SIDE, SIDE)) for visual in sent.visuals]
        images = torch.stack(seen).to(self.device) / 255
        segments = sent.message.segments(sent.passage.values.float())
        rows = [part.embeddings[part.is_visual] for part in segments]
        cells = [own.to(self.device) for own in self.pipeline.cells(sent)]
        same = list(map(len, rows)) == list(map(len, cells))
        require((same, "A regulariser needs a mechanism that keeps the number of tokens."))
        loss, *figures = self.penalty(Exposure(images, rows, cells, [v.grid for v in sent.visuals]), number)
        self.learner.add_loss(loss, keep_graph=True)
        for name, figure in zip(("regulariser_value", "regulariser_baseline"), figures, strict=True):
            self._sums[name] += figure.item() * len(seen)

    def _end_round(self, channel: Channel, report: Tensors, common: CommonWeights | None) -> None:
        channel.send(SERVER, "report", report)
        if common:
            channel.send(SERVER, "adapters", common.pack(self.learner.trained))
            assign(self.learner.trained, common.agree(channel.receive(SERVER, "adapters")))
        else:
            channel.receive(SERVER, "report")
