"""`audit_mechanism`: a lower bound on the budget of any callable."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from bodhi_exp.audit.blackbox.bounds import epsilon_bound, gaussian_epsilon, mu_bound
from bodhi_exp.audit.blackbox.causes import likely_cause
from bodhi_exp.audit.blackbox.draws import Sampler
from bodhi_exp.audit.blackbox.game import Aim, Count, Look, look, play
from bodhi_exp.audit.blackbox.inputs import Pair, candidates, given_pairs, on_axis
from bodhi_exp.core.errors import InputError, at_least, fraction, positive, require
from bodhi_exp.core.streams import seeded_globally, stream

VIOLATED, NOT_REFUTED = "violated", "not_refuted"
_SEARCH_SHARE, _GLANCE, _FINALISTS = 0.2, 600, 3
_USUAL_SHAPE, _MOST_VALUES = (64,), 100_000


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


def _glance(
    sampler: Sampler, pairs: Sequence[Pair], count: int, aims: Sequence[Aim]
) -> list[Look | Exception]:
    """Look briefly at every pair. A mechanism that checks its inputs' range may refuse some of our own."""
    looks: list[Look | Exception] = []
    for pair in pairs:
        try:
            looks.append(look(sampler, pair, min(count, _GLANCE), aims, thorough=False))
        except (ValueError, AssertionError) as error:
            if pair.kind == "given" or isinstance(error, InputError):
                raise
            looks.append(error)
    return looks


def _suspect_axes(looks: Sequence[Look], shape: Sequence[int]) -> list[Pair]:
    """Return pairs along the value with least noise, and along the one that follows its input most."""
    dense = [
        one.moments
        for one in looks
        if one.pair.kind == "diagonal" and len(one.moments.gap) == math.prod(shape)
    ]
    found = {
        int(index)
        for moments in dense[:1]
        for index in (moments.variance.argmin(), moments.strength.argmax())
    }
    return [on_axis(shape, index) for index in sorted(found - {0, math.prod(shape) - 1})]


def _screen(
    sampler: Sampler, pairs: Sequence[Pair], count: int, aims: Sequence[Aim]
) -> tuple[list[Look], int]:
    """Return a brief look at each pair that the mechanism takes, and how many it refused."""
    found = _glance(sampler, pairs, count, aims)
    axes = _suspect_axes([one for one in found if isinstance(one, Look)], pairs[0].first.shape)
    found += _glance(sampler, axes, count, aims)
    if not (looks := [one for one in found if isinstance(one, Look)]):
        raise next(one for one in found if isinstance(one, Exception))
    return looks, len(found) - len(looks)


def _finalists(looks: Sequence[Look], aim: Aim) -> list[Pair]:
    """Return the best pairs, and the best of each kind: a brief look cannot see the tails, where some are best."""
    ranked = [one.pair for one in sorted(looks, key=lambda one: -one.tests[aim].promise)]
    return list(
        dict.fromkeys([*ranked[:_FINALISTS], *{pair.kind: pair for pair in reversed(ranked)}.values()])
    )


def _aims(delta: float) -> list[Aim]:
    """A cautious choice gives a tight bound. A bold one finds rare events, which the search sees only a few times."""
    epsilon = partial(epsilon_bound, delta=delta)
    return [Aim("mu", mu_bound), Aim("epsilon", epsilon, share=0.9), Aim("epsilon", epsilon, 1.5, 0.1)]


def _evidence(count: Count, name: str, lower: float, declared: float) -> str:
    errors = f"{count.false_positives:,} false positives and {count.false_negatives:,} false negatives"
    return (
        f"{name.capitalize()} is at least {lower:.3g}, against a budget of {declared:.3g}. The inputs are "
        f"{count.test.pair.words}. A test on their outputs made {errors} in {count.trials:,} fresh draws of each."
    )


def check_settings(
    mechanism: Any, shape: Any, epsilon: float, delta: float, trials: int, alpha: float, mu: Any
) -> None:
    """Raise with every bad argument of `audit_mechanism`."""
    whole = isinstance(shape, Sequence) and all(
        isinstance(side, Integral) and int(side) > 0 for side in shape
    )
    require(
        (
            callable(mechanism) and not isinstance(mechanism, type),
            "mechanism must be a module or a function.",
        ),
        (whole and len(shape), f"shape={shape} must be that of one input, such as (64,)."),
        (
            not whole or math.prod(shape) <= _MOST_VALUES,
            f"shape={shape} has over {_MOST_VALUES:,} values: test a part.",
        ),
        positive("epsilon", epsilon),
        (isinstance(delta, Real) and 0 <= delta < 1, f"delta={delta} must be from 0 to below 1."),
        at_least("trials", trials, 100),
        fraction("alpha", alpha, 0.05),
        positive("mu", 1 if mu is None else mu),
    )


