"""Which part of the picture an encoder's grid covers. An encoder may crop or pad its input, and not say so."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from bodhi_exp.data.charts import PrintedCode

_CHARTS, _CHANNELS, _CLEARLY = 32, 48, 1.05
_ZOOMS = [2 ** (step / 20) for step in range(-12, 21) if step]  # from two thirds to double


@dataclass(frozen=True)
class Framing:
    """Takes a place in the picture to one on the grid. Both are shares of the sides, as y and x.

    Args:
        zooms: Above 1 for a crop, and below it for padding.
        anchors: The place that stays where it is, such as 0.5 for a centre crop.
    """

    zooms: tuple[float, float] = (1.0, 1.0)
    anchors: tuple[float, float] = (0.5, 0.5)

    def __call__(self, places: Tensor) -> Tensor:
        zooms, anchors = torch.tensor(self.zooms), torch.tensor(self.anchors)
        return places + (places - anchors) * (zooms - 1)

    @classmethod
    def of(cls, maps: Tensor, charts: Sequence[Sequence[PrintedCode]]) -> "Framing":
        """Find the framing under which maps, shape (n, rows, columns, channels), best show the codes' grounds."""
        features = maps[:_CHARTS, ..., :_CHANNELS].float()
        basis = torch.linalg.qr((features - features.mean(dim=0)).flatten(0, 2))[0]
        # The corners of each code, shape (charts, codes, 2, 2). Empty boxes fill the shorter charts up.
        corners = [
            torch.tensor([code.place.box for code in chart]).view(-1, 2, 2).flip(2)
            for chart in charts[:_CHARTS]
        ]
        boxes = torch.nn.utils.rnn.pad_sequence(corners, batch_first=True).float()

        def explained(framing: Framing) -> float:
            overlaps, framed = [], framing(boxes)
            for axis, cells in enumerate(maps.shape[1:3]):
                start, end = (
                    (cells * framed[..., edge, axis, None] - torch.arange(cells)).clamp(0, 1)
                    for edge in (0, 1)
                )
                overlaps.append(end - start)
            covered = overlaps[0].mT @ overlaps[1]
            covered = (covered - covered.mean(dim=0)).flatten()
            return float((covered @ basis).square().sum() / covered.square().sum().clamp(min=1e-9))

        best = centred = max([cls(), *(cls((zoom, zoom)) for zoom in _ZOOMS)], key=explained)
        for axis in (0, 1, 0):
            others = []
            for zoom, anchor in product([1.0, *_ZOOMS], (0.5, 0.0, 1.0)):
                zooms, anchors = list(best.zooms), list(best.anchors)
                zooms[axis], anchors[axis] = zoom, anchor
                others.append(replace(best, zooms=(zooms[0], zooms[1]), anchors=(anchors[0], anchors[1])))
            best = max(others, key=explained)
        if explained(best) < _CLEARLY * explained(centred):
            best = centred
        # A convolution's cells lie off their centres, which a slight zoom imitates. The reader learns that itself.
        is_slight = all(
            abs(zoom - 1) * cells < 1 for zoom, cells in zip(best.zooms, maps.shape[1:3], strict=True)
        )
        # What as many channels of noise would explain.
        by_chance = max(basis.shape[1], _CHANNELS) / len(basis)
        is_clear = explained(best) > _CLEARLY * explained(cls()) + by_chance
        return best if is_clear and not is_slight else cls()
