"""A step of the client after pruning, which may change the width or the type of the values, and may learn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import name_of
from bodhi_exp.core.rows import as_output, from_rows, to_rows
from bodhi_exp.core.streams import seeded_globally
from bodhi_exp.mechanisms.base import Mechanism, Site


class Stage(nn.Module):
    """Subclass it for a defence that needs public images, a decoder or a loss. Only `forward` is required.

    Fine-tuning trains the parameters that require a gradient.

    Attributes:
        decoder: The server's way back to the width that came in, with parameters of its own if any. If it is
            left as it is, and the stage changes the width or gives integers, a linear one is fitted.
    """

    def __init__(self) -> None:
        super().__init__()
        self.decoder: nn.Module = nn.Identity()

    def fit(self, public: Tensor) -> None:
        """Take statistics from the tokens of public images, shape (n, width), before any use."""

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
        batch = from_rows(values, site.grid, site.rank).clone()  # it may work in place
        try:
            result = self.function(batch)
        except RuntimeError:
            if not batch.requires_grad:
                raise
            result = self.function(from_rows(values, site.grid, site.rank).detach().clone())  # as NumPy needs
        output = as_output(result, "The defence")
        return to_rows(output[0] if len(output) == 1 else output)[0]


class MechanismStage(Stage):
    """A mechanism. It is noise to a gradient, which passes straight through it, and through any `clip` of its."""

    def __init__(self, mechanism: Mechanism) -> None:
        super().__init__()
        self.mechanism = [mechanism]  # in a list, so that torch leaves it alone if it is a module

    def forward(self, values: Tensor, site: Site) -> Tensor:
        (mechanism,) = self.mechanism
        noised = as_output(mechanism.apply(values.detach().cpu().clone(), site), "The mechanism").detach()
        widened = (
            noised.is_floating_point() and noised.element_size() > values.element_size()
        )  # as NumPy does
        noised = noised.reshape(-1, noised.shape[-1]).to(values.device, values.dtype if widened else None)
        if not (values.requires_grad and noised.shape == values.shape and hasattr(mechanism, "clip")):
            return noised
        clipped: Tensor = mechanism.clip(values).to(noised)
        return noised + (clipped - clipped.detach())


def is_mechanism(component: object) -> bool:
    """Tell whether it has `apply(values, site)`. Every module has an `apply` that means something else."""
    return isinstance(component, Mechanism) and getattr(type(component), "apply", None) is not nn.Module.apply


def as_stage(component: Any) -> Stage:
    """Return a stage, a mechanism, a module or a function as a stage."""
    if isinstance(component, Stage):
        return component
    advice = "give a module, a function of a tensor, or an object with apply(values, site)"
    usable = is_mechanism(component) or (callable(component) and not isinstance(component, type))
    require((usable, f"The defence is {component!r:.60}: {advice}."))
    return MechanismStage(component) if is_mechanism(component) else PlainStage(component)


def run_stage(stage: Stage, values: Tensor, site: Site) -> Tensor:
    """Run a stage under the site's seed. Modules work in float32, and half precision is sent as it came."""
    half = values.is_floating_point() and values.element_size() < 4 and not isinstance(stage, MechanismStage)
    with seeded_globally(site.stream()):
        output = as_output(stage(values.float() if half else values, site), name_of(stage))
    require(
        (output.ndim == 2, f"{name_of(stage)} returned the shape {tuple(output.shape)}: give (n, width).")
    )
    return output.to(values.dtype) if half and output.dtype == torch.float32 else output


@dataclass(frozen=True)
class _Applied:
    stage: Stage

    @torch.no_grad()
    def apply(self, values: Tensor, site: Site) -> Tensor:
        return run_stage(self.stage, values, site)


def as_mechanism(component: Any) -> Mechanism:
    """Return any of them as a mechanism, for the audit."""
    if is_mechanism(component):
        mechanism: Mechanism = component
        return mechanism
    stage = as_stage(component)
    require(
        (type(stage).fit is Stage.fit, f"{name_of(stage)} needs public images, which an audit does not have.")
    )
    return _Applied(stage)