def audit_mechanism(
    mechanism: Callable[[Tensor], Any],
    shape: Sequence[int] | int = _USUAL_SHAPE,
    epsilon: float = 1.0,
    delta: float = 0.0,
    trials: int = 20_000,
    pairs: Any = None,
    alpha: float = 0.05,
    seed: int = 0,
    *,
    mu: float | None = None,
) -> MechanismBound:
    """Search for two inputs whose outputs can be told apart better than the declared budget allows.

    Args:
        mechanism: A module or function with its own randomness, from a float32 tensor (batch, *shape) to a tensor or
            an array with one row for each input.
        trials: Draws for each input of a pair. A fifth of them choose the test, and the rest count its errors.
        pairs: The pairs of inputs that are neighbours, which then give the shape. By default any two are.
        alpha: The most that a correct mechanism is called violated.
        seed: For the global generators of torch, NumPy and Python, from which the mechanism may draw.
        mu: Declares a Gaussian trade-off curve too, with this sensitivity over sigma. That can be refuted from far
            fewer trials than an epsilon with a small delta.
    """
    shape = (shape,) if isinstance(shape, int) else shape
    check_settings(mechanism, shape, epsilon, delta, trials, alpha, mu)
    require(at_least("seed", seed, 0))
    tried = list(candidates(shape, seed)) if pairs is None else given_pairs(pairs)
    fits = tuple(shape) == _USUAL_SHAPE or all(pair.first.shape == tuple(shape) for pair in tried)
    require((fits, f"shape={shape} is not that of the inputs in pairs: leave it out."))
    aims = _aims(delta)
    declared = {"epsilon": epsilon} | ({} if mu is None else {"mu": mu})
    weights = next(mechanism.parameters(), None) if isinstance(mechanism, nn.Module) else None
    search = int(_SEARCH_SHARE * trials)
    sampler = Sampler(mechanism, torch.device("cpu") if weights is None else weights.device)
    # Several calls in each look, so that a fixed seed shows, as the same batch again.
    sampler.rows = min(sampler.rows, search // 3, _GLANCE // 3)

    with seeded_globally(stream(seed, "black box")), torch.no_grad():
        looks, refused = _screen(sampler, tried, search, aims)
        if sampler.rows_share_noise(min(looks, key=lambda one: float(one.pair.first.abs().max())).pair.first):
            sampler.beside_zeros = True
            looks, refused = _screen(sampler, tried, search, aims)
        closer = [look(sampler, pair, search, aims, thorough=True) for pair in _finalists(looks, aims[0])]
        best = {aim: max((one.tests[aim] for one in closer), key=lambda test: test.promise) for aim in aims}
        played = play(sampler, best, trials - search)

    level, lower, counts = alpha / len(declared), dict[str, float](), dict[str, Count]()
    for aim, count in played.items():
        if (found := count.bound(aim.formula, level * aim.share)) > lower.get(aim.budget, -1):
            lower[aim.budget], counts[aim.budget] = found, count
    broken = [kind for kind in declared if lower[kind] > declared[kind]]
    shown, findings = counts[[*broken, "epsilon"][0]], list[str]()
    if broken:
        findings += [_evidence(counts[kind], kind, lower[kind], declared[kind]) for kind in broken]
        excess = max(lower[kind] / declared[kind] for kind in broken)
        cause = "the rows of a batch share their noise, so one row's output gives another's away"
        cause = (
            cause if sampler.beside_zeros else likely_cause(shown, [*looks, *closer], excess, pure=not delta)
        )
        findings.append(f"Likely cause: {cause}.")
    elif delta and mu is None and (implied := gaussian_epsilon(lower["mu"], delta)) > epsilon:
        findings.append(
            f"If the noise is Gaussian, the budget is broken: mu is at least {lower['mu']:.3g}, which then means an "
            f"epsilon of {implied:.3g}. Declare mu to have that tested."
        )
    most = Count(shown.test, 0, 0, shown.trials).bound(aims[1].formula, level * aims[1].share)
    if not counts["epsilon"].false_positives + counts["epsilon"].false_negatives or most <= epsilon:
        findings.append(
            f"{trials:,} trials can show no epsilon above {most:.3g}. The true one may be far higher."
        )
    findings += [f"The mechanism refused {refused} of the pairs, which were left out."] * bool(refused)
    figures = {"false_positives": shown.false_positives, "false_negatives": shown.false_negatives}
    figures |= {"held_out_trials": shown.trials, "pairs_tried": len(looks)}
    metrics = {"epsilon_lower": lower["epsilon"], "mu_lower": lower["mu"], "epsilon_most": most, **figures}
    inputs = shown.test.pair.first, shown.test.pair.second
    return MechanismBound(
        VIOLATED if broken else NOT_REFUTED, lower["epsilon"], lower["mu"], findings, inputs, metrics
    )
