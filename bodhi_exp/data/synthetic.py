"""The paper's synthetic hierarchical features (Section IV-B4)."""

from dataclasses import dataclass

import torch

from bodhi_exp.core.errors import at_least, require
from bodhi_exp.core.streams import stream
from bodhi_exp.data.pairs import LayerPair


@dataclass(frozen=True, kw_only=True)
class Synthetic:
    """Values from N(0, 2^2) plus an offset from U(-1, 1) per dimension; each vector is sensitive by chance."""

    layers: int = 4
    vectors: int = 200
    dim: int = 8
    sensitive_share: float = 0.3

    def __post_init__(self) -> None:
        require(
            *(at_least(f"dataset.{name}", getattr(self, name), 1) for name in ("layers", "vectors", "dim")),
            (
                0 < self.sensitive_share <= 1,
                f"dataset.sensitive_share={self.sensitive_share} must be in (0, 1].",
            ),
        )

    def pairs(self, seed: int) -> list[LayerPair]:
        """Draw the clean layers and their sensitive vectors. The audit adds the noise."""
        pairs = []
        for index in range(self.layers):
            rng = stream(seed, "synthetic", index)
            values = rng.normal(0, 2, (self.vectors, self.dim)) + rng.uniform(-1, 1, self.dim)
            labels = torch.from_numpy(rng.random(self.vectors) < self.sensitive_share)
            pairs.append(LayerPair(f"layer{index}", torch.from_numpy(values).float(), None, labels))
        return pairs
