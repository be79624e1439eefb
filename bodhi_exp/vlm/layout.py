"""Where an image's tokens go in the prompt, for a model that does not just number them row by row."""

from dataclasses import dataclass

import torch
from torch import Tensor

VISUAL = -1


@dataclass(frozen=True)
class TokenLayout:
    """The stretch of the prompt that one image fills, with one entry for each place in it.

    Args:
        cells: The cell of the grid whose token each place holds, shape (places,). An overview's are negative.
        offsets: Each place's position within the slot, shape (places,), or (places, axes) for several axes.
        ids: The token at each place that holds text, such as a mark between two tiles, and VISUAL elsewhere.
    """

    cells: Tensor
    offsets: Tensor
    ids: Tensor

    @property
    def span(self) -> int:
        """The offset at which the text after the image starts."""
        return int(self.offsets.max()) + 1

    def rows(self, cells: Tensor) -> Tensor:
        """Return each place's index in `cells`, or -1 where its cell is absent or it holds text."""
        index = torch.full((int((self.ids == VISUAL).sum()),), -1)
        index[cells] = torch.arange(len(cells))
        return torch.where(self.ids == VISUAL, index[self.cells], -1)

    def cells_at(self, offsets: Tensor) -> Tensor:
        """Return the grid cell at each offset. An offset with no visual token gets one beyond the grid."""
        visual = self.ids == VISUAL
        known = dict(zip(map(str, self.offsets[visual].tolist()), self.cells[visual].tolist(), strict=True))
        return torch.tensor([known.get(str(one), len(known)) for one in offsets.tolist()], dtype=torch.long)
