"""From the residual checks to one verdict, with a bounded chance of flagging correct noise."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from bodhi_exp.audit.checks.base import Test, pooled
from bodhi_exp.audit.checks.clipping import check_clipping, skipped_clip_would_show
from bodhi_exp.audit.checks.coverage import check_coverage
from bodhi_exp.audit.checks.independence import check_independence
from bodhi_exp.audit.checks.scale import check_scale, ratio_interval, smallest_shortfall
from bodhi_exp.audit.checks.shape import check_shape
from bodhi_exp.audit.checks.tally import LayerTally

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
    """Ratios are the true scale over the declared one. `failed` names each layer's failed checks."""

    verdict: str
    findings: Sequence[str] = ()
    notes: Sequence[str] = ()
    ratio: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    reliable: bool = False
    shortfall: float = math.nan
    failed: dict[str, list[str]] = field(default_factory=dict)


def _rejected(tests: Sequence[Test], alpha: float) -> list[Test]:
    """Apply a weighted Bonferroni correction, which holds however the tests depend on each other."""
    sizes = Counter((test.name, test.scope) for test in tests)

    def level(test: Test) -> float:
        if (test.name, test.scope) == ("scale/size", "pooled"):
            return alpha * _POOLED_SCALE_SHARE
        return alpha * (1 - _POOLED_SCALE_SHARE) / (len(sizes) - 1) / sizes[test.name, test.scope]

    return [test for test in tests if test.p <= level(test)]


def _explains(cause: Test, effect: Test) -> bool:
    """Tell whether one rejection is only to be expected, given another."""
    broad, narrow = cause.scope in ("pooled", "layer"), effect.scope in ("channel", "vector")
    same_place = cause.layer == effect.layer or None in (cause.layer, effect.layer)
    if cause.check != effect.check:
        earlier = _ORDER.index(cause.check) < _ORDER.index(effect.check)
        # A pooled coverage failure may come from one layer, and says nothing of the others.
        reaches = same_place and not (cause.check == "coverage" and cause.layer is None and effect.layer)
        return earlier and reaches and (broad or narrow or effect.check != "scale")
    if cause.name == effect.name:
        return (
            same_place
            and broad
            and narrow
            and cause.check != "coverage"
            and cause.too_little == effect.too_little
        )
    return same_place and cause.explanatory > effect.explanatory


def _sentences(causes: Sequence[Test], layers: int) -> list[str]:
    """Return the findings, with the same finding in many layers said once."""
    kinds = defaultdict(list)
    for test in causes:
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


def _verdict(rejected: Sequence[Test]) -> str:
    checks = {test.check for test in rejected}
    if "coverage" in checks:
        return "under_noised"
    if checks - {"scale"}:
        return "mismatch"
    if checks:
        return "under_noised" if any(test.too_little for test in rejected) else "over_noised"
    return "consistent"


def _notes(tallies: Sequence[LayerTally]) -> list[str]:
    notes = []
    if erased := sum(tally.vectors * tally.dim for tally in tallies) - pooled(tallies).count:
        notes.append(
            f"{erased:,.0f} values are too large for their format to hold this noise, and were not tested."
        )
    if tallies[0].noise.clip_norm is not None and not skipped_clip_would_show(tallies):
        notes.append(
            "The clip is unconfirmed: it removes so little beside the noise that skipping it might not show."
        )
    return notes


def judge(tallies: Sequence[LayerTally], alpha: float) -> Judgement:
    """Run every check on the layers that have vectors."""
    if not (tallies := [tally for tally in tallies if tally.vectors]):
        return Judgement("inconclusive", ["No vector is marked sensitive, so there was no noise to check."])
    noise, totals = tallies[0].noise, pooled(tallies)
    rejected = _rejected([test for check in _CHECKS.values() for test in check(tallies)], alpha)
    causes = [test for test in rejected if not any(_explains(other, test) for other in rejected)] or rejected
    verdict, findings = _verdict(rejected), _sentences(causes, len(tallies))
    failed = {
        t.name: list(dict.fromkeys(test.check for test in causes if test.layer == t.name)) for t in tallies
    }
    if not totals.count:
        return Judgement(verdict, findings, failed=failed)
    interval = ratio_interval(totals, noise.law, alpha)
    if verdict == "consistent" and noise.epsilon_at(interval[0]) > TOLERATED_EPSILON * noise.epsilon_at(1):
        verdict = "inconclusive"
        findings = [
            f"Scale: {totals.count:,.0f} values still admit an epsilon of {noise.epsilon_at(interval[0]):.3g}, "
            f"against the declared {noise.epsilon_at(1):.3g}. Audit more vectors."
        ]
    return Judgement(
        verdict,
        findings,
        _notes(tallies),
        ratio=float(totals.ratio(noise.law)),
        interval=interval,
        reliable=all(test.check == "scale" for test in rejected),
        shortfall=smallest_shortfall(totals, noise.law, alpha * _POOLED_SCALE_SHARE),
        failed=failed,
    )
