"""Rounding tokens to a few bits, and packing those into bytes."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from bodhi_exp.core.linear import moments
from bodhi_exp.core.tensorfile import Tensors

Bits = Literal[1, 2, 3, 4, 8]
# Each token's levels span the share of its largest value, among these, at which its error is least.
_SPANS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.3, 0.2)
_OUTLIER_NORM = 10  # times the median: inside a decoder, the first position is far larger than all others


def _bits(codes: Tensor, count: int) -> Tensor:
    """Write out the `count` lowest bits of each number along the last axis, the lowest first."""
    shifts = torch.arange(count, dtype=torch.uint8, device=codes.device)
    return codes.to(torch.uint8)[..., None].bitwise_right_shift(shifts).bitwise_and(1).flatten(-2)


def _numbers(bits: Tensor, count: int) -> Tensor:
    groups = functional.pad(bits, (0, -bits.shape[-1] % count)).unflatten(-1, (-1, count))
    shifts = torch.arange(count, dtype=torch.uint8, device=bits.device)
    return torch.bitwise_left_shift(groups, shifts).sum(-1, dtype=torch.uint8)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Pack whole numbers below 2**bits along the last axis, the first in the lowest bits of a byte."""
    return _numbers(_bits(codes, bits), 8)


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """Undo `pack_bits`: return the first `count` numbers of `bits` bits each, along the last axis."""
    return _numbers(_bits(packed, 8), bits)[..., :count]


class Quantiser(nn.Module):
    """Rounds tokens to `bits` bits a value, on evenly spaced levels whose step each token chooses."""

    mean: Tensor
    spread: Tensor

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits
        self._centre: float = (2**bits - 1) / 2

    def fit(self, public: Tensor) -> None:
        """Take each channel's mean and spread from public tokens, shape (n, width), to standardise by."""
        norms = public.norm(dim=1)
        mean, spread = moments(public[norms <= _OUTLIER_NORM * norms.median()])
        self.register_buffer("mean", mean)
        # A channel that barely varies in a few public images would otherwise take all of a token's levels.
        self.register_buffer("spread", spread.clamp(min=0.25 * float(spread.mean())))

    def _codes(self, standard: Tensor, steps: Tensor) -> Tensor:
        return (standard / steps.float()[:, None] + self._centre).round().clamp(0, 2 * self._centre)

    def pack(self, values: Tensor) -> Tensors:
        """Return the packed `values`, shape (n, bytes), and each token's step in two bytes, as `scales`."""
        standard = (values.detach().float() - self.mean) / self.spread
        widest = standard.abs().amax(dim=1).clamp(min=1e-20) / self._centre
        tried = torch.stack([(span * widest).bfloat16() for span in _SPANS])
        errors = [(self._codes(standard, s) - self._centre) * s.float()[:, None] - standard for s in tried]
        best = torch.stack([error.square().sum(dim=1) for error in errors]).argmin(dim=0, keepdim=True)
        steps = tried.gather(0, best)[0]
        return {"values": pack_bits(self._codes(standard, steps), self.bits), "scales": steps}

    def unpack(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Return the rounded tokens, shape (n, width), from the parts that `pack` made."""
        codes = unpack_bits(parts["values"].to(self.mean.device), self.bits, len(self.mean))
        return (codes - self._centre) * parts["scales"].to(self.mean)[:, None] * self.spread + self.mean
