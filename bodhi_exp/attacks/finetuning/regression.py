"""Two estimates that hold up where rows are few beside their width: a linear map, and a whitening."""

import torch
from torch import Tensor

from bodhi_exp.core.linear import PENALTIES, moments, ridge

_LEAST_SHRINKAGE = 0.01


class RidgeMap:
    """An affine map by ridge regression. Between rows of one width, it is shrunk toward a gain on each channel.

    So it finds added noise or a clip from few rows, and a rotation or a projection from more.
    """

    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        self._mean, self._spread = moments(inputs.double())
        self._offset, standard = targets.mean(dim=0), self._standard(inputs)
        left, gains = targets - self._offset, torch.zeros(inputs.shape[1], targets.shape[1])
        if standard.shape == left.shape:
            gains = (standard * left).mean(dim=0).diag()
            left = left - standard * gains.diagonal()
        held_out = torch.arange(len(inputs)) < len(inputs) // 5
        self._weights = gains + ridge(standard, left, held_out, PENALTIES)

    def _standard(self, inputs: Tensor) -> Tensor:
        return ((inputs - self._mean.to(inputs)) / self._spread.to(inputs)).float()

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._standard(inputs) @ self._weights + self._offset


def whitening(rows: Tensor, shrinkage: float = _LEAST_SHRINKAGE) -> Tensor:
    """Return W, shape (width, width), such that `rows @ W` has about the identity as its second moment.

    The correlations are shrunk toward 0 by at least `shrinkage`, and further if the rows are few (Ledoit and Wolf).
    """
    scales = rows.square().mean(dim=0).sqrt()
    scales = scales.clamp(min=max(1e-6 * float(scales.max()), 1e-30))
    standard, identity = rows / scales, torch.eye(rows.shape[1], dtype=torch.float64, device=rows.device)
    correlations = (standard.T @ standard).double() / len(rows)
    error = (standard.square().sum(dim=1).square().mean() - correlations.square().sum()) / len(rows)
    distance = (correlations - identity).square().sum().clamp(min=1e-12)
    shrinkage = min(1.0, max(shrinkage, float(error / distance)))
    root = torch.linalg.cholesky((1 - shrinkage) * correlations + shrinkage * identity)
    inverse: Tensor = torch.linalg.solve_triangular(root, identity, upper=False)
    return inverse.T.float() / scales[:, None]
