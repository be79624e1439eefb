"""One image's message as a server reads it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.client.message import Message
from bodhi_exp.client.pipeline import Pipeline, Sent
from bodhi_exp.client.vlm_pipeline import VlmPipeline, with_decoder
from bodhi_exp.core.geometry import Grid, correspondence
from bodhi_exp.core.rows import sequence_grid

_FINEST_SIDE = 32


@dataclass(frozen=True)
class Received:
    """The numbers in a message, and where in the image each row belongs.

    Args:
        values: The visual tokens or positions, shape (n, width).
        cells: Each row's cell of `grid`, shape (n,); negative for a class token. None where that is not sent.
        text: At a cut, the positions after the image, shape (m, width).
        nbytes: The size of the message.
        own_grid: The image's own grid, if the message has been moved to another.
        shares: After folding, the share of each cell that was kept, shape (cells,).
    """

    values: Tensor
    cells: Tensor | None
    grid: Grid
    text: Tensor | None = None
    nbytes: int = 0
    own_grid: Grid | None = None
    shares: Tensor | None = None

    @property
    def mask(self) -> Tensor:
        """1 for each cell that is known to be kept, shape (cells,)."""
        mask = torch.zeros(self.grid[0] * self.grid[1])
        return mask if self.cells is None else mask.index_fill(0, self.cells[self.cells >= 0], 1)

    @property
    def kept(self) -> Tensor:
        """The share of each cell that the sender is known to have kept, which folding does not hide."""
        return self.mask if self.cells is None or self.shares is None else self.shares

    def copy(self) -> "Received":
        """Return a message that can be changed in place without touching this one."""
        tensors: dict[str, Any] = {name: x.clone() for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)

    def rows(self, chosen: Tensor) -> "Received":
        """Return the message with only some of its rows, chosen by a mask or by their indices."""
        cells = None if self.cells is None else self.cells[chosen]
        return replace(self, values=self.values[chosen], cells=cells)

    def by_cell(self, absent: Tensor) -> Tensor:
        """Return each cell's row in reading order, shape (cells, width). A cell that has none gets `absent`."""
        assert self.cells is not None
        placed = self.cells >= 0
        return absent.repeat(len(self.mask), 1).index_copy(0, self.cells[placed], self.values[placed])

    def rows_at(self, cells: Tensor, absent: Tensor) -> Tensor:
        """Return `by_cell` for some cells, which may be those of class tokens.

        Class tokens pair in their order if there are as many, and are otherwise averaged.
        """
        assert self.cells is not None
        rows = self.by_cell(absent)[cells.clamp(min=0)]
        leading, is_leading = self.values[self.cells < 0], cells < 0
        if len(leading) == is_leading.sum():
            rows[is_leading] = leading
        else:
            rows[is_leading] = leading.mean(dim=0) if len(leading) else absent
        return rows

    def on(self, grid: Grid) -> "Received":
        """Move to another grid, where each cell takes the row that lies over its centre."""
        if grid == self.grid:
            return self
        moved = replace(self, grid=grid, own_grid=self.own_grid or self.grid)
        if self.cells is None:
            return moved
        placed, leading = (self.cells >= 0).nonzero()[:, 0], (self.cells < 0).nonzero()[:, 0]
        row_at = torch.full((len(self.mask),), -1).index_copy(0, self.cells[placed], placed)
        rows = row_at[correspondence(self.grid, grid)]
        cells = (rows >= 0).nonzero()[:, 0]
        values = self.values[torch.cat([leading, rows[cells]])]
        return replace(moved, values=values, cells=torch.cat([self.cells[leading], cells]), shares=None)

    def pooled(self, grid: Grid) -> "Received":
        """Average the rows in each cell of a coarser grid, and any class tokens into one."""
        assert self.cells is not None
        homes = torch.where(self.cells < 0, -1, correspondence(grid, self.grid)[self.cells.clamp(min=0)])
        return replace(self, cells=homes, grid=grid, shares=None).averaged()

    def averaged(self) -> "Received":
        """Replace the rows that share a cell by their mean."""
        assert self.cells is not None
        cells, place, counts = self.cells.unique(return_inverse=True, return_counts=True)
        sums = self.values.new_zeros(len(cells), self.values.shape[1]).index_add(0, place, self.values)
        return replace(self, values=sums / counts[:, None], cells=cells)

    def folded(self) -> "Received":
        """Fold each square of a very fine grid into one wider row. Nothing is lost, and the attacks stay quick."""
        factor = math.ceil(max(self.grid) / _FINEST_SIDE)
        if factor == 1 or self.cells is None:
            return self
        rows, columns = (math.ceil(side / factor) for side in self.grid)
        full = self.by_cell(self.values.mean(dim=0))
        padding = 0, columns * factor - self.grid[1], 0, rows * factor - self.grid[0]
        maps = functional.pad(full.T.unflatten(1, self.grid), padding, mode="replicate")
        values = functional.pixel_unshuffle(maps, factor).flatten(1).T
        leading = self.values[self.cells < 0].repeat_interleave(factor**2, dim=1)
        cells = torch.arange(-len(leading), len(values))
        shares = functional.avg_pool2d(self.mask.view(1, *self.grid), factor, ceil_mode=True).flatten()
        folded = replace(self, values=torch.cat([leading, values]), cells=cells, grid=(rows, columns))
        return replace(folded, own_grid=self.own_grid or self.grid, shares=shares)


def numbers(pipeline: Pipeline, message: Message) -> Tensor:
    """Unpack a message's values, shape (rows, width), as floats that hold them exactly."""
    values = pipeline.last_link.unpack(message.parts).cpu()
    return values.float() if values.element_size() < 4 or values.dtype == torch.float32 else values.double()


def read_cut(pipeline: VlmPipeline, message: Message, grids: list[Grid]) -> list[Received]:
    """Split a message of activations at a cut into its examples, whose images have these `grids`."""
    found, start = [], pipeline.vlm.image_start
    for segment, grid in zip(message.segments(numbers(pipeline, message)), grids, strict=True):
        positions = segment.positions[segment.is_visual]
        placed = pipeline.policy.keep_positions or (
            pipeline.thinning is not None and not pipeline.thins_before_cut
        )
        cells = pipeline.vlm.cells_at(positions, grid if placed else None)
        known = placed and len(cells) > 0 and bool((cells < grid[0] * grid[1]).all())
        values, text = segment.embeddings[segment.is_visual], segment.embeddings[~segment.is_visual][start:]
        # With every visual token withdrawn, what is left of the image is in the text's positions.
        values = values if len(cells) else text
        found.append(Received(values, cells if known else None, grid, text, message.nbytes // len(grids)))
    return found


def read(pipeline: Pipeline, sent: Sent) -> Received:
    """Return what a server gets from one request's message. Beside it, it knows only the size of the image."""
    message, (visual,) = sent.message, sent.visuals
    grid, tokens = visual.grid, len(visual.pruned.mask)
    if not pipeline.sends_tokens:
        return read_cut(with_decoder(pipeline), message, [grid])[0]
    values, cells = numbers(pipeline, message), message.kept(tokens)
    if cells is not None:  # a row that the mask does not mark is a class token, and comes first
        cells = functional.pad(cells, (len(values) - len(cells), 0), value=-1)
    elif len(values) == tokens or visual.pruned.mask.all():
        as_encoded = len(values) in (tokens, len(visual.pruned.cells))
        grid = grid if as_encoded else sequence_grid(len(values), grid)
        cells = torch.arange(grid[0] * grid[1] - len(values), grid[0] * grid[1])
    return Received(values, cells, grid, nbytes=message.nbytes)
