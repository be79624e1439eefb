"""The noise that a client adds: to the visual tokens before the decoder, or to every position at the cut."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

from torch import Tensor, nn

from bodhi_exp.core.errors import require
from bodhi_exp.mechanisms.base import Mechanism, Site
from bodhi_exp.mechanisms.noise import NoNoise
from bodhi_exp.training.paradigms import Layout
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import Prompt

Place = Literal["tokens", "cut"]


@dataclass(frozen=True)
class Noising:
    """Every `occasion` has a draw of its own."""

    mechanism: Mechanism = field(default_factory=NoNoise)
    place: Place = "tokens"
    seed: int = 0

    @property
    def is_on(self) -> bool:
        return not isinstance(self.mechanism, NoNoise)

    def check(self, layout: Layout) -> None:
        problem = "task.noise_at=cut needs a cut: use paradigm=split or u_shaped, or task.noise_at=tokens."
        require((layout.cuts or self.place == "tokens", problem))

    def apply(self, values: Tensor, occasion: str) -> Tensor:
        noised = self.mechanism.apply(values.detach().clone(), Site(self.seed, occasion)).to(values)
        advice = "lower its scale, or use vlm.dtype=float32"
        require((noised.isfinite().all(), f"The noised values are not finite in {values.dtype}: {advice}."))
        return noised

    def clipped(self, values: Tensor) -> Tensor:
        """Return what the noise is added to, through which a gradient at the cut flows back."""
        return self.mechanism.clip(values).to(values) if hasattr(self.mechanism, "clip") else values

    def prompt(self, prompt: Prompt, occasion: str) -> Prompt:
        if self.place != "tokens" or not self.is_on:
            return prompt
        return replace(
            prompt, visual=replace(prompt.visual, tokens=self.apply(prompt.visual.tokens, occasion))
        )

    @contextmanager
    def inside(self, vlm: Vlm, layout: Layout, occasion: str) -> Iterator[None]:
        """Noise the cut of a whole model, while it answers one question."""
        calls = count()

        def noise(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return self.apply(output[0], f"{occasion} {next(calls)}")[None]

        with vlm.decoder.layers[layout.front[-1]].register_forward_hook(noise):
            yield
