"""Matching a message against each identity's mean token, in a space that discounts what many tokens share."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.gallery.matching import thinned
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.core.linear import PrincipalComponents

_COMPONENTS, _BEST_TOKENS = 512, 3


class Prototypes:
    """A linear discriminant for every identity.

    Args:
        views: The gallery's photographs.
        background: Public images' messages, which show what an ordinary token is like.
    """

    def __init__(self, views: Iterable[Received], background: Iterable[Received]) -> None:
        gallery = [thinned(view).values for view in views]
        ordinary = torch.cat([thinned(one).values for one in background])
        self._pca = PrincipalComponents.of(torch.cat([ordinary, *gallery]), _COMPONENTS)
        sides = self._units(ordinary), self._units(torch.cat(gallery))
        width = sides[0].shape[1]
        scatter = sum((side.T @ side / max(1, len(side)) for side in sides), torch.eye(width) / width)
        self._whitening = torch.linalg.inv(torch.linalg.cholesky(scatter)).T
        self._means = torch.stack([self._units(rows).mean(dim=0) for rows in gallery]) @ self._whitening

    def _units(self, rows: Tensor) -> Tensor:
        variances = self._pca.deviations.square()
        return functional.normalize(
            self._pca(rows) / (variances + variances.mean()).sqrt(), dim=1
        ).nan_to_num()

    def similarity(self, message: Received, allowed: Sequence[NDArray[np.int64]]) -> Tensor:
        """Score the identities, whose views are `allowed`, by the best few tokens and by all: shape (2, identities)."""
        means = functional.normalize(
            torch.stack([self._means[rows].nanmean(dim=0) for rows in allowed]), dim=1
        )
        scores = self._units(thinned(message).values) @ self._whitening @ means.T
        best = scores.topk(min(_BEST_TOKENS, len(scores)), dim=0).values
        return torch.stack([best.mean(dim=0), scores.mean(dim=0)]).nan_to_num()
