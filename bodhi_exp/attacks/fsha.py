"""FSHA (Pasquini et al., 2021): a malicious server trains the client into a space that it can decode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.critic import Critic
from bodhi_exp.attacks.decoder import Decoder, to_patches
from bodhi_exp.attacks.reconstruction import Reconstruction, Tally
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.space import moments
from bodhi_exp.attacks.system import VlmSystem
from bodhi_exp.core.errors import at_least, positive
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import seeded_torch, stream
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.training.channel import SERVER, Channel
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import run_in_process
from bodhi_exp.training.part import Learner, with_only
from bodhi_exp.training.plan import Plan
from bodhi_exp.vlm.base import Vlm

_VICTIM = 1
_PATCH_SIDE, _DECODER_RATE, _CRITIC_STEPS = 4, 1e-2, 5


def _running(system: VlmSystem, vlm: Vlm) -> VlmSystem:
    """Return the system with a party's own copy of the model in it, as that stands."""
    vlm.model.eval()
    return replace(system, pruner=replace(system.pruner, vlm=vlm), adapter=None)


class Pilot:
    """The server's autoencoder: its own copy of the client's layers, behind the defence, and a linear decoder."""

    def __init__(
        self, learner: Learner, system: VlmSystem, public: Sequence[Question], images: Tensor
    ) -> None:
        self.learner, self._system, self._public = learner, system, public
        self._patches = to_patches(images - images.mean(dim=0), learner.vlm.grid, _PATCH_SIDE)
        self._decoder = nn.Linear(learner.vlm.config.text_config.hidden_size, self._patches.shape[-1])
        self._optimiser = torch.optim.Adam(self._decoder.to(learner.vlm.device).parameters(), _DECODER_RATE)
        nn.init.zeros_(self._decoder.weight)

    def tokens(self, turn: int, size: int, rate: float | None) -> Tensor:
        """Return the visual positions of a batch of public images. With a `rate`, also learn from it."""
        system, noising = self._system, self._system.noising
        rows = stream(system.pruner.seed, "pilot", turn).integers(len(self._public), size=size).tolist()
        pruned = [
            system.pruned(self._public[row], occasion=f" pilot {turn} {n}") for n, row in enumerate(rows)
        ]
        with torch.set_grad_enabled(rate is not None):
            batch = self.learner.vlm.batch([result.prompt for result in pruned])
            tokens = self.learner.forward(system.layout.front, batch, f"pilot {turn}").embeddings[
                batch.is_visual
            ]
        if noising.place == "cut":
            clipped = noising.clipped(tokens)
            tokens = noising.apply(tokens, f"pilot {turn}") + (clipped - clipped.detach())
        if rate is not None:
            targets = torch.cat(
                [self._patches[row][result.mask] for row, result in zip(rows, pruned, strict=True)]
            )
            mean, spread = moments(tokens.detach().float())
            decoded = self._decoder((tokens.float() - mean) / spread) / len(mean) ** 0.5
            (decoded - targets.to(decoded)).square().mean().backward()
            self.learner.step(rate)
            self._optimiser.step()
            self._optimiser.zero_grad()
        return tokens.detach().float()


def hijack(channel: Channel, pilot: Pilot, steps: int, rate: float, *, has_head: bool) -> None:
    """Play the server, but answer with gradients that pull the client's activations toward the pilot's.

    The pilot learns in the first half, and then holds still so that the client can catch up.
    """
    device, critic = pilot.learner.vlm.device, None
    for step in track(range(steps), "Steering the client"):
        message = channel.receive(_VICTIM, "activations")
        if not has_head:  # the client waits for activations, and then sends gradients that are of no use
            channel.send(_VICTIM, "activations", {"values": message["values"]})
            channel.receive(_VICTIM, "gradients")
        real = pilot.tokens(step, len(message["lengths"]), rate if step < steps / 2 else None)
        if critic is None:
            critic, (mean, spread) = Critic(real.shape[1], device), moments(real)
        values = message["values"].to(device, torch.float32).requires_grad_()
        fake = (values[message["is_visual"].to(device)] - mean) / spread
        critic.learn((real - mean) / spread, fake, _CRITIC_STEPS)
        (gradient,) = torch.autograd.grad(-critic(fake), values)
        channel.send(
            _VICTIM, "gradients", {"values": gradient.to(message["values"].dtype), "loss": torch.ones(())}
        )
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

    def run(self, scenario: Scenario) -> Result:
        system, (public, victims) = scenario.client, next(scenario.splits(scenario.images))
        vlm, images = system.pruner.vlm, self.pixels(public)
        plan = Plan(
            vlm=vlm,
            paradigm=replace(system.paradigm, clients=1),
            schedule=replace(scenario.schedule, rounds=1, steps=self.steps, accumulation=1),
            lora=system.adapter.lora(scenario.lora) if system.adapter else scenario.lora,
            noising=system.noising,
            folder=scenario.folder,
            settings={},
            seed=scenario.seed,
        )
        client = Client(plan, _VICTIM, victims, system.pruner.policy, scenario.cache, vlm.device)
        with seeded_torch(scenario.seed, "fsha"):
            copy = with_only(vlm, plan.layout.front, vlm.device, front=True, head=False)
            pilot = Pilot(
                Learner(copy, plan.lora.config(vlm.name), plan.schedule, plan.seed), system, public, images
            )
            for learner in (client.learner, pilot.learner) if system.adapter else ():
                assert system.adapter
                system.adapter.fill(learner.adapters, whole=False)
            has_head = plan.layout.server_has_head
            run_in_process(
                {
                    _VICTIM: lambda channel: client.train_round(channel, 0),
                    SERVER: lambda channel: hijack(
                        channel, pilot, self.steps, self.pilot_rate, has_head=has_head
                    ),
                }
            )
        decoder, results = Decoder(_running(system, copy).observe(public), images), []
        after = replace(scenario, system=_running(system, client.learner.vlm))
        for stage, decode in (
            (after, decoder),
            (scenario, decoder),
            (scenario, Decoder(scenario.query(public), images)),
        ):
            tally, sent = Tally(self, scenario), stage.intercept(victims)
            tally.add(victims, map(decode, sent), images, sent)
            results.append(tally.result())
        steered, unsteered, passive = results
        others = replace(unsteered.main, name="psnr_unsteered"), replace(passive.main, name="psnr_passive")
        return replace(steered, scores=[*steered.scores, *others])
