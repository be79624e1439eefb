"""A faster tanh form of the GELU activation. PyTorch's CPU kernel takes an eighth of SigLIP's time."""

import math

import torch
from torch import Tensor, nn

_SLOPE = 2 * math.sqrt(2 / math.pi)
_CHUNK_VALUES = 1 << 17  # these stay in the processor's cache from one step to the next


class _TanhGelu(nn.Module):
    """GELU's tanh form, by 1 + tanh(u) = 2 sigmoid(2u)."""

    def forward(self, values: Tensor) -> Tensor:
        """Apply GELU to each value. On a CPU, with no gradient, this overwrites the input."""
        if not values.is_cpu or values.requires_grad:
            return nn.functional.gelu(values, approximate="tanh")
        for x in values.view(-1).split(_CHUNK_VALUES):
            x.mul_(torch.addcmul(x.new_tensor(_SLOPE), x, x, value=_SLOPE * 0.044715).mul_(x).sigmoid_())
        return values


def speed_up_gelu(tower: nn.Module) -> None:
    """Put the faster GELU into each block of a `transformers` tower that uses the tanh form."""
    from transformers.activations import GELUTanh

    for block in tower.modules():
        if isinstance(getattr(block, "activation_fn", None), GELUTanh):
            block.activation_fn = _TanhGelu()
