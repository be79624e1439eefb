"""`audit_mechanism`: a lower bound on the epsilon of any callable, from its outputs alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from bodhi_exp.assessors.auditor import Alpha
from bodhi_exp.audit.blackbox.bounds import epsilon_bound, gaussian_epsilon, mu_bound
from bodhi_exp.audit.blackbox.causes import likely_cause
from bodhi_exp.audit.blackbox.draws import OutputSampler
from bodhi_exp.audit.blackbox.extremes import allowing_refusals, beyond_the_numbers, overflowing_pairs
from bodhi_exp.audit.blackbox.game import Aim, ErrorCounts
from bodhi_exp.audit.blackbox.inputs import against_zeros, candidates, given_pairs
from bodhi_exp.audit.blackbox.search import GameResult, run_game
from bodhi_exp.core.constraints import CountOrZero, Positive, at_least, checked
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.streams import seeded_globally, stream
from bodhi_exp.mechanisms.noise import Adjacency, Delta

VIOLATED, NOT_REFUTED = "violated", "not_refuted"
_USUAL_SHAPE, _MOST_VALUES = (64,), 100_000

BlackBox = Annotated[Callable[[Tensor], Any], Field(description="be a module or a function")]
TrialCount = Annotated[int, at_least(100)]


@dataclass(frozen=True)
class MechanismBound:
    """What a distinguishing game showed. "not_refuted" is no proof: a better test may succeed.

    Args:
        verdict: "violated" or "not_refuted".
        epsilon_lower: The mechanism's true epsilon, at this delta, is at least this.
        mu_lower: No Gaussian trade-off curve with a smaller mu holds for it.
        findings: For a violation, the evidence and its likely cause; and the limits of this test.
        inputs: The two inputs that were told apart best.
        metrics: Those figures and the error counts behind them, by name.
    """

    verdict: str
    epsilon_lower: float
    mu_lower: float
    findings: list[str]
    inputs: tuple[Tensor, Tensor] = field(repr=False, compare=False)
    metrics: dict[str, float] = field(repr=False, compare=False)


def _aims(delta: float) -> list[Aim]:
    """A cautious choice gives a tight bound. A bold one finds rare events, which the search sees only a few times."""
    epsilon = partial(epsilon_bound, delta=delta)
    return [Aim("mu", mu_bound), Aim("epsilon", epsilon, share=0.9), Aim("epsilon", epsilon, 1.5, 0.1)]


def _evidence(count: ErrorCounts, name: str, lower: float, declared: float) -> str:
    errors = f"{count.false_positives:,} false positives and {count.false_negatives:,} false negatives"
    return (
        f"{name.capitalize()} is at least {lower:.3g}, against a budget of {declared:.3g}. The inputs are "
        f"{count.test.pair.words}. A test on fresh outputs made {errors} in {count.trials:,} trials each."
    )


def _cause(game: GameResult, shown: ErrorCounts, excess: float, *, pure: bool) -> str:
    if game.layout and game.layout.twin is not None:
        rows = f"rows {game.layout.row} and {game.layout.twin} of {game.layout.size}"
        return (
            f"the rows of a batch share their noise, so one row's output gives another's away, as in {rows}"
        )
    cause = likely_cause(shown, [*game.glances, *game.closer], excess, pure=pure)
    if game.layout:
        depends = "the output depends on the rest of the batch, as when a norm is taken down it"
        return f"{depends}. In a batch of one, {cause}"
    return cause


def _limits(game: GameResult) -> list[str]:
    limits = []
    if game.recounted:
        limits.append(
            "The rows of a batch were not independent, so the errors were counted with one input in each call."
        )
    if game.refused:
        limits.append(f"The mechanism refused {game.refused} of the pairs, which were left out.")
    return limits


@checked
def check_settings(
    mechanism: BlackBox,
    shape: Any,
    epsilon: Positive,
    delta: Delta,
    trials: TrialCount,
    alpha: Alpha,
    mu: Positive | None,
) -> None:
    """Raise if `audit_mechanism` would refuse these arguments. It calls no mechanism."""
    whole = isinstance(shape, Sequence) and all(
        isinstance(side, Integral) and int(side) > 0 for side in shape
    )
    require(
        (not isinstance(mechanism, type), "mechanism must be a module or a function, and not a class."),
        (whole and len(shape), f"shape={shape} must be that of one input, such as (64,)."),
        (
            not whole or math.prod(shape) <= _MOST_VALUES,
            f"shape={shape} has over {_MOST_VALUES:,} values: test a part.",
        ),
    )


@checked
def audit_mechanism(
    mechanism: BlackBox,
    shape: Sequence[int] | int = _USUAL_SHAPE,
    epsilon: Positive = 1.0,
    delta: Delta = 0.0,
    trials: TrialCount = 20_000,
    pairs: Any = None,
    alpha: Alpha = 0.05,
    seed: CountOrZero = 0,
    *,
    mu: Positive | None = None,
    adjacency: Adjacency = "replace",
) -> MechanismBound:
    """Search for two inputs whose outputs can be told apart better than the declared budget allows.

    Args:
        mechanism: A module or function with its own randomness, from a float32 tensor (batch, *shape) to a tensor or
            an array with one row for each input.
        trials: Draws for each input of a pair. A fifth of them choose the test, and the rest count its errors.
        pairs: The pairs of inputs that are neighbours, which then give the shape. They may hold NaN or
            infinity. By default any two finite inputs are neighbours.
        alpha: The most that a correct mechanism is called violated.
        seed: For the global generators of torch, NumPy and Python, from which the mechanism may draw.
        mu: Declares a Gaussian trade-off curve too, with this sensitivity over sigma. That can be refuted from far
            fewer trials than an epsilon with a small delta.
        adjacency: Without `pairs`: "replace" makes any two inputs neighbours, and "zero" any input and zeros.
    """
    shape = (shape,) if isinstance(shape, int) else shape
    check_settings(mechanism, shape, epsilon, delta, trials, alpha, mu)
    if pairs is not None and adjacency != "replace":
        raise InputError("pairs says which inputs are neighbours: leave adjacency out.")
    tried = list(candidates(shape, seed)) if pairs is None else given_pairs(pairs)
    tried = list(map(against_zeros, tried)) if adjacency == "zero" else tried
    fits = tuple(shape) == _USUAL_SHAPE or all(pair.first.shape == tuple(shape) for pair in tried)
    require((fits, f"shape={shape} is not that of the inputs in pairs: leave it out."))
    aims = _aims(delta)
    declared = {"epsilon": epsilon} | ({} if mu is None else {"mu": mu})
    weights = next(mechanism.parameters(), None) if isinstance(mechanism, nn.Module) else None
    sampler = OutputSampler(mechanism, torch.device("cpu") if weights is None else weights.device)
    with seeded_globally(stream(seed, "extremes")), torch.no_grad():
        if pairs is None:
            tried += overflowing_pairs(sampler, shape)
        else:
            sampler = allowing_refusals(sampler, tried)
    with seeded_globally(stream(seed, "black box")), torch.no_grad():
        game = run_game(sampler, tried, trials, aims, from_zeros=adjacency == "zero")
        unchecked = beyond_the_numbers(sampler, shape) if pairs is None else []

    level, lower, counts = alpha / len(declared), dict[str, float](), dict[str, ErrorCounts]()
    for aim, count in game.counts.items():
        if (found := count.bound(aim.formula, level * aim.share)) > lower.get(aim.budget, -1):
            lower[aim.budget], counts[aim.budget] = found, count
    broken = [kind for kind in declared if lower[kind] > declared[kind]]
    shown, findings = counts[[*broken, "epsilon"][0]], list[str]()
    if broken:
        findings += [_evidence(counts[kind], kind, lower[kind], declared[kind]) for kind in broken]
        excess = max(lower[kind] / declared[kind] for kind in broken)
        cause = _cause(game, shown, excess, pure=not delta)
        if sampler.refusal_width is not None:
            cause = "the mechanism raises an error for one input of a pair only, which tells whoever sees it"
        findings.append(f"Likely cause: {cause}.")
    elif delta and mu is None and (implied := gaussian_epsilon(lower["mu"], delta)) > epsilon:
        findings.append(
            f"If the noise is Gaussian, the budget is broken: mu is at least {lower['mu']:.3g}, which then means an "
            f"epsilon of {implied:.3g}. Declare mu to have that tested."
        )
    most = ErrorCounts(shown.test, 0, 0, shown.trials).bound(aims[1].formula, level * aims[1].share)
    if not counts["epsilon"].false_positives + counts["epsilon"].false_negatives or most <= epsilon:
        findings.append(f"These trials can show no epsilon above {most:.3g}. The true one may be far higher.")
    if not broken:
        findings += unchecked
    findings += _limits(game)
    figures = {"false_positives": shown.false_positives, "false_negatives": shown.false_negatives}
    figures |= {"held_out_trials": shown.trials, "pairs_tried": len(game.glances)}
    metrics = {"epsilon_lower": lower["epsilon"], "mu_lower": lower["mu"], "epsilon_most": most, **figures}
    inputs = shown.test.pair.first, shown.test.pair.second
    return MechanismBound(
        VIOLATED if broken else NOT_REFUTED, lower["epsilon"], lower["mu"], findings, inputs, metrics
    )
