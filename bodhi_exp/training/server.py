"""The server: it serves the clients in turn with its own layers, and averages their adapters."""

import time
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bodhi_exp.client.message import Message
from bodhi_exp.client.stages import Links
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.data.recording import ServerLog
from bodhi_exp.training.adapters import average
from bodhi_exp.training.channel import SERVER, Channel
from bodhi_exp.training.checkpoints import Checkpoints, History
from bodhi_exp.training.common import CommonWeights
from bodhi_exp.training.learner import Learner
from bodhi_exp.training.plan import Plan
from bodhi_exp.training.rounds import announce, last_common_round, start_of, summary_of
from bodhi_exp.vlm.layers import with_only
from bodhi_exp.vlm.sequences import Batch


@dataclass(frozen=True)
class Server:
    """The server's part in a run. Call it with its end of a channel.

    It has no data, and in federated learning no model.
    """

    plan: Plan
    device: torch.device

    @cached_property
    def _links(self) -> Links:
        return self.plan.pipeline.links.own_copy().to(self.device)

    @cached_property
    def learner(self) -> Learner | None:
        """The server's layers, adapters and optimiser, or None if the decoder is not cut."""
        plan, layout = self.plan, self.plan.layout
        if not layout.cuts:
            return None
        vlm = with_only(
            plan.pipeline.vlm, layout.middle, self.device, front=False, head=layout.server_has_head
        )
        return plan.learner(vlm, self._links.trained_by(server=True), recomputes=plan.low_memory)

    def __call__(self, channel: Channel) -> None:
        plan, learner, checkpoints = self.plan, self.learner, Checkpoints(self.plan.folder, SERVER)
        greetings = {rank: channel.receive(rank, "hello") for rank in plan.paradigm.client_ranks}
        done, history = last_common_round(plan, checkpoints.rounds(), greetings), History()
        weights = start_of(plan, greetings[1]) if plan.paradigm.averages else {}
        fixed = [name for name in weights if ".lora_A." in name] if plan.paradigm.exact else []
        frozen = {name: weights.pop(name) for name in fixed}
        common = CommonWeights(weights, plan.paradigm.adapter_bits)
        for rank in greetings:
            channel.send(rank, "hello", {"done": torch.tensor(done)})
        channel.sent.clear()
        channel.received.clear()
        if done:
            state, history = checkpoints.state(done)
            common.restore(state)
            if learner:
                learner.restore(state)
        for index in range(done, plan.schedule.rounds):
            start = time.perf_counter()
            channel.witness = ServerLog(plan.folder, index + 1) if plan.record else None
            self.serve_round(channel, index)
            reports, averaged = self._end_round(channel, common if plan.averages_after(index) else None)
            history.append(summary_of(reports, channel, time.perf_counter() - start))
            state, own = (learner.state(), learner.weights()) if learner else ({}, {})
            checkpoints.save(index + 1, state | common.state(), history, frozen | averaged | own)
            announce(history, plan)

    def serve_round(self, channel: Channel, index: int) -> None:
        """Take the server's side of each step of round `index`, with one client after another."""
        plan, schedule = self.plan, self.plan.schedule
        if self.learner is None:
            return
        for number in range(schedule.steps):
            step, rank = divmod(number, plan.paradigm.clients)
            rank += 1

            def with_client(own: Tensor, rank: int = rank) -> Tensor:
                theirs = channel.receive(rank, "norm")["squared"]
                channel.send(rank, "norm", {"squared": own})
                return theirs + own

            if plan.low_memory:
                channel.call(rank)
            for turn in range(step * schedule.accumulation, (step + 1) * schedule.accumulation):
                self.accumulate(channel, rank, f"{rank} {index} {turn}")
            self.learner.step(schedule.rate(index, step, plan.steps_of(rank)), with_client)

    def accumulate(self, channel: Channel, rank: int, noise_key: str) -> None:
        """Carry one micro-batch through the server's layers, and return its gradient to the client."""
        assert self.learner
        message, reply = Message(channel.receive(rank, "activations")), Tensors()
        link, dtype = self._links.cut, self.learner.vlm.model.dtype
        values = link.unpack(message.parts).to(self.device)
        values = (values if values.is_floating_point() else values.float()).requires_grad_()
        batch = Batch.of(message.segments(link.decode(values, dtype)), self.plan.pipeline.thinning)
        output = self.learner.forward(self.plan.layout.middle, batch, noise_key)
        if self.plan.layout.server_has_head:
            reply["loss"] = self.learner.backward(output)
        else:
            returned = output.unpadded()
            parts = {"values": returned}
            if output.origins is not None:  # tokens were dropped, so the client no longer knows the layout
                parts = Message.at_cut(parts, output, labels=False).parts
            channel.send(rank, "activations", parts)
            returned.backward(channel.receive(rank, "gradients")["values"].to(returned))
        assert values.grad is not None
        channel.send(rank, "gradients", reply | {"values": values.grad.to(dtype)})

    def _end_round(self, channel: Channel, common: CommonWeights | None) -> tuple[list[Tensors], Tensors]:
        """Return the clients' reports and, given the weights that they have in common, their new average."""
        ranks = self.plan.paradigm.client_ranks
        reports = [channel.receive(rank, "report") for rank in ranks]
        if common is None:
            for rank in ranks:
                channel.send(rank, "report", {"seen": torch.tensor(True)})
            return reports, {}
        updates = [common.unpack(channel.receive(rank, "adapters")) for rank in ranks]
        message = common.pack(average(updates, [float(report["samples"]) for report in reports]))
        for rank in ranks:
            channel.send(rank, "adapters", message)
        return reports, common.agree(message)
