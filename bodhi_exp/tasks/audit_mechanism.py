"""Test the `mechanism` as a black box, against the declared epsilon and delta."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import count
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor, nn

from bodhi_exp.audit.blackbox import audit as blackbox
from bodhi_exp.core.identity import name_of
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import ADJACENCIES, Noise
from bodhi_exp.mechanisms.stage import Stage, as_mechanism, is_mechanism
from bodhi_exp.reporting.page import Block, Page, Table, Text
from bodhi_exp.tasks.base import Context, Outcome, Task, ready
from bodhi_exp.tasks.unused import Unused, because, of_noise

_LIMITS = [
    "The bound is for one input, and not for an image of many such vectors.",
    "A budget that is not refuted is not proved: other inputs, a better test or more trials may break it.",
    "Events rarer than about one in the number of trials cannot be seen, and nor can a weak generator of noise.",
]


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


@dataclass(frozen=True, kw_only=True)
class audit_mechanism(Task):
    """Finds a lower bound on a mechanism's epsilon from its outputs alone, and tests the declared one.

    `conf/task/audit_mechanism.yaml` explains the options.
    """

    mechanism: Any
    epsilon: float
    delta: float | None = None
    adjacency: Literal["replace", "zero"] = "replace"
    alpha: float = 0.05
    fail_on_violation: bool = False
    shape: Sequence[int] = (64,)
    trials: int = 20_000
    mu: float | None = None

    def conditions(self) -> list[tuple[object, str]]:
        per_vector = isinstance(self.mechanism, Noise) and self.mechanism.clip_scope == "vector"
        advice = f"give task.shape={list(self.shape[-1:])}, or clip_scope=image"
        return [
            (
                not per_vector or math.prod(self.shape[:-1]) == 1,
                f"This noise's epsilon is for one vector: {advice}.",
            )
        ]

    def unused(self) -> dict[str, Unused]:
        if isinstance(self.mechanism, Noise):  # the task itself reads epsilon, so none misleads
            return {
                name: replace(why, misleads=False)
                for name, why in of_noise("mechanism", self.mechanism).items()
            }
        of_built_ins = [
            field.name for field in fields(Noise) if field.name not in ("epsilon", "delta", "adjacency")
        ]
        return because(f"the mechanism, {name_of(self.mechanism)}, does not refer to it", *of_built_ins)

    @property
    def _declared_mu(self) -> float | None:
        """The `mu` that is given or, for built-in Gaussian noise, the one that its epsilon and delta imply."""
        is_gaussian = isinstance(self.mechanism, Noise) and self.mechanism.family == "gaussian"
        if self.mu is not None or not is_gaussian or not self.delta:
            return self.mu
        return 2 / Noise(family="gaussian", epsilon=self.epsilon, delta=self.delta, clip_norm=1).noise_scale

    def dry_run(self, context: Context) -> Outcome:
        function, delta = _as_function(self.mechanism, context), self.delta or 0.0
        blackbox.check_settings(
            function, self.shape, self.epsilon, delta, self.trials, self.alpha, self._declared_mu
        )
        return ready({"trials": self.trials})

    def run(self, context: Context) -> Outcome:
        bound = blackbox.audit_mechanism(
            _as_function(self.mechanism, context),
            self.shape,
            self.epsilon,
            self.delta or 0.0,
            self.trials,
            alpha=self.alpha,
            seed=context.seed,
            mu=self._declared_mu,
            adjacency=self.adjacency,
        )
        violated = bound.verdict == blackbox.VIOLATED
        return Outcome(
            {"verdict": bound.verdict, **bound.metrics, "flagged": int(violated)},
            self._page(bound, violated=violated),
            ["verdict", "epsilon_lower", "mu_lower"],
            violation=self.fail_on_violation and violated,
            findings=bound.findings,
        )

    def _page(self, bound: blackbox.MechanismBound, *, violated: bool) -> Page:
        mu = self._declared_mu
        lead = [
            f"{name_of(self.mechanism)} has an epsilon of at least {bound.epsilon_lower:.3g} at delta = "
            f"{self.delta or 0:g}, and a mu of at least {bound.mu_lower:.3g}. It was tested against the setting "
            f"epsilon={self.epsilon:g}"
            + ("." if mu is None else f", which for Gaussian noise is mu = {mu:.3g}.")
        ]
        if violated and isinstance(self.mechanism, Noise) and self.mechanism.scale is not None:
            lead.append("scale sets the noise and declares no budget: give the one to test as epsilon.")
        first, second = (values.flatten().numpy() for values in bound.inputs)
        certainty = f"A correct mechanism is called violated at most {100 * self.alpha:g}% of the time."
        neighbours = f"Neighbours differ by replacing an input by {ADJACENCIES[self.adjacency][1]}."
        blocks: list[Block] = [
            Text("What this does and does not mean", bullets=[certainty, neighbours, *_LIMITS]),
            Text("The inputs", ["inputs.csv has the two inputs that were told apart best, flattened."]),
            Table("inputs", "", pd.DataFrame({"first": first, "second": second})),
        ]
        if violated:
            title = "Violated: the outputs give away more than the budget allows"
            return Page(title, [*lead, *bound.findings], blocks, "bad")
        return Page("Not refuted, which is no proof", [*lead, *bound.findings], blocks, "unsure")
