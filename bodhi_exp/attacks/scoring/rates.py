"""The share of a victim's tokens or images that an attack got right, where those of one victim fail together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from bodhi_exp.attacks.scoring.scores import Score, lower_lead
from bodhi_exp.core.intervals import Estimate, bounded_ratio, clustered_fraction, clustered_ratio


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
    labels = np.arange(len(total))
    usual = clustered_ratio(ours - theirs, total, labels)
    lead = clustered_fraction(ours - theirs, total, labels, -1, 1)
    # The upper end can earn a defence credit, so it is the cautious one in a sample of any size.
    high = max(bounded_ratio(ours - theirs, total, -1).high, lead.high, 0.0)
    return Score(
        name,
        bounded_ratio(ours, total, 0),
        float(theirs.sum() / total.sum()),
        Estimate(lead.value, lower_lead(usual, lead), high).within(-1, 1),
    )


def in_pairs(images: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Give each image a partner, and name their group. An odd image out joins the last pair, in a ring."""
    groups = [list(images[start : start + 2]) for start in range(0, len(images) - 1, 2)]
    groups[-1] += images[2 * len(groups) :]
    return {image: (group[n - 1], group[0]) for group in groups for n, image in enumerate(group)}
