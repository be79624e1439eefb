"""The likely cause of a violation, from how the outputs follow the inputs. It is a guess, unlike the bound."""

import math
from collections.abc import Sequence

from bodhi_exp.audit.blackbox.game import ErrorCounts, Look
from bodhi_exp.audit.blackbox.inputs import HUGE, LARGE
from bodhi_exp.audit.blackbox.scores import Moments
from bodhi_exp.core.arrays import all_finite


def _length(moments: Moments) -> float:
    """Return the L2 distance between the two inputs' mean outputs, less what their noise adds to it."""
    squares = moments.gap.double().square() - 2 * moments.variances.mean(dim=0) / moments.count
    return math.sqrt(max(float(squares.sum()), 0))


def _of_the_clip(looks: Sequence[Look], own: Look) -> str | None:
    lengths = {(one.pair.kind, one.pair.size): _length(one.moments) for one in reversed(looks)}
    if own.pair.kind == "given":
        return None
    for kind in ("axis", "diagonal"):
        huge, large = lengths.get((kind, HUGE), 0), lengths.get((kind, LARGE), math.inf)
        if huge > 30 * large > 0:
            return "the outputs grow with the inputs, so the clip is missing, or leaves some values out"
    axis, spread = lengths.get(("axis", HUGE), 0), _length(own.moments)
    if own.pair.kind == "axis" or not axis or (width := len(own.moments.gap)) < 4:
        return None
    if spread > 0.4 * math.sqrt(width) * axis and spread > 1.5 * axis:
        return "each value is clipped on its own, and not the vector's norm"
    if own.pair.kind != "zero" and 0.7 * axis < spread < 1.3 * axis:
        return "the clip bounds the L2 norm; if the noise is Laplace, it must bound the L1 norm"
    return None


def likely_cause(count: ErrorCounts, looks: Sequence[Look], excess: float, *, pure: bool) -> str:
    """Return the likely cause of a violation, as a clause for a finding.

    Args:
        excess: The bound over what was declared.
        pure: Whether an epsilon was declared with no delta.
    """
    test = count.test
    own = next(one for one in reversed(looks) if one.pair is test.pair)
    variances, totals = own.moments.variances.amax(dim=0), own.moments.variances.sum(dim=1)
    if not (all_finite(test.pair.first) and all_finite(test.pair.second)) and not (own.finite and excess < 2):
        return "NaN or infinity in an input gets through, as neither a clamp nor a clip removes NaN"
    if not own.finite:
        return "one input gives NaN or infinity, as an overflow or a division by a zero norm does"
    cause = _of_the_clip(looks, own)
    if cause and (variances.any() or "missing" in cause) and (pure or "L2" not in cause):
        return cause if variances.any() else f"{cause}; and no noise is seen on them"
    if not variances.any():
        return "there is no noise, or it is the same in every row and call"
    if test.name == "repeats":
        if count.false_negatives < count.trials / 2:
            return "the same outputs come again, so a seed is fixed"
        return "some outputs get no noise, or repeat"
    silent = ((variances == 0) & (own.moments.gap != 0)).nonzero()
    if silent.numel():
        return f"output value {int(silent[0])} gets no noise"
    if totals.max() > 1.5 * totals.min():
        return "the size of the noise depends on the input"
    if test.name == "shared noise":
        return "values share their noise, as when one draw is broadcast over channels"
    if (weakest := variances.min()) < 0.5 * variances.median():
        share = (weakest / variances.median()) ** 0.5
        return f"output value {int(variances.argmin())} gets {share:.2g} of the usual noise"
    if count.false_positives <= 2 and count.false_negatives > 0.6 * count.trials:
        return "some outputs can come from one input only, as with bounded noise, or a step that is sometimes skipped"
    cause = f"the noise is too small for the sensitivity, by a factor of {excess:.3g} or more"
    if 1.5 < excess <= 2 and test.pair.kind != "given" and test.pair.first.any() and test.pair.second.any():
        return f"{cause}. Replacing one clipped vector by another moves it by twice the clip norm"
    return cause
