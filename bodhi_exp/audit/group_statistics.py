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

from bodhi_exp.core.geometry import Grid, correspondence, coverage
from bodhi_exp.core.intervals import clustered_fraction
from bodhi_exp.core.layers import Layer
from bodhi_exp.data.photos import Photo
from bodhi_exp.grouping.grouper import Grouped
from bodhi_exp.grouping.localisation import POSITIVE_COVERAGE, Localisation, centre_prior

_PICTURES = 12
_MEAN_OVER_LAYERS = (
    "localization_auroc", "localization_auroc_own", "localization_auroc_top_copy", "localization_auroc_centre",
    "precision", "recall", "random_precision", "random_recall",
)  # fmt: skip


def covered_shares(mask: NDArray[np.bool_], layers: Sequence[Layer]) -> list[Tensor]:
    """Return the share of each patch of each layer that a pixel mask covers."""
    by_grid = {grid: coverage(mask, grid) for grid in {layer.grid for layer in layers}}
    return [by_grid[layer.grid] for layer in layers]


def covered_patches(
    mask: NDArray[np.bool_], layers: Sequence[Layer], share: float = POSITIVE_COVERAGE
) -> list[Tensor]:
    """Return the patches of each layer that count as annotated."""
    return [shares >= share for shares in covered_shares(mask, layers)]


def _rivals(grouped: Grouped, depth: int) -> dict[str, Tensor]:
    """Return what a layer's scores must beat: its own without any grouping, the top layer's, and a guess."""
    top, grid = grouped.layers[-1].grid, grouped.layers[depth].grid
    copied = (
        grouped.groups[-1].scores if top == grid else grouped.groups[-1].scores[correspondence(top, grid)]
    )
    return {"own": grouped.own[depth], "top_copy": copied, "centre": centre_prior(grid)}


class GroupStatistics:
    """Gathers how large the sensitive groups are, and how well they match the annotations and the noise.

    `examples` holds the first photographs, each with its highest score and its groups by layer.
    """

    def __init__(self) -> None:
        self.examples: list[tuple[Photo, float, list[tuple[Grid, Tensor]]]] = []
        self.images: list[dict[str, object]] = []
        self._localisation: dict[str, Localisation] = defaultdict(Localisation)
        self._names: list[str] = []
        self._sums, self._counts = np.zeros(()), np.zeros(())
        self._in_groups = self._noised = 0
        self._left_clean: list[NDArray[np.float64]] = []

    def add(
        self,
        grouped: Grouped,
        truth: Sequence[Tensor] | None,
        noised: Sequence[Tensor],
        *,
        spatial: bool = True,
    ) -> None:
        """Take one image's groups, its annotated patches if any, and the patches that get noise."""
        self._names = [layer.name for layer in grouped.layers]
        for depth, positive in enumerate(truth or ()):
            rivals = _rivals(grouped, depth) if spatial else None
            self._localisation[self._names[depth]].add(grouped.groups[depth], positive, rivals)
        masks = [group.sensitive.numpy() for group in grouped.groups]
        links = [group.links for group in grouped.groups]
        figures = np.column_stack([[mask.mean() for mask in masks], grouped.penalties.numpy(), links])
        self._sums, self._counts = self._sums + np.nan_to_num(figures), self._counts + np.isfinite(figures)
        chosen = np.concatenate(masks)
        self._in_groups += int(chosen.sum())
        self._noised += int((chosen & torch.cat(list(noised)).numpy()).sum())

    def add_exposure(self, shares: Sequence[Tensor], changed: Sequence[NDArray[np.bool_]]) -> None:
        """Take, for each layer of one image, the annotated share of each patch and the patches that were changed."""
        areas = [
            (region[~touched].sum() / len(region), region.mean() * (1 - touched.mean()), region.mean())
            for region, touched in zip(map(Tensor.numpy, shares), changed, strict=True)
        ]
        self._left_clean.append(np.mean(areas, axis=0, dtype=np.float64))

    def _exposure(self) -> dict[str, float]:
        if not self._left_clean:
            return {}
        clean, blind, whole = np.transpose(self._left_clean)
        ours, chance = (clustered_fraction(part, whole, np.arange(len(whole))) for part in (clean, blind))
        return ours.named("annotated_clean_share") | {"annotated_clean_share_baseline": chance.value}

    def add_photo(self, photo: Photo, grouped: Grouped, deviation: float = math.nan) -> None:
        """Add a photograph's row to `images`. `deviation` is the mean absolute size of its noise."""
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
        """Return one row for each layer: how well its groups localise, their size and their spread."""
        if not self._names:
            return pd.DataFrame()
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            means = pd.DataFrame(
                self._sums / self._counts, columns=["group_share", "ncp_sensitive", "ncp_other", "links"]
            )
        located = pd.DataFrame([layer.figures() for layer in self._localisation.values()])
        return pd.concat([pd.DataFrame({"layer": self._names}), located, means], axis=1)

    def metrics(self, layers: pd.DataFrame) -> dict[str, float]:
        """Return the means over the table that `layers` gave, and how much of the groups got noise."""
        if layers.empty:
            return {}
        names = [name for name in (*_MEAN_OVER_LAYERS, "group_share", "ncp_sensitive") if name in layers]
        coverage = self._noised / self._in_groups if self._in_groups else math.nan
        means = {name: float(layers[name].mean()) for name in names}
        return {**means, "group_coverage": coverage, **self._exposure()}
