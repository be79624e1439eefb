import numpy as np
import pytest
import torch
from PIL import Image

from bodhi_exp.reporting.pruning_pictures import heat, masked


@pytest.mark.parametrize("grid", [(2, 2), (1, 4), (4, 1), (1, 1)])
def test_the_first_cell_is_drawn_in_its_place_on_any_grid(grid):
    black, cells = Image.new("RGB", (8, 8)), grid[0] * grid[1]
    first = np.zeros((8, 8), bool)
    first[: 8 // grid[0], : 8 // grid[1]] = True
    kept = np.asarray(masked(black, torch.tensor([0]), grid)).max(axis=2) == 0
    yellow = np.asarray(heat(black, torch.eye(cells)[0], grid))[..., 1] > 100
    assert kept.tolist() == yellow.tolist() == first.tolist()
