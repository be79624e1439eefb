"""Rules that pick `count` of n tokens. Each returns indices in raster order; ties go to the earliest.

The loops run in NumPy, whose small operations cost a fraction of PyTorch's.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_EMPHASIS = 4.0  # the inverse temperature at which scores become weights


def cosines(vectors: Tensor) -> Tensor:
    """Return the cosine of every pair, shape (n, n)."""
    unit = functional.normalize(vectors.float(), dim=-1)
    return unit @ unit.T


def top(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest scores, in ascending order."""
    return scores.argsort(descending=True, stable=True)[:count].sort().values


def farthest_first(similarity: Tensor, count: int) -> Tensor:
    """Start at the most isolated token, then keep adding the one farthest from those chosen."""
    likeness = similarity.double().numpy().copy()
    np.fill_diagonal(likeness, -np.inf)
    chosen = [int(likeness.max(axis=1).argmin())]
    np.fill_diagonal(likeness, np.inf)
    nearest = likeness[chosen[0]]
    while len(chosen) < count:
        chosen.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, likeness[chosen[-1]])
    return torch.tensor(sorted(chosen))


def greedy_volume(vectors: Tensor, bonus: Tensor, count: int) -> Tensor:
    """Repeatedly add the vector with the best bonus + log(its distance from the span of those chosen).

    This greedily maximises log det(diag(r) V V' diag(r)) for r = exp(bonus), by a growing Cholesky factor.
    """
    gram, extra = (vectors.double() @ vectors.double().T).numpy(), bonus.double().numpy().copy()
    squared = gram.diagonal().copy()
    spanned = 1e-10 * squared.max() + 1e-300  # below this, a vector adds nothing, and its bonus decides
    factor = np.zeros((count, len(gram)))
    chosen = []
    for step in range(count):
        best = int((extra + 0.5 * np.log(np.maximum(squared, spanned))).argmax())
        chosen.append(best)
        extra[best] = -np.inf
        if squared[best] > spanned:
            factor[step] = (gram[best] - factor[:step, best] @ factor[:step]) / np.sqrt(squared[best])
            squared -= factor[step] ** 2
    return torch.tensor(sorted(chosen))


def diverse_top(scores: Tensor, tokens: Tensor, count: int, diversity: float) -> Tensor:
    """Maximise the summed score + diversity * log(volume that the tokens span around their mean)."""
    return greedy_volume(tokens.float() - tokens.float().mean(dim=0), scores.double() / diversity, count)


def representative_top(scores: Tensor, tokens: Tensor, count: int, diversity: float) -> Tensor:
    """Repeatedly add the token with the best score + diversity * log(how much more it explains of all tokens).

    That is the fall in their squared distances from the span of those chosen, around their mean. Tokens with
    higher scores count for more in it, so a token is kept for standing in for many useful ones.

    Args:
        scores: Shape (n,).
        tokens: Shape (n, width).
    """
    centred = tokens.double() - tokens.double().mean(dim=0)
    residual, bonus = (centred @ centred.T).numpy(), scores.double().numpy() / diversity
    weights = (_EMPHASIS * scores.double()).softmax(dim=0).numpy()
    # Below this, a token adds nothing, and its score decides.
    spanned = 1e-10 * residual.diagonal().max() + 1e-300
    chosen = []
    for _ in range(count):
        squared = residual.diagonal()
        explained = np.einsum("i,ij,ij->j", weights, residual, residual) / np.maximum(squared, spanned)
        best = int((bonus + np.log(np.maximum(explained, spanned))).argmax())
        chosen.append(best)
        bonus[best] = -np.inf
        if squared[best] > spanned:
            residual -= np.outer(residual[best], residual[best] / squared[best])
    return torch.tensor(sorted(chosen))


def greedy_coverage(weights: Tensor, count: int) -> Tensor:
    """Repeatedly add the column that most raises the sum of the rows' maxima. `weights` are 0 or more."""
    gains = weights.double().numpy()
    covered, chosen = np.zeros((len(gains), 1)), list[int]()
    for _ in range(count):
        totals = np.maximum(gains, covered).sum(axis=0)
        totals[chosen] = -np.inf
        chosen.append(int(totals.argmax()))
        covered = np.maximum(covered, gains[:, chosen[-1], None])
    return torch.tensor(sorted(chosen))
