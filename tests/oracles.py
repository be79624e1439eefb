"""Slow, obvious implementations to test against."""

import numpy as np


def plain_mdav(x, k):
    """MDAV as the literature states it, one record at a time."""
    labels, remaining = np.empty(len(x), dtype=np.int64), np.arange(len(x))
    count = 0

    def distances(point):
        return ((x[remaining] - point) ** 2).sum(axis=1)

    def group_farthest_from(point):
        nonlocal remaining, count
        start = x[remaining[distances(point).argmax()]]
        members = np.argsort(distances(start), kind="stable")[:k]
        labels[remaining[members]] = count
        remaining, count = np.delete(remaining, members), count + 1
        return start

    while len(remaining) >= 3 * k:
        group_farthest_from(group_farthest_from(x[remaining].mean(axis=0)))
    if len(remaining) >= 2 * k:
        group_farthest_from(x[remaining].mean(axis=0))
    labels[remaining] = count
    return labels
