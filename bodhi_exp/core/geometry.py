"""Moving images, masks and scores between grids. The whole image is stretched over a model's input.

A crop would hide a person at the edge. Without one, every grid of every model divides the same picture
evenly, so masks, boxes and scores move between grids by resampling alone.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

Grid = tuple[int, int]  # rows, columns


def render(image: Image.Image, size: Grid) -> Tensor:
    """Return the whole RGB image at `size`, as uint8 of shape (3, rows, columns)."""
    resized = image.resize((size[1], size[0]), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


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
