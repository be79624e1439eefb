"""FSHA (Pasquini et al., 2021): a malicious server trains the client into a space that it can decode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.critic import Critic
from bodhi_exp.attacks.decoder import Decoder, to_patches
from bodhi_exp.attacks.reconstruction import Reconstruction, Scorer
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.message import Message
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.core.errors import at_least, positive, require
from bodhi_exp.core.linear import moments
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import seeded_torch, stream
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.training.channel import SERVER, Channel
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import run_in_process
from bodhi_exp.training.learner import Learner
from bodhi_exp.training.plan import Plan
from bodhi_exp.vlm.adapters import assign
from bodhi_exp.vlm.layers import with_only

_VICTIM = 1
_PATCH_SIDE, _DECODER_RATE, _CRITIC_STEPS = 4, 1e-2, 5


def _trained(pipeline: Pipeline) -> Pipeline:
    """Return a party's pipeline with its model and its stages as they now stand."""
    pipeline.vlm.model.eval()
    trained = replace(pipeline, adapter=None)
    assign(trained.links.trainable(), pipeline.links.trainable())
    return trained


class Pilot:
    """The server's autoencoder: its own copy of the client's layers, behind the defence, and a linear decoder."""

    def __init__(
        self, learner: Learner, pipeline: Pipeline, public: Sequence[Question], images: Tensor
    ) -> None:
        self.learner, self.pipeline, self._public = learner, pipeline, public
        self._images = images - images.mean(dim=0)
        self._decoder: tuple[nn.Linear, torch.optim.Optimizer] | None = None

    def _learn(self, tokens: Tensor, targets: Tensor, rate: float) -> None:
        if self._decoder is None:
            layer = nn.Linear(tokens.shape[1], targets.shape[1], device=tokens.device)
            nn.init.zeros_(layer.weight)
            self._decoder = layer, torch.optim.Adam(layer.parameters(), _DECODER_RATE)
        (layer, optimiser), (mean, spread) = self._decoder, moments(tokens.detach())
        decoded = layer((tokens - mean) / spread) / len(mean) ** 0.5
        (decoded - targets.to(decoded)).square().mean().backward()
        self.learner.step(rate)
        optimiser.step()
        optimiser.zero_grad()

    def tokens(self, turn: int, size: int, rate: float | None) -> Tensor:
        """Return the visual positions of a batch of public images. With a `rate`, also learn from it."""
        pipeline, key = self.pipeline, f"pilot {turn}"
        rows = stream(pipeline.seed, "pilot", turn).integers(len(self._public), size=size).tolist()
        requests = [
            Request.of(self._public[row], f"{self._public[row].key} {key} {n}") for n, row in enumerate(rows)
        ]
        with torch.set_grad_enabled(rate is not None):
            sent = pipeline.send(
                requests, key, partial(self.learner.forward, range(pipeline.cut), noise_key=key)
            )
        tokens = sent.passage.values[sent.message.parts["is_visual"]].float()
        if rate is not None:
            targets = [
                to_patches(self._images[row][None], visual.grid, _PATCH_SIDE)[0, visual.pruned.mask]
                for row, visual in zip(rows, sent.visuals, strict=True)
            ]
            require(
                (
                    sum(map(len, targets)) == len(tokens),
                    "FSHA needs a defence that keeps the number of tokens.",
                )
            )
            self._learn(tokens, torch.cat(targets), rate)
        return tokens.detach()


