"""Scores from a detector head's confidence."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bodhi_exp.core.concepts import plain
from bodhi_exp.core.geometry import Grid

_NEGLIGIBLE_CONFIDENCE = 1e-3


def detection_scores(
    extras: Mapping[str, Tensor], labels: Sequence[str], concepts: Sequence[str], grid: Grid
) -> Tensor:
    """Return, for each cell, the highest confidence for the concepts among the boxes around it.

    Confidence fades from a box's centre, to 1/e at its edge, since objects do not fill their boxes' corners.
    """
    columns = [index for index, label in enumerate(labels) if plain(label) in concepts]
    confidences = extras["confidences"][:, columns].amax(dim=1)
    kept = confidences > _NEGLIGIBLE_CONFIDENCE
    start, end = extras["boxes"][kept].chunk(2, dim=1)
    centres, halves = (start + end) / 2, (end - start) / 2

    def fade(axis: int, cells: int) -> Tensor:
        offsets = (torch.arange(cells) + 0.5) / cells - centres[:, axis, None]
        return torch.exp(-((offsets / halves[:, axis, None].clamp(min=0.5 / cells)) ** 2).clamp(max=30))

    maps = (confidences[kept, None] * fade(1, grid[0]))[:, :, None] * fade(0, grid[1])[:, None, :]
    return maps.amax(dim=0).flatten() if len(maps) else torch.zeros(grid[0] * grid[1])
