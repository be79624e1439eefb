"""The paper's bottom-up and top-down searches, their union, and a blind control."""

from dataclasses import dataclass

import torch

from bodhi_exp.core.constraints import Share
from bodhi_exp.core.geometry import correspondence
from bodhi_exp.grouping.base import Group, Scene
from bodhi_exp.grouping.clusters import Clustered


@dataclass(frozen=True, kw_only=True)
class Bua(Clustered):
    """The bottom-up search (BUA, Algorithm 1): every layer is partitioned by its own scores."""

    def group(self, scene: Scene) -> list[Group]:
        """Return each layer's vectors whose shared score passes the threshold, from bottom to top."""
        return [
            Group(scores, scene.select(index, scores))
            for index, scores in enumerate(self.shared_scores(scene))
        ]


@dataclass(frozen=True, kw_only=True)
class Tda(Clustered):
    """The top-down search (TDA, Algorithm 2): each layer is refined by the one above.

    A vector's score becomes `link_weight` of the score above it and the rest its own. It is sensitive if
    that passes the threshold, or if it is linked: selected by its own score and under the group above.
    `links=False` leaves out that second way in (Eq. 5).
    """

    link_weight: Share = 0.8
    links: bool = True

    def group(self, scene: Scene) -> list[Group]:
        """Return each layer's group, found from the top down and listed from bottom to top."""
        own = self.shared_scores(scene)
        groups = [Group(own[-1], scene.select(len(own) - 1, own[-1]))]
        for index in reversed(range(len(own) - 1)):
            above, down = groups[0], correspondence(scene.layers[index + 1].grid, scene.layers[index].grid)
            linked = above.sensitive[down] & scene.select(index, own[index])
            scores = own[index].lerp(above.scores[down], self.link_weight)
            links = float(linked.sum() / above.sensitive[down].sum())
            groups.insert(0, Group(scores, scene.select(index, scores) | (linked & self.links), links))
        return groups


@dataclass(frozen=True, kw_only=True)
class Both(Tda):
    """The paper's full pipeline: sensitive if either search says so, with the mean of their scores."""

    def group(self, scene: Scene) -> list[Group]:
        upward = Bua(mdav=self.mdav, k=self.k, ncp=self.ncp, max_ncp=self.max_ncp).group(scene)
        return [
            Group((up.scores + down.scores) / 2, up.sensitive | down.sensitive, down.links)
            for up, down in zip(upward, super().group(scene), strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class Random(Tda):
    """As many vectors as TDA selects in each layer of each image, chosen blindly."""

    def group(self, scene: Scene) -> list[Group]:
        rng, groups = scene.stream(), []
        for model in super().group(scene):
            scores = torch.from_numpy(rng.random(len(model.scores))).float()
            chosen = scores.topk(int(model.sensitive.sum())).indices
            groups.append(Group(scores, torch.zeros_like(model.sensitive).index_fill_(0, chosen, True)))
        return groups