def hijack(channel: Channel, pilot: Pilot, steps: int, rate: float, *, has_head: bool) -> None:
    """Play the server, but answer with gradients that pull the client's activations toward the pilot's.

    The pilot learns in the first half, and then holds still so that the client can catch up.
    """
    vlm, link, critic = pilot.learner.vlm, pilot.pipeline.links.cut, None
    for step in track(range(steps), "Steering the client"):
        message = Message(channel.receive(_VICTIM, "activations"))
        values = link.unpack(message.parts).to(vlm.device, torch.float32).requires_grad_()
        if not has_head:  # the client waits for activations, and then sends gradients that are of no use
            channel.send(_VICTIM, "activations", {"values": link.decode(values, vlm.model.dtype)})
            channel.receive(_VICTIM, "gradients")
        real = pilot.tokens(step, len(message.parts["lengths"]), rate if step < steps / 2 else None)
        if critic is None:
            critic, (mean, spread) = Critic(real.shape[1], vlm.device), moments(real)
        fake = (values[message.parts["is_visual"].to(vlm.device)] - mean) / spread
        critic.learn((real - mean) / spread, fake, _CRITIC_STEPS)
        (gradient,) = torch.autograd.grad(-critic(fake), values)
        channel.send(_VICTIM, "gradients", {"values": gradient.to(vlm.model.dtype), "loss": torch.ones(())})
        channel.receive(_VICTIM, "norm")
        channel.send(_VICTIM, "norm", {"squared": torch.zeros((), dtype=torch.float64)})


@dataclass(frozen=True, kw_only=True)
class Fsha(Reconstruction):
    """The victim takes `steps` micro-batches, at `schedule`'s batch size and learning rate. One fold is scored."""

    steps: int = 60
    pilot_rate: float = 3e-4

    title = "FSHA"
    threat = (
        "A malicious server sees the activations at the cut, and chooses the gradients that it returns. It has public "
        "images and the model from which the client starts, and knows the defence. It can steer only the client's "
        "adapters: the vision encoder and the pruner are frozen."
    )
    paradigms = ("split", "u_shaped")
    elsewhere = "it steers a client through the gradients at a cut, and here no gradient comes back"
    reads_recordings = False

    def conditions(self) -> list[tuple[object, str]]:
        checks = at_least("attack.steps", self.steps, 1), positive("attack.pilot_rate", self.pilot_rate)
        return [*super().conditions(), *checks]

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        optimiser = (
            f"schedule.{name}" for name in ("batch_size", "learning_rate", "warmup", "clip", "weight_decay")
        )
        return *optimiser, "paradigm.exact", "lora.dropout" if tuned else "lora"

    def run(self, scenario: Scenario) -> Result:
        pipeline, (public, victims) = scenario.pipeline, next(scenario.splits(scenario.images))
        vlm, adapter, images = pipeline.vlm, pipeline.adapter, self.pixels(public)
        plan = Plan(
            pipeline=pipeline,
            paradigm=replace(scenario.paradigm, clients=1),
            schedule=replace(scenario.schedule, rounds=1, steps=self.steps, accumulation=1),
            lora=scenario.lora.continuing(adapter),
            folder=scenario.folder,
            settings={},
        )
        pipeline.links  # noqa: B018  (fitted on the whole, untuned model)
        client = Client(plan, _VICTIM, victims, vlm.device)
        with seeded_torch(scenario.seed, "fsha"):
            copy = with_only(vlm, plan.layout.front, vlm.device, front=True, head=False)
            learner = Learner(copy, plan.lora.config(vlm.name), plan.schedule, plan.seed)
            pilot = Pilot(learner, replace(pipeline, encoder=copy), public, images)
            for party in (client.learner, learner) if adapter else ():
                assert adapter
                adapter.fill(party.adapters, whole=False)
            has_head = plan.layout.server_has_head
            run_in_process(
                {
                    _VICTIM: lambda channel: client.train_round(channel, 0),
                    SERVER: lambda channel: hijack(
                        channel, pilot, self.steps, self.pilot_rate, has_head=has_head
                    ),
                }
            )
        piloted, after = (
            replace(scenario, pipeline=_trained(p.pipeline), control=None) for p in (pilot, client)
        )
        results = []
        for attacker, victim in ((piloted, after), (piloted, scenario), (scenario, scenario)):
            scorer, (own, sent) = Scorer(self, scenario), attacker.adapted(public, victim.intercept(victims))
            scorer.add(victims, map(Decoder(own, images), sent), images, sent)
            results.append(scorer.result())
        steered, unsteered, passive = results
        others = replace(unsteered.main, name="psnr_unsteered"), replace(passive.main, name="psnr_passive")
        return replace(steered, scores=[*steered.scores, *others])
