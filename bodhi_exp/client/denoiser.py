"""The server's removal of known noise: a Wiener filter along the public tokens' principal axes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bodhi_exp.mechanisms.noise import Noise


class Denoiser(nn.Module):
    """The least-squares linear estimate of a token, given its clipped and noised copy.

    Args:
        images: Each public image's clean tokens.
        selective: Only some tokens are noised, so leave alone those that look clean.
    """

    mean: Tensor
    axes: Tensor
    variances: Tensor
    scales: Tensor

    def __init__(self, images: Sequence[Tensor], noise: Noise, *, selective: bool) -> None:
        super().__init__()
        clean, clipped = torch.cat(list(images)), torch.cat([noise.clip(tokens) for tokens in images])
        self._gain = float((clean * clipped).sum() / clipped.square().sum().clamp(min=1e-30))
        self._selective = selective
        deviation = noise.noise_scale * noise.law.variance**0.5
        width, mean = clean.shape[1], clipped.mean(dim=0)
        scales = deviation * torch.ones(width) * torch.as_tensor(noise.channel_factors(width))
        # In these units the noise has variance 1. Rows that chose the axes would understate the minor ones.
        rows, apart = (clipped - mean).double() / scales, max(1, len(clean) // 4)
        axes = torch.linalg.eigh(rows[apart:].T @ rows[apart:]).eigenvectors
        variances = (rows[:apart] @ axes).square().mean(dim=0).clamp(min=1e-20)
        for name, value in {"mean": mean, "axes": axes, "variances": variances, "scales": scales}.items():
            self.register_buffer(name, value.float())

    def _surprise(self, values: Tensor, gain: float, noise: float) -> Tensor:
        """Return twice each row's negative log-likelihood, less a constant."""
        variances = gain**2 * self.variances + noise
        along = (values - gain * self.mean) / self.scales @ self.axes
        return (along.square() / variances + variances.log()).sum(dim=1, keepdim=True)

    def forward(self, values: Tensor) -> Tensor:
        """Estimate the clean tokens from noisy ones, both of shape (n, width)."""
        along = (values - self.mean) / self.scales @ self.axes * (self.variances / (self.variances + 1))
        estimate = self._gain * (self.mean + along @ self.axes.T * self.scales)
        if not self._selective:
            return estimate
        looks_noised = self._surprise(values, 1, 1) < self._surprise(values, self._gain, 0)
        return torch.where(looks_noised, estimate, values)
