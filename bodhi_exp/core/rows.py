"""Between the shapes that users' modules work on and ours: one row for each token of one image."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import Grid

Shape = tuple[int, ...]
SQUARE = 1, 1
_MOST_LISTED = 12
_PATCHES, _MOST_LEADING = (1, 2, 3, 4, 7, 8, 14, 16, 28, 32, 64), 9


def sequence_grid(tokens: int, frame: Grid = SQUARE) -> Grid:
    """Return the grid of a plain sequence. The tokens that it has no cell for come first, as class tokens do.

    Args:
        frame: The size of what the tokens were made from.
    """
    if frame[0] != frame[1]:
        for patch, rounded in product(_PATCHES, (math.floor, math.ceil)):
            rows, columns = (rounded(side / patch) for side in frame)
            if rows * columns > 0 and 0 <= tokens - rows * columns <= min(_MOST_LEADING, rows * columns // 2):
                return rows, columns
    return math.isqrt(tokens), math.isqrt(tokens)


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "__array__")


def parts_of(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield all that nested containers hold, each with the code that picks it out, such as "['out'][0]"."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from parts_of(part, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from parts_of(part, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from parts_of(getattr(value, field.name), f"{path}.{field.name}")
    elif value is not None:
        yield path, value


def _only_array(result: Any, owner: str, *, all_is_sent: bool) -> Any:
    parts = dict(parts_of(result))
    arrays = {path: part for path, part in parts.items() if _is_array(part)}
    returned = f"{owner} returned a {type(result).__name__}"
    require((arrays, f"{returned} that holds no tensor: return one."))
    if all_is_sent and len(parts) > 1:
        raise InputError(f"{returned} of {len(parts)} parts: return one tensor with all that is sent.")
    if len(arrays) > 1:
        choices = [f"{path} of shape {tuple(array.shape)}" for path, array in arrays.items()]
        listed = ", ".join(choices[:_MOST_LISTED]) + (", and more" if len(choices) > _MOST_LISTED else "")
        advice = f"Return the one that is sent, as in lambda x: model(x){next(iter(arrays))}"
        raise InputError(f"{returned} with {len(arrays)} tensors: {listed}. {advice}.")
    return next(iter(arrays.values()))


def as_output(result: Any, owner: str, *, all_is_sent: bool = True) -> Tensor:
    """Return what a user's function gave as a tensor of real numbers, with its gradient and its precision.

    Args:
        result: A tensor or an array, or containers that hold just one.
        all_is_sent: Refuse anything beside it, such as a number, which an attack would not see.
    """
    if not _is_array(result):
        result = _only_array(result, owner, all_is_sent=all_is_sent)
    if not isinstance(result, Tensor):
        result = torch.tensor(result.__array__().copy())
    tensor: Tensor = result.int_repr() if result.is_quantized else result.to_dense()
    if not tensor.ndim or not tensor.shape[-1]:
        raise InputError(f"{owner} returned the shape {tuple(tensor.shape)}: keep the batch axis.")
    if tensor.is_complex():
        return torch.cat([tensor.real, tensor.imag], dim=1 if tensor.ndim == 4 else -1)
    return tensor


def _may_be_grid(rows: int, columns: int, frame: Grid) -> bool:
    """A map has its frame's proportions, but for the rounding of each side, unless the model makes it square."""
    is_alike = frame[0] != frame[1] and abs(rows * frame[1] - columns * frame[0]) <= sum(frame)
    return rows == columns or is_alike


def _has_channels_last(shape: Shape, frame: Grid) -> bool:
    return (
        len(shape) == 3
        and _may_be_grid(shape[0], shape[1], frame)
        and not _may_be_grid(shape[1], shape[2], frame)
    )


def to_rows(output: Tensor, like: Shape = (), frame: Grid = SQUARE) -> tuple[Tensor, Grid]:
    """Return one image's (C, h, w), (h, w, C), (tokens, dim) or (dim,) as rows, and their grid.

    Args:
        like: The shape that it was made from, which decides where a cube has its channels.
        frame: The size of the picture, or of the grid, that it was made from.
    """
    is_cube = output.ndim == 3 and len(set(output.shape)) == 1
    if _has_channels_last(like if is_cube else output.shape, frame):
        return output.flatten(0, 1), (output.shape[0], output.shape[1])
    if output.ndim > 2:
        return output.flatten(0, -3).flatten(1).T, (output.shape[-2], output.shape[-1])
    rows = output if output.ndim == 2 else output.reshape(1, -1)
    return rows, sequence_grid(len(rows), frame)


def from_rows(rows: Tensor, grid: Grid, rank: int, like: Shape = ()) -> Tensor:
    """Return rows as a batch of one image, laid out as the encoder gave it if they still fill the grid.

    Args:
        like: The shape of the encoder's own output for one image, if that is known.
    """
    if rank < 4 or len(rows) != grid[0] * grid[1]:
        return rows if rank == 2 and len(rows) == 1 else rows[None]
    if len(like) == 3 and like[:2] == grid != like[1:]:
        return rows.reshape(1, *grid, -1)
    channels = like[:-2] if math.prod(like) == rows.numel() else (-1,)
    return rows.T.reshape(1, *channels, *grid).contiguous()


def in_place_of(output: Tensor, rows: Tensor, frame: Grid) -> Tensor:
    """Return a layer's output for one picture, with other rows. It keeps the class tokens that those lack."""
    image = output[0] if len(output) == 1 else output
    own, grid = to_rows(image, frame=frame)
    if not own.is_floating_point():
        rows = rows.round().clamp(torch.iinfo(own.dtype).min, torch.iinfo(own.dtype).max)
    rows = torch.cat([own[: len(own) - len(rows)], rows.to(own)])
    return from_rows(rows, grid, min(image.ndim + 1, 4), tuple(image.shape)).reshape(output.shape)
