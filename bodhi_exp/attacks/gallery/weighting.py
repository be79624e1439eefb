"""Weighting an attacker's rules of matching on public images, whose candidates it knows."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.stats import rankdata
from torch import Tensor

from bodhi_exp.core.parallel import one_blas_thread

_RIDGE = 3.0
# In standard deviations of a useless rule's gradient, so that a strong rule silences no weak one.
_LASSO = 1.5
_MOST_LASSO = 0.25  # for few images: as a share of the penalty that would silence every rule
_LEAST_WEIGHT = 1e-6  # where the public images teach nothing, the rules count alike
_BATCH = 64  # victims at a time, as their variants take several times the scores' memory


def _standardised(scores: Tensor) -> Tensor:
    spread = scores.std(dim=-1, keepdim=True, correction=0)
    varies = spread > 1e-6 * scores.abs().amax(dim=-1, keepdim=True)
    return torch.where(varies, (scores - scores.mean(dim=-1, keepdim=True)) / spread, 0.0)


def _variants(scores: Tensor, usual: Tensor) -> Tensor:
    """Return four variants of each rule, shape (messages, 4 * rules, candidates)."""
    values = _standardised(torch.cat([scores, scores - usual], dim=1))
    ranks = torch.from_numpy(rankdata(-values.numpy(), method="max", axis=-1)).float()  # the best is 1
    return torch.cat([values, _standardised(-ranks.log())], dim=1)


def _weights(scores: Tensor, truth: Tensor) -> Tensor:
    """Fit a conditional logit with an elastic net to scores of shape (messages, rules, candidates)."""
    features = scores.double().mT.contiguous()
    right = features[torch.arange(len(truth)), truth].sum(dim=0)
    steepest = float((right - features.mean(dim=1).sum(dim=0)).max().clamp(min=0))
    lasso = min(_LASSO * len(truth) ** 0.5, _MOST_LASSO * steepest)

    def loss(point: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        weights = torch.tensor(point)
        logits = features @ weights
        value = logits.logsumexp(dim=1).sum() + (lasso - right + _RIDGE / 2 * weights) @ weights
        expected = logits.softmax(dim=1).flatten() @ features.flatten(0, 1)
        return float(value), (expected - right + lasso + _RIDGE * weights).numpy()

    least = np.full(len(right), _LEAST_WEIGHT)
    with one_blas_thread():
        fit = minimize(loss, least, jac=True, method="L-BFGS-B", bounds=[(one, None) for one in least])
    return torch.tensor(fit.x).to(scores)


def combine(scores: Tensor, practice: Tensor, answers: Sequence[int]) -> Tensor:
    """Return a weighted sum of the rules, shape (victims, candidates).

    A rule is used as it is, and with each candidate's usual score subtracted, as some resemble everything.
    Both are used by rank too, for a rule that is right by a narrow margin.

    Args:
        scores: The victims' similarity to the candidates, shape (victims, rules, candidates).
        practice: The same for public images behind the same defence, whose candidates are `answers`.
    """
    # Guesses that lean to the public candidates are always wrong, and would hide a leak. So the usual score
    # uses no answer, and the fit sees only the public candidates: preferring them gains it nothing.
    total = practice.sum(dim=0, dtype=torch.float64) + scores.sum(dim=0, dtype=torch.float64)
    usual = (total / (len(practice) + len(scores))).to(scores)  # exact for a rule that ignores the message
    public, truth = torch.tensor(answers).unique(return_inverse=True)
    weights = _weights(_variants(practice, usual)[..., public], truth)
    return torch.cat([weights @ _variants(batch, usual) for batch in scores.split(_BATCH)])
