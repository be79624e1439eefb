"""From the residual checks to one verdict, with a bounded chance of flagging correct noise."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from bodhi_exp.audit.checks.base import Test, pooled
from bodhi_exp.audit.checks.clipping import check_clipping, skipped_clip_would_show
from bodhi_exp.audit.checks.coarse import FIRST_VECTORS, LATER_IMAGES
from bodhi_exp.audit.checks.coverage import check_coverage
from bodhi_exp.audit.checks.independence import check_independence
from bodhi_exp.audit.checks.repeats import NEAR_REPEATS
from bodhi_exp.audit.checks.scale import check_scale, ratio_interval, smallest_shortfall
from bodhi_exp.audit.checks.shape import check_shape
from bodhi_exp.audit.checks.signatures import BITS
from bodhi_exp.audit.checks.tally import LEADING_VECTORS, LayerTally

FLAGS = ("under_noised", "over_noised", "mismatch")
TOLERATED_EPSILON = 1.25  # an interval that admits more than this multiple is inconclusive
_POOLED_SCALE_SHARE = 0.35  # of alpha; the other kinds of test share the rest equally
# In the order of diagnosis: each check assumes that those before it hold.
_CHECKS = {
    "coverage": check_coverage,
    "clipping": check_clipping,
    "independence": check_independence,
    "shape": check_shape,
    "scale": check_scale,
}
_ORDER = list(_CHECKS)
_LAYERS_SPELLED_OUT = 3


@dataclass(frozen=True)
class Judgement:
    """The verdict of the residual checks, with its findings and the measured scale.

    Ratios are the true scale over the declared one.

    Args:
        failed: Each layer's failed checks.
        weakest: The lowest ratio that was found anywhere, less what rounding adds. It is NaN if the noise has a
            fault other than its scale.
        varies: Whether some place has less noise than all of them together.
    """

    verdict: str
    findings: Sequence[str] = ()
    notes: Sequence[str] = ()
    ratio: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    reliable: bool = False
    shortfall: float = math.nan
    failed: dict[str, list[str]] = field(default_factory=dict)
    weakest: float = math.nan
    varies: bool = False


def _rejected(tests: Sequence[Test], alpha: float) -> list[Test]:
    """Apply a weighted Bonferroni correction, which holds however the tests depend on each other."""
    sizes = Counter((test.name, test.scope) for test in tests)

    def level(test: Test) -> float:
        if (test.name, test.scope) == ("scale/size", "pooled"):
            return alpha * _POOLED_SCALE_SHARE
        return alpha * (1 - _POOLED_SCALE_SHARE) / (len(sizes) - 1) / sizes[test.name, test.scope]

    return [test for test in tests if test.p <= level(test)]


def _assumes_one_scale(test: Test) -> bool:
    return test.name == NEAR_REPEATS or (test.check == "shape" and test.name != "shape/mean")


def _with_clamps(rejected: Sequence[Test], tallies: Sequence[LayerTally]) -> list[Test]:
    """Put a clamp in place of the rejections that it accounts for. It is no test of its own, so raises no alarm."""
    clamps, shares = list[Test](), dict[str | None, float]()
    for tally in tallies:
        values = tally.vectors * tally.dim
        found = [extreme for extreme in tally.extremes if extreme.is_clamp(values)]
        is_suspect = any(test.layer in (None, tally.name) for test in rejected)
        if found and is_suspect and not tally.sums["clean vectors"]:
            finding = found[0].finding(values, f"in layer {tally.name}")
            clamps.append(Test("clamping/level", "layer", tally.name, 0.0, finding))
            shares[tally.name] = sum(extreme.held for extreme in found) / values
    if shares:
        shares[None] = max(shares.values())

    def stands(test: Test) -> bool:
        broad_shortfall = (
            test.scope in ("pooled", "layer") and 1 - test.ratio > 2 * shares.get(test.layer, 0) + 0.01
        )
        return test.layer not in shares or broad_shortfall or test.name == "coverage/erasure"

    return [*clamps, *filter(stands, rejected)]


def _explains(cause: Test, effect: Test) -> bool:
    """Tell whether one rejection is only to be expected, given another."""
    if "clamping" in (cause.check, effect.check):
        return False
    broad, narrow = cause.scope in ("pooled", "layer"), effect.scope not in ("pooled", "layer")
    same_place = cause.layer == effect.layer or None in (cause.layer, effect.layer)
    if cause.uneven and _assumes_one_scale(effect):
        return same_place
    if effect.uneven and (cause.check == "scale" or _assumes_one_scale(cause)):
        return False
    if cause.check != effect.check:
        earlier = _ORDER.index(cause.check) < _ORDER.index(effect.check)
        # A pooled coverage failure may come from one layer, and says nothing of the others.
        reaches = same_place and not (cause.check == "coverage" and cause.layer is None and effect.layer)
        return earlier and reaches and (broad or narrow or effect.check != "scale")
    if cause.name == effect.name:
        same_direction = cause.too_little == effect.too_little
        return same_place and same_direction and broad and narrow and cause.check != "coverage"
    return same_place and cause.explanatory > effect.explanatory


def _sentences(causes: Sequence[Test], layers: int) -> list[str]:
    """Return the findings, with the same finding in many layers said once."""
    kinds = defaultdict(list)
    for test in sorted(causes, key=lambda test: test.check == "scale" and not test.uneven):
        kinds[test.name, test.scope, test.too_little].append(test)
    sentences = []
    for (name, scope, too_little), tests in kinds.items():
        if scope == "layer" and len(tests) == layers and (name, "pooled", too_little) in kinds:
            continue
        if len(tests) <= _LAYERS_SPELLED_OUT or tests[0].layer is None:
            sentences += [test.finding for test in tests]
        else:
            worst = min(tests, key=lambda test: test.p)
            others = ", ".join(str(test.layer) for test in tests if test is not worst)
            sentences.append(f"{worst.finding} The same test fails in layers {others}.")
    return sentences


def _verdict(causes: Sequence[Test]) -> str:
    checks = {test.check for test in causes}
    if "coverage" in checks or any(test.uneven for test in causes):
        return "under_noised"
    if checks - {"scale", "clamping"}:
        return "mismatch"
    if any(test.too_little for test in causes):
        return "under_noised"
    if "clamping" in checks:
        return "mismatch"
    return "over_noised" if checks else "consistent"


def _notes(tallies: Sequence[LayerTally]) -> list[str]:
    """Say what the checks could not see."""
    notes, values = [], sum(tally.vectors * tally.dim for tally in tallies)
    if (step := max(tally.step for tally in tallies)) > 1e-3 * tallies[0].noise.noise_scale:
        notes.append(
            f"The values lie on a grid, with steps of up to {step:.3g}. The checks allow for rounding to the nearest "
            "step. Rounding down or towards zero, as a bare cast to integers does, sets them off."
        )
    if erased := values - pooled(tallies).count:
        notes.append(f"{erased:,.0f} values are held too coarsely for this noise, and were not tested.")
    coarse = sum(tally.sums["coarse"] for tally in tallies) / values
    if coarse > 0.01:
        notes.append(
            f"{coarse:.0%} of the values are rounded too coarsely for most checks of independence. Repeats among them "
            f"were sought in a layer's first {FIRST_VECTORS:,} vectors and the first vector of {LATER_IMAGES:,} more "
            "images, if those have 32 values or more."
        )
    if partly := [tally for tally in tallies if len(tally.block) < tally.vectors]:
        seen = sum(len(tally.block) for tally in tallies) / sum(tally.vectors for tally in tallies)
        repeats = f"Exact repeats were sought in the first {BITS} values of every vector"
        if coarse > 0.01:
            repeats += " that is held finely"
        if any(tally.vectors > LEADING_VECTORS for tally in partly):
            repeats += f", and near ones in each layer's first {LEADING_VECTORS:,}"
            repeats += ", as was noise that cancels in small pools"
        notes.append(
            f"Patterns and correlated pairs were sought in the first {100 * seen:.2g}% of the vectors only. {repeats}."
        )
    if tallies[0].noise.clip_norm is not None and not skipped_clip_would_show(tallies):
        notes.append(
            "The clip is unconfirmed: it removes so little beside the noise that skipping it might not show."
        )
    return notes


def judge(tallies: Sequence[LayerTally], alpha: float) -> Judgement:
    """Run every check, and return a verdict that flags correct noise at most `alpha` of the time."""
    if not (tallies := [tally for tally in tallies if tally.vectors]):
        return Judgement("inconclusive", ["No vector is marked sensitive, so there was no noise to check."])
    noise, totals = tallies[0].noise, pooled(tallies)
    rejected = _rejected([test for check in _CHECKS.values() for test in check(tallies)], alpha)
    rejected = _with_clamps(rejected, tallies)
    causes = [test for test in rejected if not any(_explains(other, test) for other in rejected)] or rejected
    verdict, findings = _verdict(causes), _sentences(causes, len(tallies))
    failed = {
        t.name: list(dict.fromkeys(test.check for test in causes if test.layer == t.name)) for t in tallies
    }
    if not totals.count:
        return Judgement(verdict, findings, failed=failed)
    interval = ratio_interval(totals, noise.law, alpha)
    ratio, notes = float(totals.ratio(noise.law)), _notes(tallies)
    least, most = tallies[0].settings.forgiven
    admits_too_much = noise.epsilon_at(interval[0]) > TOLERATED_EPSILON * noise.epsilon_at(least)
    if verdict == "consistent" and admits_too_much:
        verdict = "inconclusive"
        findings = [
            f"Scale: {totals.count:,.0f} values still admit {interval[0]:.3g} times the declared scale. Audit more "
            "vectors, or round them less."
        ]
    if verdict == "consistent" and totals.scale_p(noise.law, (1, 1)) <= alpha * _POOLED_SCALE_SHARE:
        amount = f"{1 - ratio:.2%} too little" if ratio < 1 else f"{ratio - 1:.2%} too much"
        limit = 1 - least if ratio < 1 else most - 1
        notes.insert(0, f"There is {amount} noise, which the tolerance of {100 * limit:.3g}% forgives.")
    only_scale = all(test.check == "scale" for test in causes)
    overall = float(totals.ratio_bounds(noise.law)[0])
    weakest = min([overall, *(test.least for test in causes if test.too_little)])
    return Judgement(
        verdict,
        findings,
        notes,
        ratio=ratio,
        interval=interval,
        reliable=only_scale and not any(test.uneven for test in causes),
        shortfall=smallest_shortfall(totals, noise.law, alpha * _POOLED_SCALE_SHARE, least),
        failed=failed,
        weakest=weakest if only_scale else math.nan,
        varies=weakest < overall,
    )
