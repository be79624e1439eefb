"""FSHA's server: it trains a pilot to be easy to decode, and steers the client toward it through the gradients."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from bodhi_exp.attacks.oracle import as_own
from bodhi_exp.attacks.pixels.critic import Critic
from bodhi_exp.attacks.pixels.decoder import to_patches
from bodhi_exp.client.message import Message
from bodhi_exp.client.pipeline import Request, Sent
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import require
from bodhi_exp.core.linear import moments
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.training.channel import Channel
from bodhi_exp.training.learner import Learner
from bodhi_exp.training.plan import Plan

VICTIM = 1  # the client's rank
_PATCH_SIDE, _DECODER_RATE, _CRITIC_STEPS = 4, 1e-2, 3
_BATCH_SIZE, _EXAMPLE_IMAGES = 4, 256
# The critic's own gradient would round to zero in float16. The client clips it and runs Adam, so any length steers.
_GRADIENT_NORM = 256.0


class Pilot:
    """The server's own copy of the client's layers, trained so that their output is easy to decode."""

    def __init__(self, learner: Learner, pipeline: VlmPipeline) -> None:
        self.learner, self.pipeline = learner, pipeline

    def _send(self, questions: Sequence[Question], key: str) -> tuple[Tensor, Sent]:
        """Return the visual positions of a batch, shape (positions, width), and all that was sent."""
        requests = [as_own(Request.of(q, f"{q.key} {key} {n}")) for n, q in enumerate(questions)]
        front = partial(self.learner.forward, range(self.pipeline.cut), noise_key=key)
        sent = self.pipeline.send(requests, key, front)
        return sent.passage.values[sent.message.parts["is_visual"]].float(), sent

    def pretrain(self, public: Sequence[Question], images: Sequence[Tensor], steps: int, rate: float) -> None:
        """Train the adapters and a linear decoder together, to give each token's patch back."""
        decoder, changes = None, torch.stack([*images])
        changes -= changes.mean(dim=0)
        for step in track(range(steps), "Training the pilot"):
            rows = stream(self.pipeline.seed, "pilot", step).integers(len(public), size=_BATCH_SIZE).tolist()
            tokens, sent = self._send([public[row] for row in rows], f"pilot {step}")
            patches = []
            for row, visual in zip(rows, sent.visuals, strict=True):
                own = to_patches(changes[row][None], visual.grid, _PATCH_SIDE)[0]
                # A class token, or an overview's, is to give the mean patch.
                patches.append(
                    torch.cat([own, own.mean(dim=0, keepdim=True)])[visual.pruned.cells.clamp(min=-1)]
                )
            targets = torch.cat(patches).to(tokens)
            require((len(targets) == len(tokens), "FSHA needs a defence that keeps the number of tokens."))
            if decoder is None:
                decoder = nn.Linear(tokens.shape[1], targets.shape[1], device=tokens.device)
                nn.init.zeros_(decoder.weight)
                optimiser = torch.optim.Adam(decoder.parameters(), _DECODER_RATE)
            mean, spread = moments(tokens.detach())
            decoded = decoder((tokens - mean) / spread) / len(mean) ** 0.5
            # A sum, since the gradient of a mean over so many pixels is too small for float16, even once scaled.
            self.learner.add_loss((decoded - targets).square().sum() / len(tokens))
            self.learner.step(rate * min(1.0, 2 * (1 - step / steps)))
            optimiser.step()
            optimiser.zero_grad()

    @torch.no_grad()
    def examples(self, public: Sequence[Question]) -> Tensor:
        """Return the visual positions of many public images, shape (positions, width)."""
        self.learner.vlm.model.eval()
        chosen = public[:: math.ceil(len(public) / _EXAMPLE_IMAGES)]
        starts = range(0, len(chosen), _BATCH_SIZE)
        return torch.cat([self._send(chosen[n : n + _BATCH_SIZE], f"example {n}")[0] for n in starts])


def hijack(channel: Channel, pipeline: VlmPipeline, wanted: Tensor, plan: Plan) -> None:
    """Play the server, but answer with gradients that pull the client's activations toward the pilot's.

    Args:
        pipeline: The pilot's, whose link reads the client's messages.
        wanted: The pilot's visual positions for public images, shape (positions, width).
    """
    vlm, link, (mean, spread) = pipeline.vlm, pipeline.links.cut, moments(wanted)
    real, critic = (wanted - mean) / spread, Critic(wanted.shape[1], vlm.device)
    for _ in track(range(plan.schedule.steps), "Steering the client"):
        if plan.low_memory:
            channel.call(VICTIM)
        message = Message(channel.receive(VICTIM, "activations"))
        values = link.unpack(message.parts).to(vlm.device, torch.float32).requires_grad_()
        if not plan.layout.server_has_head:
            # The client waits for activations, and its gradients are of no use.
            channel.send(VICTIM, "activations", {"values": link.decode(values, vlm.model.dtype)})
            channel.receive(VICTIM, "gradients")
        fake = (values[message.parts["is_visual"].to(vlm.device)] - mean) / spread
        critic.learn(real, fake, _CRITIC_STEPS)
        (gradient,) = torch.autograd.grad(-critic(fake), values)
        gradient *= _GRADIENT_NORM / gradient.norm().clamp(min=1e-30)
        channel.send(VICTIM, "gradients", {"values": gradient.to(vlm.model.dtype), "loss": torch.ones(())})
        channel.receive(VICTIM, "norm")
        channel.send(VICTIM, "norm", {"squared": torch.zeros((), dtype=torch.float64)})
