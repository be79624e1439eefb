"""Queries, keys and attention inside a vision encoder, by which some pruners rank tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_QUERIES_AT_ONCE = 1024


@contextmanager
def recorded_heads(attention: Any) -> Iterator[list[Tensor]]:
    """Yield a list that receives an attention layer's queries and keys, each (images, heads, n, head width)."""
    found = [torch.empty(0), torch.empty(0)]

    def record(projection: nn.Module, _: object, output: Tensor) -> None:
        heads = output.float().unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        found[projection is attention.k_proj] = heads

    with attention.q_proj.register_forward_hook(record), attention.k_proj.register_forward_hook(record):
        yield found


def received_attention(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the mean attention that each patch receives from all patches and heads, shape (n,).

    Args:
        queries, keys: Shape (heads, n, head width).
    """
    total = keys.new_zeros(keys.shape[1])
    for own_queries, own_keys in zip(queries * queries.shape[-1] ** -0.5, keys, strict=True):
        for part in own_queries.split(_QUERIES_AT_ONCE):
            total += (part @ own_keys.T).softmax(dim=-1).sum(dim=0)
    return total / (queries.shape[0] * queries.shape[1])
