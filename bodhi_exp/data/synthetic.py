"""The paper's synthetic hierarchical features (Section IV-B4)."""

from dataclasses import dataclass

import torch

from bodhi_exp.core.constraints import Checked, Count, PositiveShare
from bodhi_exp.core.streams import stream
from bodhi_exp.data.pairs import LayerPair


@dataclass(frozen=True, kw_only=True)
class Synthetic(Checked):
    """Values from N(0, 2^2) plus an offset from U(-1, 1) per dimension; each vector is sensitive by chance."""

    layers: Count = 4
    vectors: Count = 200
    dim: Count = 8
    sensitive_share: PositiveShare = 0.3

    def pairs(self, seed: int) -> list[LayerPair]:
        """Draw the clean layers and their sensitive vectors. The audit adds the noise."""
        pairs = []
        for index in range(self.layers):
            rng = stream(seed, "synthetic", index)
            values = rng.normal(0, 2, (self.vectors, self.dim)) + rng.uniform(-1, 1, self.dim)
            labels = torch.from_numpy(rng.random(self.vectors) < self.sensitive_share)
            pairs.append(LayerPair(f"layer{index}", torch.from_numpy(values).float(), None, labels))
        return pairs
