"""Whether a result leaks more than an earlier one. It works on metrics, so a saved result serves as well."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scipy import special

from bodhi_exp.core.errors import InputError, require

Metrics = Mapping[str, Any]

_TITLE = "attack_title"
UNCREDITED = "uncredited"
_LEAST_BUDGET = 0.8  # as a share of the earlier attacker's
_TAIL = 0.025  # that of a 95% interval; all the scores of a result share as much between them
TERMS = {
    "attacks_version": "the attacks' version",
    "effort": "the effort",
    "pictures_digest": "the pictures, or their labels",
    "attacker_access": "what the attacker has of the model",
    "judge": "the judge",
    "chart_side": "the size",
    "attack_digest": "the attack's settings or the size",
}


@dataclass(frozen=True)
class Rise:
    """A score that is higher than it was, beyond chance. `UNCREDITED` rises when a defence loses its credit."""

    attack: str
    score: str
    earlier: float
    now: float


def attacks_in(metrics: Metrics) -> dict[str, dict[str, Any]]:
    """Return each attack's own metrics, by the name that they begin with. That is "" in a run of one attack."""
    prefixes = [key.removesuffix(_TITLE) for key, title in metrics.items() if key.endswith(_TITLE) and title]
    return {
        prefix.rstrip("_"): {
            key.removeprefix(prefix): one for key, one in metrics.items() if key.startswith(prefix)
        }
        for prefix in prefixes
    }


def counterpart(terms: Metrics, earlier: Metrics) -> Metrics:
    """Return the same attack's metrics in an earlier result, or raise if it was measured in another way.

    Args:
        terms: One attack's metrics, or as many of them as are known before it runs.
    """
    olds, title = {one[_TITLE]: one for one in attacks_in(earlier).values()}, terms[_TITLE]
    advice = "Measure both models in the same way"
    require(
        (olds, f"The earlier result is no single client's, or does not say how it was attacked. {advice}.")
    )
    require((title in olds, f"The earlier result has {', '.join(olds)}, and not {title}. {advice}."))
    for key, words in TERMS.items():
        if key in terms and terms[key] != olds[title].get(key):
            values = "" if key.endswith("digest") else f" ({olds[title].get(key)} then, {terms[key]} now)"
            raise InputError(
                f"{title} cannot be compared, as the results differ in {words}{values}. {advice}."
            )
    is_weaker = terms.get("budget_share", 1) < _LEAST_BUDGET * olds[title].get("budget_share", 1)
    advice = "The model is costlier, so its attacker is given less. Measure both at a greater effort"
    require((not is_weaker, f"{title} cannot be compared. {advice}."))
    return olds[title]


def _reach(metrics: Metrics, score: str, end: str) -> float:
    """Return how far a score's interval reaches on one side, or NaN if it has none."""
    value = metrics.get(f"{score}_{end}")
    return math.nan if value is None else abs(float(value) - metrics[score])


def rises(now: Metrics, earlier: Metrics) -> list[Rise]:
    """Return the scores that rose by more than their two intervals allow, which are widened for their number.

    The two are taken as independent (Newcombe's method), as another seed has other victims and other attackers.
    """
    matched = [(name, new, counterpart(new, earlier)) for name, new in attacks_in(now).items()]
    pairs = []
    for name, new, old in matched:
        for score in new["scores"].split(","):
            if new.get(score) is not None and old.get(score) is not None:
                pairs.append((name, score, new, old))
    widening = special.ndtri(_TAIL / max(1, len(pairs))) / special.ndtri(_TAIL)
    found = []
    for name, score, new, old in pairs:
        reaches = _reach(new, score, "low"), _reach(old, score, "high")
        if score.endswith("_region") and any(map(math.isnan, reaches)):
            continue  # a single region says nothing
        chance = widening * math.hypot(*(0.0 if math.isnan(reach) else reach for reach in reaches))
        if new[score] - old[score] > chance + 1e-6:
            found.append(Rise(name, score, old[score], new[score]))
    for name, new, old in matched:
        if new.get(UNCREDITED) and not old.get(UNCREDITED):
            found.append(Rise(name, UNCREDITED, 0, 1))  # its low score may hide any leak
    return found
