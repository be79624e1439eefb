"""Sharing scores between similar vectors.

MDAV (maximum distance to average vector) makes the clusters, and NCP (the normalised certainty penalty)
measures how spread out each one is.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from bodhi_exp.core.constraints import Checked, Count, Positive
from bodhi_exp.core.geometry import Grid
from bodhi_exp.grouping.base import Scene
from bodhi_exp.grouping.mdav import mdav_labels
from bodhi_exp.grouping.ncp import certainty_penalty

_MAX_SET = 1024  # MDAV is quadratic, so larger maps are clustered tile by tile
_TILE_SIDE = 16


def _tiles(grid: Grid) -> list[Tensor]:
    cells = torch.arange(grid[0] * grid[1])
    if len(cells) <= _MAX_SET:
        return [cells]
    bands = cells.view(grid).tensor_split(math.ceil(grid[0] / _TILE_SIDE))
    return [
        tile.flatten() for band in bands for tile in band.tensor_split(math.ceil(grid[1] / _TILE_SIDE), dim=1)
    ]


def _penalties(vectors: Tensor, labels: Tensor, ranges: Tensor, k: int) -> Tensor:
    """Return each cluster's NCP. All clusters but the last have exactly k members."""
    members = vectors.index_select(0, labels.argsort())
    regular = max(len(labels) // k - 1, 0) * k
    last = certainty_penalty(members[None, regular:], ranges)
    if not regular:
        return last
    return torch.cat([certainty_penalty(members[:regular].unflatten(0, (-1, k)), ranges), last])


def _cluster(scene: Scene, k: int) -> dict[str, Tensor]:
    """Return each vector's cluster and that cluster's NCP, with the layers end to end."""
    sizes = [len(layer.values) for layer in scene.layers]
    labels, penalties = torch.empty(sum(sizes), dtype=torch.int64), torch.empty(sum(sizes))
    alike = defaultdict(list)
    for index, layer in enumerate(scene.layers):
        tiles, whole = _tiles(layer.grid), scene.unit_vectors[index]
        for cells in tiles:
            vectors = whole if len(tiles) == 1 else whole.index_select(0, cells)
            alike[vectors.shape].append((vectors, cells + sum(sizes[:index]), scene.ranges[index]))
    used = 0
    for sets in alike.values():
        batch = mdav_labels(torch.stack([vectors for vectors, _, _ in sets]), k)
        for (vectors, cells, ranges), own in zip(sets, batch, strict=True):
            spread = _penalties(vectors, own, ranges, k)
            labels[cells], penalties[cells] = own + used, spread[own]
            used += len(spread)
    return {"labels": labels, "penalties": penalties}


@dataclass(frozen=True, kw_only=True)
class Clustered(Checked):
    """A grouping that first shares scores within clusters, as both the paper's searches do.

    Args:
        mdav: Give each vector the mean score of its MDAV cluster.
        k: The smallest cluster.
        ncp: Let a cluster whose NCP is above `max_ncp` keep its members' own scores, as they are not alike.
    """

    mdav: bool = True
    k: Count = 8
    ncp: bool = True
    max_ncp: Positive = 0.8

    def shared_scores(self, scene: Scene) -> list[Tensor]:
        """Return each layer's scores, shape (cells,), after averaging within clusters that are tight."""
        if not self.mdav:
            return list(scene.scores)
        clusters = scene.remember(f"mdav {self.k}", lambda: _cluster(scene, self.k))
        labels, own = clusters["labels"], torch.cat(list(scene.scores))
        # In float64, so that equal scores stay equal whatever the cluster's size.
        shared = (labels.bincount(own.double()) / labels.bincount()).float()[labels]
        if self.ncp:
            shared = torch.where(clusters["penalties"] <= self.max_ncp, shared, own)
        return list(shared.split([len(scores) for scores in scene.scores]))
