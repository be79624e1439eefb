"""Moving images, masks and scores between grids. The whole image is stretched over a model's input.

A crop would hide a person at the edge. Without one, every grid of every model divides the same picture
evenly, so masks, boxes and scores move between grids by resampling alone. For a model that pads an image to
a square, that picture is the square.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

Grid = tuple[int, int]  # rows, columns
Colour = tuple[int, ...]

USUAL_SIDE = 224  # pixels, of an input whose size nothing else decides
_LONGEST_SQUARE = 8192  # a panorama's square could otherwise take gigabytes


def as_grid(size: int | Sequence[int]) -> Grid:
    """Return a size as rows and columns. One number stands for a square."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def render(image: Image.Image, size: Grid) -> Tensor:
    """Return the whole RGB image at `size`, as uint8 of shape (3, rows, columns)."""
    resized = image.resize((size[1], size[0]), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    """Return float images, shape (n, channels, rows, columns), at another size."""
    if tuple(images.shape[2:]) == tuple(size):
        return images
    return functional.interpolate(images, tuple(size), mode="bilinear", antialias=True)


def to_square(image: Image.Image, colour: Colour | float) -> Image.Image:
    """Return the image in the middle of a square of one colour, whose side is the image's longer one."""
    if image.width == image.height:
        return image
    image = image.reduce(-(-max(image.size) // _LONGEST_SQUARE))
    side = max(image.size)
    square = Image.new(image.mode, (side, side), colour)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def mask_to_square(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a pixel mask as it lies on `to_square` of its image."""
    return np.asarray(to_square(Image.fromarray(mask.astype(np.float32)), 0)) > 0


def from_square(values: Tensor, size: tuple[int, int]) -> Tensor:
    """Stretch the part of `values`, shape (channels, n, n), that an image of this width and height fills."""
    shares = [length / max(size) for length in size]
    zoom = torch.tensor([[[shares[0], 0, 0], [0, shares[1], 0]]], device=values.device)
    places = functional.affine_grid(zoom, [1, *values.shape], align_corners=False)
    return functional.grid_sample(values[None].float(), places, padding_mode="border", align_corners=False)[0]


@lru_cache(maxsize=64)
def _overlaps(cells: int, pixels: int) -> Tensor:
    """Return the share of each cell that each pixel makes up, shape (cells, pixels)."""
    edges = torch.arange(cells + 1, dtype=torch.float64)[:, None] * pixels / cells
    return ((edges - torch.arange(pixels)).clamp(0, 1).diff(dim=0) * cells / pixels).float()


def coverage(mask: NDArray[np.bool_], grid: Grid) -> Tensor:
    """Return the exact share of each cell that a pixel mask covers, in raster order, shape (cells,)."""
    rows, columns = _overlaps(grid[0], mask.shape[0]), _overlaps(grid[1], mask.shape[1])
    if not mask.any():
        return torch.zeros(grid[0] * grid[1])
    shares = rows @ torch.from_numpy(mask.astype(np.float32)) @ columns.T
    return shares.flatten().round(decimals=5)  # so that exactly half is not lost to rounding


def resample(scores: Tensor, source: Grid, target: Grid) -> Tensor:
    """Move scores of shape (..., cells) to another grid: bilinear, with averaging when it is coarser."""
    if source == target:
        return scores
    maps = scores.reshape(-1, 1, *source).float()
    moved = functional.interpolate(maps, size=target, mode="bilinear", antialias=True)
    return moved.reshape(*scores.shape[:-1], -1)


def correspondence(source: Grid, target: Grid) -> Tensor:
    """Return, for each cell of `target`, the index of the `source` cell that holds its centre (Eq. 5)."""
    rows, columns = ((2 * torch.arange(t) + 1) * s // (2 * t) for s, t in zip(source, target, strict=True))
    return (rows[:, None] * source[1] + columns).flatten()


def to_pixels(cells: Tensor, grid: Grid, size: Grid) -> NDArray[np.bool_]:
    """Return a mask over a grid's cells as a pixel mask of shape `size`."""
    return cells.cpu()[correspondence(grid, size)].reshape(size).numpy()


@lru_cache(maxsize=8)
def squared_distances(grid: Grid) -> Tensor:
    """Return the squared distance between every two cells, in cells, shape (cells, cells)."""
    places = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1])).float()
    return (places[:, None] - places).square().sum(dim=-1)
