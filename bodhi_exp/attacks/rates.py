"""The share of a victim's tokens or images that an attack got right, where those of one victim fail together."""

import numpy as np
from numpy.typing import ArrayLike

from bodhi_exp.attacks.scores import Score
from bodhi_exp.core.intervals import Estimate, binomial_interval, clustered_ratio
from bodhi_exp.core.streams import stream

_RESAMPLES = 4000


def _bounded_ratio(parts: ArrayLike, wholes: ArrayLike, least: float) -> Estimate:
    """Return sum(parts) / sum(wholes) over independent clusters, whose own ratios lie from `least` to 1.

    The interval is a Bayesian bootstrap with one more cluster at the worst or the best end, for what a small sample
    may have missed. For equal clusters that are wholly right or wrong, that is the exact binomial interval.
    """
    above, below = np.asarray(parts, float), np.asarray(wholes, float)
    if least == 0 and (below == below[0]).all() and np.isin(above, (0, below[0])).all():
        right = int(np.count_nonzero(above))
        return Estimate(right / len(above), *binomial_interval(right, len(above)))
    draws = stream(0, "bounded ratio").standard_exponential((_RESAMPLES, len(above) + 1))
    weights, unseen = draws[:, 1:], draws[:, 0] * below.mean()
    low, high = ((weights @ above + end * unseen) / (weights @ below + unseen) for end in (least, 1))
    return Estimate(
        float(above.sum() / below.sum()), float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))
    )


def paired_rate(
    name: str, hits: ArrayLike, by_baseline: ArrayLike, trials: ArrayLike, clusters: ArrayLike
) -> Score:
    """Score counts of hits beside the baseline's in the same trials. Every argument has one entry for each victim.

    Args:
        clusters: Victims that have the same label here are not independent.
    """
    cluster = np.unique(np.asarray(clusters), return_inverse=True)[1]
    ours, theirs, total = (np.bincount(cluster, np.asarray(x, float)) for x in (hits, by_baseline, trials))
    ours, theirs, total = ours[total > 0], theirs[total > 0], total[total > 0]
    lead = clustered_ratio(ours - theirs, total, np.arange(len(total)))
    cautious = _bounded_ratio(ours - theirs, total, -1)
    # A cautious lower end would hide small leaks, so it serves only where all clusters agree.
    low = lead.low if lead.value - lead.low > 1e-9 else cautious.low
    return Score(
        name,
        _bounded_ratio(ours, total, 0),
        float(theirs.sum() / total.sum()),
        Estimate(lead.value, low, max(cautious.high, lead.high, 0.0)).within(-1, 1),
    )
