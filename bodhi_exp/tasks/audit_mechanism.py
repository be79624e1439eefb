"""Test the `mechanism` as a black box, against the declared epsilon and delta."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from itertools import count
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from bodhi_exp.audit.blackbox import audit as blackbox
from bodhi_exp.core.errors import one_of, require
from bodhi_exp.core.identity import name_of
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import ADJACENCIES, Noise
from bodhi_exp.mechanisms.stage import Stage, as_mechanism, is_mechanism
from bodhi_exp.reporting.page import Block, Page, Table, Text
from bodhi_exp.tasks.base import Context, Outcome, ready
from bodhi_exp.tasks.unused import Unused, because, of_noise

_LIMITS = [
    "The bound is for one input, and not for an image of many such vectors.",
    "A budget that is not refuted is not proved: other inputs, a better test or more trials may break it.",
    "Events rarer than about one in the number of trials cannot be seen, and nor can a weak generator of noise.",
]


def unused(mechanism: Any, **_: Any) -> dict[str, Unused]:
    """Return the settings that these arguments leave unused."""
    of_built_ins = [
        field.name for field in fields(Noise) if field.name not in ("epsilon", "delta", "adjacency")
    ]
    reason = f"the mechanism, {name_of(mechanism)}, does not refer to it"
    own = {name: replace(why, misleads=False) for name, why in of_noise("mechanism", mechanism).items()}
    return own | because(reason, *of_built_ins, when=not isinstance(mechanism, Noise))


def _as_function(mechanism: Any, context: Context) -> Callable[[Tensor], Any]:
    """Return a function of a batch. A built-in kind of mechanism gets a site of its own for every call."""
    if callable(mechanism) and not is_mechanism(mechanism) and not isinstance(mechanism, Stage):
        function: Callable[[Tensor], Any] = mechanism
        return mechanism.to(context.device) if isinstance(mechanism, nn.Module) else function
    applied, calls = as_mechanism(mechanism), count()

    def apply(rows: Tensor) -> Tensor:
        return applied.apply(rows.reshape(-1, rows.shape[-1]), Site(context.seed, f"call {next(calls)}"))

    never_clips = isinstance(mechanism, Noise) and mechanism.clip_norm is None
    if getattr(mechanism, "clip_scope", None) == "image" and not never_clips:
        return lambda batch: torch.stack([apply(image) for image in batch])
    return lambda batch: apply(batch).reshape(len(batch), -1)


def _declared_mu(mechanism: Any, epsilon: float, delta: float | None) -> float | None:
    if not isinstance(mechanism, Noise) or mechanism.family != "gaussian" or not delta:
        return None
    return 2 / Noise(family="gaussian", epsilon=epsilon, delta=delta, clip_norm=1).noise_scale


def audit_mechanism(
    context: Context,
    *,
    mechanism: Any,
    epsilon: float,
    delta: float | None = None,
    adjacency: str = "replace",
    alpha: float = 0.05,
    fail_on_violation: bool = False,
    shape: Sequence[int] = (64,),
    trials: int = 20_000,
    mu: float | None = None,
) -> Outcome:
    """Find a lower bound on a mechanism's epsilon from its outputs alone, and test the declared one.

    `conf/task/audit_mechanism.yaml` explains the options.
    """
    function, mu = (
        _as_function(mechanism, context),
        _declared_mu(mechanism, epsilon, delta) if mu is None else mu,
    )
    per_vector = isinstance(mechanism, Noise) and mechanism.clip_scope == "vector"
    advice = f"give task.shape={list(shape[-1:])}, or clip_scope=image"
    require(
        one_of("adjacency", adjacency, ADJACENCIES),
        (not per_vector or math.prod(shape[:-1]) == 1, f"This noise's epsilon is for one vector: {advice}."),
    )
    if context.dry_run:
        blackbox.check_settings(function, shape, epsilon, delta or 0.0, trials, alpha, mu)
        return ready({"trials": trials})
    bound = blackbox.audit_mechanism(
        function, shape, epsilon, delta or 0.0, trials, None, alpha, context.seed, mu=mu, adjacency=adjacency
    )
    violated = bound.verdict == blackbox.VIOLATED
    lead = [
        f"{name_of(mechanism)} has an epsilon of at least {bound.epsilon_lower:.3g} at delta = {delta or 0:g}, "
        f"and a mu of at least {bound.mu_lower:.3g}. It was tested against the setting epsilon={epsilon:g}"
        + ("." if mu is None else f", which for Gaussian noise is mu = {mu:.3g}."),
        *["scale sets the noise and declares no budget: give the one to test as epsilon."]
        * (violated and isinstance(mechanism, Noise) and mechanism.scale is not None),
        *bound.findings,
    ]
    inputs = pd.DataFrame(
        {name: x.flatten().numpy() for name, x in zip(("first", "second"), bound.inputs, strict=True)}
    )
    certainty = f"A correct mechanism is called violated at most {100 * alpha:g}% of the time."
    neighbours = f"Neighbours differ by replacing an input by {ADJACENCIES[adjacency][1]}."
    blocks: list[Block] = [
        Text("What this does and does not mean", bullets=[certainty, neighbours, *_LIMITS]),
        Text("The inputs", ["inputs.csv has the two inputs that were told apart best, flattened."]),
        Table("inputs", "", inputs),
    ]
    title = (
        "Violated: the outputs give away more than the budget allows"
        if violated
        else "Not refuted, which is no proof"
    )
    return Outcome(
        {"verdict": bound.verdict, **bound.metrics, "flagged": int(violated)},
        Page(title, lead, blocks, "bad" if violated else "unsure"),
        ["verdict", "epsilon_lower", "mu_lower"],
        violation=fail_on_violation and violated,
        findings=bound.findings,
    )
