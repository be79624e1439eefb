"""FORA (Xu et al., 2024): build a substitute client from what is observed, and invert that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.critic import Critic, multi_kernel_mmd
from bodhi_exp.attacks.decoder import Decoder
from bodhi_exp.attacks.received import Received
from bodhi_exp.attacks.reconstruction import Reconstruction, Scorer
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.core.errors import at_least
from bodhi_exp.core.linear import moments
from bodhi_exp.core.streams import seeded_torch

_TOKENS, _HIDDEN, _RATE, _CRITIC_WEIGHT = 256, 128, 3e-4, 0.01


def align(own: Tensor, observed: Tensor, steps: int) -> Callable[[Tensor], Tensor]:
    """Train the substitute's last layers, so that its tokens are distributed as the observed ones are."""
    (own_mean, own_spread), (mean, spread), width = moments(own), moments(observed), own.shape[1]
    source, target = (own - own_mean) / own_spread, (observed - mean) / spread
    change = nn.Sequential(nn.Linear(width, _HIDDEN), nn.GELU(), last := nn.Linear(_HIDDEN, width))
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    critic, optimiser = Critic(width, own.device), torch.optim.Adam(change.parameters(), _RATE)
    for _ in range(steps):
        fake, real = (tokens[torch.randint(len(tokens), (_TOKENS,))] for tokens in (source, target))
        fake = fake + change(fake)
        critic.learn(real, fake, 1)
        optimiser.zero_grad()
        (multi_kernel_mmd(fake, real) - _CRITIC_WEIGHT * critic(fake)).backward()
        optimiser.step()

    @torch.no_grad()
    def substitute(tokens: Tensor) -> Tensor:
        standard = (tokens.float() - own_mean) / own_spread
        aligned: Tensor = (standard + change(standard)) * spread + mean
        return aligned

    return substitute


def invert_substitute(
    sent: Sequence[Received], own: Sequence[Received], public: Tensor, steps: int
) -> Iterator[Tensor]:
    """Yield an image for each that was sent. `own` is the untuned public model's output for `public`."""
    ours, observed = (torch.cat([one.values for one in side]).float() for side in (own, sent))
    substitute = align(ours, observed, steps)
    return map(Decoder([replace(one, values=substitute(one.values)) for one in own], public), sent)


@dataclass(frozen=True, kw_only=True)
class Fora(Reconstruction):
    """The substitute trains for `steps` steps."""

    steps: int = 200

    title = "FORA"
    threat = (
        "An honest but curious server sees the activations at the cut, and never queries the client. It has public "
        "images and knows the defence. Its substitute starts from the public model, without the client's adapter."
    )
    paradigms = ("split", "u_shaped")
    elsewhere = "it imitates a client's layers from their activations, so it needs a cut"

    def conditions(self) -> list[tuple[object, str]]:
        return [*super().conditions(), at_least("attack.steps", self.steps, 0)]

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        return ()

    def run(self, scenario: Scenario) -> Result:
        scorer = Scorer(self, scenario)
        substitute = replace(scenario, pipeline=replace(scenario.pipeline, adapter=None), control=None)
        for public, victims in scenario.splits(scenario.images):
            images, (own, sent) = self.pixels(public), substitute.adapted(public, scenario.intercept(victims))
            with seeded_torch(scenario.seed, "fora"):
                guesses = invert_substitute(sent, own, images, self.steps)
            scorer.add(victims, guesses, images, sent)
        untuned = (
            "No adapter was given, so the client is the public model, and the substitute has little to learn."
        )
        return replace(scorer.result(), notes=[] if scenario.pipeline.adapter else [untuned])
