"""A learned codec that bounds each code's length and adds noise, which limits what any attacker can tell."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from bodhi_exp.client.codecs import Codec
from bodhi_exp.core.constraints import Count, Positive
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.mechanisms.stage import Stage

_BATCH, _RATE = 8, 2e-2


class _Mixing(nn.Module):
    """A linear map of each row and, if `pooled`, of the rows' mean, in which noise averages out."""

    def __init__(self, inputs: int, outputs: int, *, pooled: bool) -> None:
        super().__init__()
        self.own = nn.Linear(inputs, outputs, bias=False)
        self.shared = nn.Linear(inputs, outputs, bias=False) if pooled else None

    def forward(self, rows: Tensor) -> Tensor:
        """Map rows of shape (n, inputs) to shape (n, outputs)."""
        if self.shared is None:
            return torch.as_tensor(self.own(rows))
        mean = rows.mean(dim=0, keepdim=True)
        return torch.as_tensor(self.own(rows - mean) + self.shared(mean))


class _Decoder(nn.Module):
    mean: Tensor

    def __init__(self, mean: Tensor, spread: float, codec: "Bottleneck") -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self._spread, self._codec = spread, codec
        self.mixing = _Mixing(codec.width, len(mean), pooled=codec.pools)
        for weight in self.mixing.parameters():
            nn.init.zeros_(weight)

    def forward(self, values: Tensor) -> Tensor:
        """Estimate tokens, shape (n, token width), from their noisy codes, shape (n, code width).

        The gain gives the rows' mean a length near 1 at any noise, so that one learning rate serves.
        """
        codec, rows = self._codec, len(values) if self._codec.pools else 1
        noise = codec.width * codec.noise.noise_scale**2 if codec.noise else 0.0
        return torch.as_tensor(self.mean + self._spread * self.mixing(values * (rows / (1 + noise)) ** 0.5))


class _Narrowing(Stage):
    mean: Tensor
    keeps_precision = True

    def __init__(self, codec: "Bottleneck") -> None:
        super().__init__()
        self._codec = codec

    def fit_images(self, public: Sequence[Tensor]) -> None:
        """Train both sides to give the public tokens back through the noise."""
        codec, tokens = self._codec, torch.cat(list(public))
        self.register_buffer("mean", tokens.mean(dim=0))
        self._spread = float((tokens - self.mean).square().mean().sqrt()) or 1.0
        self.mixing = _Mixing(tokens.shape[1], codec.width, pooled=codec.pools)
        self.decoder = _Decoder(self.mean.clone(), self._spread, codec)
        optimiser = torch.optim.Adam(self.parameters(), _RATE)
        for step in range(codec.steps):
            optimiser.param_groups[0]["lr"] = _RATE * (1 - step / codec.steps)
            for turn, row in enumerate(torch.randint(len(public), (_BATCH,)).tolist()):
                decoded = self.decoder(self(public[row], Site(0, f"bottleneck {step} {turn}")))
                ((decoded - public[row]) / self._spread).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()

    def forward(self, values: Tensor, site: Site) -> Tensor:
        code, noise = self.mixing((values.float() - self.mean) / self._spread), self._codec.noise
        # Scaling to the bound, where a clip would only shorten, spends all of the signal that is allowed.
        code = code / code.norm(dim=(0, 1) if self._codec.pools else 1, keepdim=True).clamp(min=1e-12)
        sent: Tensor = noise.apply(code, replace(site, role="bottleneck")) if noise else code
        return sent.to(values.dtype)


@dataclass(frozen=True, kw_only=True)
class Bottleneck(Codec):
    """A learned codec that sends `width` numbers per token, scaled to length 1, with Gaussian noise.

    Args:
        mu: The greatest distance between two codes, in the noise's standard deviations. None adds no noise.
        clip_scope: "image" bounds all of an image's codes together; "vector" bounds each token's.
        steps: Optimiser steps on the public images. Fine-tuning trains the codec further.
    """

    width: Count = 16
    mu: Positive | None = 2.5
    clip_scope: Literal["image", "vector"] = "image"
    steps: Count = 300

    @property
    def label(self) -> str:
        return super().label + ("" if self.mu is None else f" at mu {self.mu:g}")

    @property
    def pools(self) -> bool:
        return self.clip_scope == "image"

    @property
    def noise(self) -> Noise | None:
        if self.mu is None:
            return None
        return Noise(family="gaussian", scale=2 / self.mu, clip_norm=1, clip_scope=self.clip_scope)

    def projection(self) -> Stage:
        return _Narrowing(self)
