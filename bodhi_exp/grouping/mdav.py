"""MDAV (maximum distance to average vector): clusters of at least k vectors, for many sets at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.core.arrays import as_vectors
from bodhi_exp.core.constraints import Count, checked

_GRAM_VALUES = 1 << 24  # beyond this many pairs at once, distances are computed as they are needed
_CHUNK_VALUES = 1 << 20  # keeps the centring and the product in the processor's cache


def _inner_products(x: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor]:
    """Centre each set, and return what MDAV needs to know of it.

    Returns:
        A function from m record indices per set to those records' summed products with every record, shape
        (sets, n); the squared norms; and each record's product with the sum of all.
    """
    sets, n, dim = x.shape
    offsets = torch.arange(sets, device=x.device)[:, None] * n
    if sets * n * n > _GRAM_VALUES:
        x = x - x.mean(dim=1, keepdim=True)

        def products(index: Tensor) -> Tensor:
            return (x.flatten(0, 1)[index + offsets].sum(dim=1, keepdim=True) @ x.mT)[:, 0]

        return products, x.square().sum(dim=2), (x.sum(dim=1, keepdim=True) @ x.mT)[:, 0]

    gram = x.new_empty(sets, n, n)
    step = max(1, _CHUNK_VALUES // (n * dim))
    for part, target in zip(x.split(step), gram.split(step), strict=True):
        centred = part - part.mean(dim=1, keepdim=True)
        torch.bmm(centred, centred.mT, out=target)

    def rows(index: Tensor) -> Tensor:
        return torch.nn.functional.embedding_bag(index + offsets, gram.view(-1, n), mode="sum")

    return rows, gram.diagonal(dim1=1, dim2=2).clone(), gram.sum(dim=2)


def mdav_labels(x: Tensor, k: int) -> Tensor:
    """Return MDAV group labels, shape (sets, n), for finite vectors of shape (sets, n, dim)."""
    sets, n, _ = x.shape
    if n * n <= _GRAM_VALUES < sets * n * n:
        return torch.cat([mdav_labels(part, k) for part in x.split(_GRAM_VALUES // (n * n))])
    groups = max(n // k, 1)
    labels = torch.full((sets, n), groups - 1, device=x.device)  # the last group is whatever remains
    products, norms, with_remaining = _inner_products(x)
    taken = torch.zeros_like(norms)  # infinite for records that have a group
    distances = norms
    for group in range(groups - 1):
        # Even groups start farthest from the centroid, odd ones farthest from the previous start.
        # A term that is the same for every record is left out of each squared distance.
        if group % 2 == 0:
            distances = norms.add(with_remaining, alpha=-2 / (n - group * k))
        start = (distances - taken).argmax(dim=1, keepdim=True)
        distances = norms.add(products(start), alpha=-2)
        members = (
            (distances + taken).scatter_(1, start, -torch.inf).topk(k, largest=False, sorted=False).indices
        )
        labels.scatter_(1, members, group)
        taken.scatter_(1, members, torch.inf)
        with_remaining -= products(members)
    return labels


@checked
def mdav(x: Any, k: Count = 8) -> Any:
    """Put similar vectors into groups of k to 2k - 1 by the MDAV algorithm.

    Args:
        x: An array or tensor of shape (..., n, dim). It is not rescaled. Fewer than k vectors form one group.

    Returns:
        Labels from 0, shape (..., n): a tensor if `x` is one, else a NumPy array.
    """
    vectors = as_vectors(x, "x")
    labels = mdav_labels(vectors.reshape(-1, *vectors.shape[-2:]), k).reshape(vectors.shape[:-1])
    return labels if isinstance(x, Tensor) else labels.numpy()
