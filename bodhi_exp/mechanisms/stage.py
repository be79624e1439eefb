"""A step of the client after pruning, which may change the width or the type of the values, and may learn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.identity import name_of
from bodhi_exp.core.rows import as_output, from_rows, to_rows
from bodhi_exp.core.streams import seeded_globally
from bodhi_exp.mechanisms.base import Mechanism, Site


class Stage(nn.Module):
    """A defence that may need public images, a decoder or a loss. A subclass must define `forward`.

    Fine-tuning trains the parameters that require a gradient.

    Attributes:
        decoder: The server's way back to the width that came in, with parameters of its own if any. If it is
            left as it is, and the stage changes the width or gives integers, a linear one is fitted.
    """

    keeps_precision: ClassVar[bool] = False  # or are its values first given the type of its parameters?

    def __init__(self) -> None:
        super().__init__()
        self.decoder: nn.Module = nn.Identity()

    def fit(self, public: Tensor) -> None:
        """Take statistics from the tokens of public images, shape (n, width), before any use."""

    def fit_images(self, public: Sequence[Tensor]) -> None:
        """Take statistics from public images, each of shape (tokens, width). By default `fit` gets all."""
        self.fit(torch.cat(list(public)))

    @property
    def needs_public(self) -> bool:
        """Whether the stage must be fitted to public images before it is used."""
        return type(self).fit is not Stage.fit or type(self).fit_images is not Stage.fit_images

    def forward(self, values: Tensor, site: Site) -> Tensor:
        """Return what is passed on for `values` of shape (n, width). Global random generators are seeded."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(values, site).")

    def loss(self, before: Tensor, after: Tensor) -> Tensor:
        """Return a term that fine-tuning adds to its loss, given what went in and came out."""
        return torch.zeros((), device=before.device)


class PlainStage(Stage):
    """A user's module or function. It gets a batch of one image, shaped as the encoder gave it."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: Tensor, site: Site) -> Tensor:
        try:
            batch = from_rows(values, site.grid, site.rank, site.shape)
            output = as_output(self.function(batch), "The defence")
        except ValueError as error:
            if "more than 1 value per channel" in str(error):
                advice = "put its batch norms in evaluation mode, with .eval()"
                raise InputError(
                    f"The defence needs a batch. A client sends one image at a time: {advice}."
                ) from None
            raise
        rows = to_rows(output[0] if len(output) == 1 else output, site.shape, site.grid)[0]
        channels_first = len(rows) != len(values) == rows.shape[1] > 1 and len(rows) > 1  # as (C, h * w)
        return rows.T if channels_first else rows

    def batch_effect(self, first: Tensor, second: Tensor, site: Site) -> float:
        """Return how far the output for one image's rows moves when another image shares its batch."""

        def output(*images: Tensor) -> Tensor:
            batch = [from_rows(_as_taken(self, rows), site.grid, site.rank, site.shape) for rows in images]
            with seeded_globally(site.stream()):
                return as_output(self.function(torch.cat(batch)), "The defence")[0].cpu().double()

        return float((output(first, first) - output(first, second)).norm())


class MechanismStage(Stage):
    """A mechanism as a stage. Gradients pass through its `clip` if it has one, and never its noise.

    Args:
        on_cpu: Give it its values on the CPU, as visual tokens are.
    """

    keeps_precision = True

    def __init__(self, mechanism: Mechanism, *, on_cpu: bool = False) -> None:
        super().__init__()
        self.mechanism = [mechanism]  # in a list, so that torch leaves it alone if it is a module
        self.on_cpu = on_cpu

    def forward(self, values: Tensor, site: Site) -> Tensor:
        (mechanism,) = self.mechanism
        given = values.detach().to("cpu" if self.on_cpu else values.device, copy=True)
        noised = as_output(mechanism.apply(given, site), "The mechanism").detach()
        # NumPy's arithmetic widens its results.
        widened = noised.is_floating_point() and noised.element_size() > values.element_size()
        noised = noised.reshape(-1, noised.shape[-1]).to(values.device, values.dtype if widened else None)
        if not (values.requires_grad and noised.shape == values.shape and hasattr(mechanism, "clip")):
            return noised
        clipped: Tensor = mechanism.clip(values).to(noised)
        return noised + (clipped - clipped.detach())


def is_mechanism(component: object) -> bool:
    """Tell whether it has `apply(values, site)`. Every module has an `apply` that means something else."""
    return isinstance(component, Mechanism) and getattr(type(component), "apply", None) is not nn.Module.apply


def as_stage(component: Any, *, on_cpu: bool = False) -> Stage:
    """Return a stage, a mechanism, a module or a function as a stage."""
    if isinstance(component, Stage):
        return component
    if isinstance(component, type) or not (is_mechanism(component) or callable(component)):
        advice = "give a module, a function of a tensor, or an object with apply(values, site)"
        raise InputError(f"The defence is {component!r:.60}: {advice}.")
    return MechanismStage(component, on_cpu=on_cpu) if is_mechanism(component) else PlainStage(component)


def _as_taken(stage: Stage, values: Tensor) -> Tensor:
    """Return a copy, since a stage may work in place, in the type of the stage's weights."""
    weights = [] if stage.keeps_precision else [p.dtype for p in stage.parameters() if p.is_floating_point()]
    return values.to(weights[0] if weights else values.dtype, copy=True)


def run_stage(stage: Stage, values: Tensor, site: Site) -> Tensor:
    """Run a stage under the site's seed. What it returns is sent in the type that it has."""
    if site.sensitive is not None:
        rows = site.sensitive.to(values.device)
        if not rows.any():
            return values
        changed = run_stage(stage, values[rows], replace(site, sensitive=None))
        if changed.shape != values[rows].shape or not changed.is_floating_point():
            raise InputError(
                "noise_regions needs a mechanism that keeps the tokens' number and width, in floats."
            )
        return values.index_put((rows,), changed.to(values))
    with seeded_globally(site.stream()):
        output = as_output(stage(_as_taken(stage, values), site), name_of(stage))
    if output.ndim != 2:
        raise InputError(f"{name_of(stage)} returned the shape {tuple(output.shape)}: give (n, width).")
    return output


@dataclass(frozen=True)
class _Applied:
    stage: Stage

    @torch.no_grad()
    def apply(self, values: Tensor, site: Site) -> Tensor:
        """Run the stage on the values, without gradients."""
        return run_stage(self.stage, values, site)


def as_mechanism(component: Any) -> Mechanism:
    """Return a stage, a mechanism, a module or a function as a mechanism, for the audit."""
    if is_mechanism(component):
        mechanism: Mechanism = component
        return mechanism
    stage = as_stage(component)
    require((not stage.needs_public, f"{name_of(stage)} needs public images, which an audit does not have."))
    return _Applied(stage)
