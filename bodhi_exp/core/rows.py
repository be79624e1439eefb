"""Between the shapes that users' modules work on and ours: one row for each token of one image."""

import math
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import Grid


def square_grid(tokens: int) -> Grid:
    """Return the grid of a plain sequence. The tokens that it has no cell for come first, as class tokens do."""
    return math.isqrt(tokens), math.isqrt(tokens)


def as_output(result: Any, owner: str) -> Tensor:
    """Return what a user's function gave as a tensor of real numbers, with its gradient and its precision."""
    if not isinstance(result, Tensor):
        if not hasattr(result, "__array__"):
            raise InputError(
                f"{owner} returned a {type(result).__name__}: return one tensor with all that is sent, as in "
                "lambda x: model(x).last_hidden_state."
            )
        result = torch.tensor(result.__array__().copy())
    tensor: Tensor = result.int_repr() if result.is_quantized else result.to_dense()
    require(
        (
            tensor.ndim and tensor.shape[-1],
            f"{owner} returned the shape {tuple(tensor.shape)}: keep the batch axis.",
        )
    )
    if tensor.is_complex():
        return torch.cat([tensor.real, tensor.imag], dim=1 if tensor.ndim == 4 else -1)
    return tensor


def to_rows(output: Tensor) -> tuple[Tensor, Grid]:
    """Return one image's (C, h, w), (tokens, dim) or (dim,) as rows, and their grid."""
    if output.ndim == 3 and output.shape[0] == output.shape[1] != output.shape[2]:  # channels last
        return output.flatten(0, 1), (output.shape[0], output.shape[1])
    if output.ndim > 2:
        return output.flatten(0, -3).flatten(1).T, (output.shape[-2], output.shape[-1])
    rows = output if output.ndim == 2 else output.reshape(1, -1)
    return rows, square_grid(len(rows))


def from_rows(rows: Tensor, grid: Grid, rank: int) -> Tensor:
    """Return rows as a batch of one image, of the given rank if they still fill the grid."""
    if rank == 4 and len(rows) == grid[0] * grid[1]:
        return rows.T.reshape(1, -1, *grid).contiguous()
    return rows if rank == 2 and len(rows) == 1 else rows[None]
