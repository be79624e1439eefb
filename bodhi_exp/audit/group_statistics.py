"""What an audit learns about the groups, gathered image by image."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.core.geometry import Grid, coverage
from bodhi_exp.core.layers import Layer
from bodhi_exp.data.photos import Photo
from bodhi_exp.grouping.grouper import Grouped
from bodhi_exp.grouping.localisation import POSITIVE_COVERAGE, Localisation

_PICTURES = 12
_MEAN_OVER_LAYERS = ("localization_auroc", "precision", "recall", "random_precision", "random_recall")


def covered_patches(
    mask: NDArray[np.bool_], layers: Sequence[Layer], share: float = POSITIVE_COVERAGE
) -> list[Tensor]:
    by_grid = {grid: coverage(mask, grid) >= share for grid in {layer.grid for layer in layers}}
    return [by_grid[layer.grid] for layer in layers]


class GroupStatistics:
    """`examples` holds the first photographs, each with its highest score and its groups by layer."""

    def __init__(self) -> None:
        self.examples: list[tuple[Photo, float, list[tuple[Grid, Tensor]]]] = []
        self.images: list[dict[str, object]] = []
        self._localisation: dict[str, Localisation] = defaultdict(Localisation)
        self._names: list[str] = []
        self._sums, self._counts = np.zeros(()), np.zeros(())
        self._in_groups = self._noised = 0

    def add(self, grouped: Grouped, truth: Sequence[Tensor] | None, noised: Sequence[Tensor]) -> None:
        """Take one image's groups, its annotated patches if any, and the patches that get noise."""
        self._names = [layer.name for layer in grouped.layers]
        for name, group, positive in zip(self._names, grouped.groups, truth or (), strict=False):
            self._localisation[name].add(group, positive)
        masks = [group.sensitive.numpy() for group in grouped.groups]
        links = [group.links for group in grouped.groups]
        figures = np.column_stack([[mask.mean() for mask in masks], grouped.penalties.numpy(), links])
        self._sums, self._counts = self._sums + np.nan_to_num(figures), self._counts + np.isfinite(figures)
        chosen = np.concatenate(masks)
        self._in_groups += int(chosen.sum())
        self._noised += int((chosen & torch.cat(list(noised)).numpy()).sum())

    def add_photo(self, photo: Photo, grouped: Grouped, deviation: float = math.nan) -> None:
        peak = float(grouped.groups[-1].scores.max())
        self.images.append(
            {"image": len(self.images), "name": photo.name, "highest_score": peak, "deviation": deviation}
        )
        if len(self.examples) < _PICTURES:
            masks = [
                (layer.grid, group.sensitive)
                for layer, group in zip(grouped.layers, grouped.groups, strict=True)
            ]
            self.examples.append((photo, peak, masks))

    def layers(self) -> pd.DataFrame:
        if not self._names:
            return pd.DataFrame()
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            means = pd.DataFrame(
                self._sums / self._counts, columns=["group_share", "ncp_sensitive", "ncp_other", "links"]
            )
        located = pd.DataFrame([layer.figures() for layer in self._localisation.values()])
        return pd.concat([pd.DataFrame({"layer": self._names}), located, means], axis=1)

    def metrics(self, layers: pd.DataFrame) -> dict[str, float]:
        if layers.empty:
            return {}
        names = [name for name in (*_MEAN_OVER_LAYERS, "group_share", "ncp_sensitive") if name in layers]
        coverage = self._noised / self._in_groups if self._in_groups else math.nan
        return {**{name: float(layers[name].mean()) for name in names}, "group_coverage": coverage}
