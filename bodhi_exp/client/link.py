"""A link: the defence stages at one point of the model, with the server's decoding of their output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from bodhi_exp.client.rounding import Quantiser
from bodhi_exp.core.arrays import widened
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.linear import LinearMap
from bodhi_exp.core.streams import seeded_globally, stream
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.mechanisms.stage import MechanismStage, Stage, run_stage

Examples = Iterator[tuple[Tensor, Site]]


@dataclass(frozen=True)
class Passage:
    """The record of some rows' way through a link.

    Args:
        parts: What is sent of them. Each part has one row for each row of `values`.
        values: What the server unpacks from those, with the gradient of the client's stages.
        clean: The mechanism's input.
        noised: The mechanism's output.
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


def _predicts(slope: Tensor, step: Tensor, change: Tensor) -> bool:
    """Tell whether a gradient accounts for a fair part of the change that a step of the input made."""
    return bool((slope * step).sum() >= 0.2 * change.square().sum())


def _is_built_in(stage: Stage) -> bool:
    if isinstance(stage, MechanismStage):
        (mechanism,) = stage.mechanism
        return type(mechanism) is Noise and not isinstance(mechanism.scale, Sequence)
    return type(stage).__module__.startswith(f"{__package__}.")  # a codec's projection


class _Step(nn.Module):
    """A stage, and the linear maps that stand in for a decoder or a gradient that it lacks."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage
        self.inverse: nn.Module = nn.Identity()
        self.surrogate: nn.Module | None = None

    def forward(self, values: Tensor, site: Site) -> tuple[Tensor, Tensor]:
        """Return the stage's raw output, and the same as floats that carry a gradient."""
        output = run_stage(self.stage, values if self.surrogate is None else values.detach(), site)
        carried = _real(output)
        if not carried.isfinite().all():
            advice = "lower its scale, or use vlm.dtype=float32"
            raise InputError(f"The defence's values are not finite in {output.dtype}: {advice}.")
        if values.requires_grad and self.surrogate is not None:
            straight = self.surrogate(values.float())
            if straight.shape != carried.shape:
                raise InputError("A defence that changes the number of tokens needs a gradient.")
            carried = carried + (straight - straight.detach()).to(carried)
        return output, carried

    def _slope(self, values: Tensor, site: Site, weights: Tensor) -> Tensor:
        with torch.enable_grad():
            try:
                source = values.clone().requires_grad_()
                output = self(source, site)[1]
                return torch.autograd.grad(output, source, weights.to(output))[0].float()
            except RuntimeError:  # it has no gradient, or goes through NumPy
                return torch.zeros_like(values).float()

    def fit_gradient(self, public: Callable[[], Examples]) -> None:
        """Fit a stand-in gradient if autograd's fails to predict a coarse step, as with rounding."""
        values, site = next(public())
        noise = torch.from_numpy(stream(0, "step").standard_normal(values.shape)).float().to(values.device)
        step = 0.5 * values.float().std(dim=0, correction=0).median() * noise
        before, after = (self(x, site)[1].float() for x in (values, values + step.to(values)))
        change = after - before if after.shape == before.shape else before
        slope = self._slope(values, site, change)
        if slope.any() and _predicts(slope, step, change):
            return
        follows = change.shape == step.shape and (not change.any() or (change - step).norm() < step.norm())
        self.surrogate = nn.Identity() if follows else self._map(public, inverse=False)

    def fit_inverse(self, public: Callable[[], Examples]) -> None:
        """Fit a linear decoder for a stage that has none, and changes the width or gives integers."""
        values, site = next(public())
        output = self(values, site)[0]
        other_form = output.shape[1] != values.shape[1] or not output.is_floating_point()
        if other_form and isinstance(self.stage.decoder, nn.Identity):
            self.inverse = self._map(public, inverse=True)

    def _map(self, public: Callable[[], Examples], *, inverse: bool) -> nn.Module:
        pairs = [(values.float().cpu(), self(values, site)[1].float().cpu()) for values, site in public()]
        if any(len(before) != len(after) for before, after in pairs):  # only their means correspond
            pairs = [(before.mean(dim=0)[None], after.mean(dim=0)[None]) for before, after in pairs]
        inputs, outputs = (torch.cat(side) for side in zip(*pairs, strict=True))
        inputs, outputs = (outputs, inputs) if inverse else (inputs, outputs)
        return LinearMap.fit(inputs, outputs, torch.arange(len(inputs)) < len(inputs) // 5).as_layer()


class Link(nn.Module):
    """A projection, a noise mechanism and a rounding, applied in that order. Each is optional.

    Args:
        denoiser: Builds the server's noise filter from the mechanism's input for each public image.
    """

    def __init__(
        self,
        projection: Stage | None = None,
        mechanism: Stage | None = None,
        rounding: Quantiser | None = None,
        denoiser: Callable[[Sequence[Tensor]], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        stages = {"projection": projection, "mechanism": mechanism}
        steps = {name: _Step(stage) for name, stage in stages.items() if stage is not None}
        self.steps = nn.ModuleDict(steps)
        self.rounding, self._denoiser = rounding, denoiser

    @property
    def is_empty(self) -> bool:
        """Whether values pass through unchanged."""
        return not self.steps and self.rounding is None

    @property
    def has_built_in_rounding(self) -> bool:
        """Whether any rounding is the package's own."""
        return self.rounding is None or type(self.rounding) is Quantiser

    @property
    def is_built_in(self) -> bool:
        """Whether the link holds only the package's own codecs, and correct noise of one scale."""
        return self.has_built_in_rounding and all(_is_built_in(step.stage) for step in self._steps())

    def _steps(self) -> list[_Step]:
        return [step for step in self.steps.values() if isinstance(step, _Step)]

    def forward(self, values: Tensor, site: Site) -> Passage:
        """Run the client's side on values of shape (n, width). `site` seeds any random draws."""
        sent = clean = noised = values
        loss = torch.zeros((), device=values.device)
        for name, step in zip(self.steps, self._steps(), strict=True):
            before = _real(values)
            sent, values = step(before, site if name == "mechanism" else replace(site, sensitive=None))
            clean, noised = (before, values) if name == "mechanism" else (values, values)
            if torch.is_grad_enabled():
                loss = loss + step.stage.loss(widened(before), widened(values))
        parts = {"values": sent.detach()}
        if self.rounding is not None:
            parts = self.rounding.pack(values)
            values = self.rounding.unpack(parts) + (values - values.detach())
        return Passage(parts, values, clean.detach(), noised.detach(), loss)

    def before_rounding(self, values: Tensor, site: Site) -> Tensor:
        """Return the output of the projection and the mechanism, in the very type that they give."""
        sent = values
        for step in self._steps():
            sent, values = step(_real(values), site)
        return sent

    def unpack(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Return the numbers in a message's parts, not yet decoded. An attacker starts from these."""
        if self.rounding is not None:
            return self.rounding.unpack(parts)
        return parts["values"] if parts["values"].element_size() > 1 else parts["values"].float()

    def decode(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Run the server's side: map unpacked values back to the model's width, shape (n, width)."""
        for step in reversed(self._steps()):
            values = step.inverse(step.stage.decoder(values.float()))
        return values.to(dtype)

    def decoder_parameters(self) -> set[nn.Parameter]:
        """Return the parameters of the stages' decoders, which run on the server."""
        return {parameter for step in self._steps() for parameter in step.stage.decoder.parameters()}

    @torch.no_grad()
    def fit(
        self, public: Callable[[], Examples], device: torch.device, *, decodes: bool, at_cut: bool = False
    ) -> None:
        """Fit each stage on public images, as the stages before it leave them. They are read on demand.

        Args:
            decodes: Whether a model follows, which needs the width that came in.
            at_cut: Whether layers that are trained come before, which need a gradient.
        """

        def reaching(steps: Sequence[_Step]) -> Examples:
            for values, site in public():
                values = values.to(device)
                for step in steps:
                    values = step(_real(values), site)[1]
                yield _real(values), site

        def images(steps: Sequence[_Step]) -> list[Tensor]:
            return [values.float().cpu() for values, _ in reaching(steps)]

        steps = self._steps()
        for done, step in enumerate(steps):
            stage = step.stage
            if stage.needs_public:
                examples = images(steps[:done])
                with seeded_globally(stream(0, "fit")), torch.enable_grad():
                    stage.fit_images(examples)
            step.to(device)
            if decodes and not (isinstance(stage, MechanismStage) and isinstance(stage.mechanism[0], Noise)):
                step.fit_inverse(partial(reaching, steps[:done]))
                if at_cut or any(p.requires_grad for earlier in steps[:done] for p in earlier.parameters()):
                    step.fit_gradient(partial(reaching, steps[:done]))
                step.to(device)
        if self._denoiser is not None:
            steps[-1].inverse = self._denoiser(images(steps[:-1]))
        if self.rounding is not None:
            self.rounding.fit(torch.cat(images(steps)))
        self.to(device)
