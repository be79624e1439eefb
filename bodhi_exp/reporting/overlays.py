"""Sensitive groups drawn over a photograph."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from bodhi_exp.core.geometry import Grid, correspondence

_SIDE = 320
_TINT, _EDGE = (235, 60, 30), (255, 235, 0)


def overlay_groups(image: Image.Image, layers: Sequence[tuple[Grid, Tensor]]) -> Image.Image:
    """Tint each patch by the share of layers that call it sensitive, and outline those where half do."""
    picture = image.copy()
    picture.thumbnail((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    finest = max((grid for grid, _ in layers), key=lambda grid: grid[0] * grid[1])
    votes = torch.stack([mask[correspondence(grid, finest)] for grid, mask in layers]).float().mean(dim=0)

    def enlarged(levels: Tensor) -> Image.Image:
        return Image.fromarray(levels.view(finest).numpy().astype(np.uint8)).resize(
            picture.size, Image.Resampling.NEAREST
        )

    picture.paste(_TINT, mask=enlarged(120 * votes))
    picture.paste(_EDGE, mask=enlarged(255 * (votes >= 0.5)).filter(ImageFilter.FIND_EDGES))
    return picture
