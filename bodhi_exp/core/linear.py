"""Linear statistics of tokens: moments, principal components and ridge regression."""

from dataclasses import dataclass

import torch
from torch import Tensor

PENALTIES = torch.logspace(-4, 4, 17, dtype=torch.float64)  # per row


def moments(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and standard deviation. A constant channel gets the others' usual one."""
    mean, spread = tokens.mean(dim=0), tokens.std(dim=0, correction=0)
    varies = spread > torch.finfo(tokens.dtype).eps * mean.abs()
    return mean, torch.where(varies, spread, spread[varies].median() if varies.any() else 1.0)


def principal_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return up to `count` leading axes, shape (width, count), and the rows' variance along each."""
    rows, width = centred.shape
    squares, vectors = torch.linalg.eigh(centred.T @ centred if width <= rows else centred @ centred.T)
    squares, vectors = squares.flip(0)[:count].clamp(min=0), vectors.flip(1)[:, :count]
    if width > rows:
        real = squares > 1e-12 * squares[0]
        vectors = centred.T @ vectors * torch.where(real, squares.rsqrt(), 0.0)
    # An axis has no sign of its own, and two hosts must agree on one.
    signs = vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True)).sign()
    return vectors * signs, squares / rows


@dataclass(frozen=True)
class PrincipalComponents:
    """The leading principal components of standardised tokens. It works in float64, as scales may differ widely.

    Args:
        axes: Shape (width, components), the leading one first.
        deviations: The tokens' spread along each axis, shape (components,).
    """

    mean: Tensor
    axes: Tensor
    deviations: Tensor

    @classmethod
    def of(cls, tokens: Tensor, components: int) -> "PrincipalComponents":
        """Fit at most `components` axes to tokens of shape (n, width)."""
        wide = tokens.double()
        mean, spread = moments(wide)
        axes, variances = principal_axes((wide - mean) / spread, components)
        return cls(mean, axes / spread[:, None], variances.clamp(min=1e-12).sqrt().float())

    def __call__(self, tokens: Tensor) -> Tensor:
        return ((tokens.double() - self.mean) @ self.axes).float()


def ridge(inputs: Tensor, targets: Tensor, held_out: Tensor, penalties: Tensor = PENALTIES) -> Tensor:
    """Return the weights, at the penalty that does best on the rows `held_out` when fitted without them."""
    if len(inputs) < inputs.shape[1]:  # the weights lie in the span of the rows, which is a smaller problem
        span, coordinates = torch.linalg.qr(inputs.double().T)
        within: Tensor = span @ ridge(coordinates.T, targets.double(), held_out, penalties)
        return within.to(inputs.dtype)

    def products(rows: Tensor) -> tuple[Tensor, Tensor]:
        chosen = inputs[rows]
        return (chosen.T @ chosen).double(), (chosen.T @ targets[rows]).double()

    (gram, cross), (held_gram, held_cross) = products(~held_out), products(held_out)
    values, vectors = torch.linalg.eigh(gram)
    turned = vectors.T @ cross
    # The held-out squared error, less a constant, without ever forming the predictions.
    quadratic = (vectors.T @ held_gram @ vectors) * (turned @ turned.T)
    linear = (turned * (vectors.T @ held_cross)).sum(dim=1)
    penalties = penalties * max(1, len(inputs))
    shrink = 1 / (values.clamp(min=0) + penalties[:, None])
    errors = ((shrink @ quadratic) * shrink).sum(dim=1) - 2 * shrink @ linear
    penalty = penalties[errors.argmin() if held_out.any() else len(penalties) // 2]
    weights: Tensor = torch.linalg.solve(
        gram + held_gram + penalty * torch.eye(len(gram)), cross + held_cross
    )
    return weights.to(inputs.dtype)


@dataclass(frozen=True)
class LinearMap:
    """An affine map from rows of one width to rows of another, fitted by ridge regression."""

    basis: PrincipalComponents
    weights: Tensor
    offset: Tensor

    @classmethod
    def fit(cls, inputs: Tensor, targets: Tensor, held_out: Tensor) -> "LinearMap":
        """Fit the map from inputs (n, width) to targets (n, other width).

        `held_out` marks the rows that choose the penalty, which may then be next to nothing.
        """
        basis, offset = PrincipalComponents.of(inputs, 2048), targets.double().mean(dim=0)
        penalties = torch.logspace(-12, 4, 33, dtype=torch.float64)
        return cls(basis, ridge(basis(inputs).double(), targets - offset, held_out, penalties), offset)

    def __call__(self, inputs: Tensor) -> Tensor:
        return (self.basis(inputs).double() @ self.weights + self.offset).float()

    def as_layer(self) -> torch.nn.Linear:
        """Return the map as a frozen linear layer."""
        weight = self.basis.axes @ self.weights
        layer = torch.nn.Linear(len(weight), weight.shape[1], device="meta")
        state = {
            "weight": weight.T.float().contiguous(),
            "bias": (self.offset - self.basis.mean @ weight).float(),
        }
        layer.load_state_dict(state, assign=True)
        return layer.requires_grad_(False)
