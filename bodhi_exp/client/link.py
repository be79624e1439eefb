"""The stages at one place, from the client's values to packed parts, and on the server back again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bodhi_exp.client.rounding import Quantiser
from bodhi_exp.core.arrays import widened
from bodhi_exp.core.errors import require
from bodhi_exp.core.linear import LinearMap
from bodhi_exp.core.streams import seeded_globally, stream
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.mechanisms.stage import MechanismStage, Stage, run_stage

Examples = Iterator[tuple[Tensor, Site]]


@dataclass(frozen=True)
class Passage:
    """Some rows on their way through a link.

    Args:
        parts: What is sent of them. Each part has one row for each row of `values`.
        values: What the server unpacks from those, with the gradient of the client's stages.
        clean: The mechanism's input.
        noised: Its output.
        loss: The sum of the stages' own losses, or 0 outside training.
    """

    parts: Tensors
    values: Tensor
    clean: Tensor
    noised: Tensor
    loss: Tensor


def _real(values: Tensor) -> Tensor:
    """Integers, and floats of one byte, are only a way to store numbers."""
    return values if values.is_floating_point() and values.element_size() > 1 else values.float()


def _reaches(output: Tensor, values: Tensor) -> bool:
    """Tell whether any gradient gets from a stage's output to its input. Rounding lets none through."""
    if not output.requires_grad:
        return False
    weights = torch.linspace(1, 2, output.numel(), device=output.device).view_as(output).to(output)
    (gradient,) = torch.autograd.grad(output, values, weights, retain_graph=True, allow_unused=True)
    return gradient is not None and bool(gradient.any())


class _Step(nn.Module):
    """A stage, and the linear maps that stand in for a decoder or a gradient that it lacks."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage
        self.inverse: nn.Module = nn.Identity()
        self.surrogate: nn.Module = nn.Identity()

    def forward(self, values: Tensor, site: Site) -> tuple[Tensor, Tensor]:
        """Return the stage's output as it is, and the same as floats that carry a gradient."""
        output = run_stage(self.stage, values, site)
        carried = _real(output)
        advice = "lower its scale, or use vlm.dtype=float32"
        require(
            (carried.isfinite().all(), f"The defence's values are not finite in {output.dtype}: {advice}.")
        )
        if values.requires_grad and not _reaches(carried, values):
            straight = self.surrogate(values.float())
            require(
                (
                    straight.shape == carried.shape,
                    "A defence that changes the number of tokens needs a gradient.",
                )
            )
            carried = carried + (straight - straight.detach()).to(carried)
        return output, carried

    def fit_maps(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
        if any(len(x) != len(y) for x, y in zip(before, after, strict=True)):  # only their means correspond
            before, after = ([x.float().mean(dim=0, keepdim=True) for x in side] for side in (before, after))
        inputs, outputs = (torch.cat([x.float().cpu() for x in side]) for side in (before, after))
        held_out = torch.arange(len(inputs)) < len(inputs) // 5
        self.surrogate = LinearMap.fit(inputs, outputs, held_out).as_layer()
        if isinstance(self.stage.decoder, nn.Identity):
            self.inverse = LinearMap.fit(outputs, inputs, held_out).as_layer()


class Link(nn.Module):
    """A projection, a mechanism and a rounding, each of them optional."""

    def __init__(
        self,
        projection: Stage | None = None,
        mechanism: Stage | None = None,
        rounding: Quantiser | None = None,
    ) -> None:
        super().__init__()
        stages = {"projection": projection, "mechanism": mechanism}
        self.steps = nn.ModuleDict(
            {name: _Step(stage) for name, stage in stages.items() if stage is not None}
        )
        self.rounding = rounding

    @property
    def is_empty(self) -> bool:
        return not self.steps and self.rounding is None

    def _steps(self) -> list[_Step]:
        return [step for step in self.steps.values() if isinstance(step, _Step)]

    def forward(self, values: Tensor, site: Site) -> Passage:
        sent = clean = noised = values
        loss = torch.zeros((), device=values.device)
        for name, step in zip(self.steps, self._steps(), strict=True):
            before = _real(values)
            sent, values = step(before, site)
            clean, noised = (before, values) if name == "mechanism" else (values, values)
            if torch.is_grad_enabled():
                loss = loss + step.stage.loss(widened(before), widened(values))
        parts = {"values": sent.detach()} if self.rounding is None else self.rounding.pack(values)
        if self.rounding is not None:
            values = self.rounding.unpack(parts) + (values - values.detach())
        return Passage(parts, values, clean.detach(), noised.detach(), loss)

    def unpack(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Return the numbers in a message's parts. Nothing is lost: an attacker starts from these."""
        if self.rounding is not None:
            return self.rounding.unpack(parts)
        return parts["values"] if parts["values"].element_size() > 1 else parts["values"].float()

    def decode(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Return unpacked values at the width that came in, for the rest of the model."""
        for step in reversed(self._steps()):
            values = step.inverse(step.stage.decoder(values.float()))
        return values.to(dtype)

    def decoder_parameters(self) -> set[nn.Parameter]:
        return {parameter for step in self._steps() for parameter in step.stage.decoder.parameters()}

    @torch.no_grad()
    def fit(self, public: Callable[[], Examples], device: torch.device, *, decodes: bool) -> None:
        """Fit each part on what the parts before it make of public images. Those are encoded only if needed.

        Args:
            decodes: Whether a model follows, which needs the width that came in.
        """

        def reaching(steps: Sequence[_Step]) -> Examples:
            for values, site in public():
                values = values.to(device)
                for step in steps:
                    values = step(_real(values), site)[1]
                yield _real(values), site

        steps = self._steps()
        for done, step in enumerate(steps):
            stage = step.stage
            if type(stage).fit is not Stage.fit:
                rows = torch.cat([values.float().cpu() for values, _ in reaching(steps[:done])])
                with seeded_globally(stream(0, "fit")):
                    stage.fit(rows)
            step.to(device)
            if decodes and not (isinstance(stage, MechanismStage) and isinstance(stage.mechanism[0], Noise)):
                values, site = next(reaching(steps[:done]))
                output = step(values, site)[0]
                if output.shape[1] != values.shape[1] or not output.is_floating_point():
                    pairs = [(x, step(x, place)[1]) for x, place in reaching(steps[:done])]
                    step.fit_maps(*zip(*pairs, strict=True))
                    step.to(device)
        if self.rounding is not None:
            self.rounding.fit(torch.cat([values.float().cpu() for values, _ in reaching(steps)]))
        self.to(device)
