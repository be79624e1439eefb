"""From photographs to sensitive groups, with every stage cached."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.layers import Features, Layer
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.regions import Annotation
from bodhi_exp.grouping.base import Group, Grouping, Scene
from bodhi_exp.grouping.ncp import certainty_penalty
from bodhi_exp.grouping.threshold import Threshold
from bodhi_exp.sensitivity.base import Sensitivity, Subject

_THRESHOLD_IMAGES = 256  # a data-set-wide quantile comes from a sample of this many


@dataclass(frozen=True)
class Grouped:
    """One image's layers and groups.

    Args:
        penalties: The NCP of the sensitive and the other vectors, shape (layers, 2).
        own: Each layer's own scores, before any grouping.
    """

    layers: Sequence[Layer]
    groups: Sequence[Group]
    penalties: Tensor
    own: Sequence[Tensor]


def group_scene(grouping: Grouping, scene: Scene) -> Grouped:
    """Group one image's layers, check the result, and measure the spread of each group."""
    groups = grouping.group(scene)
    fits = [tuple(g.sensitive.shape) for g in groups] == [(len(layer.values),) for layer in scene.layers]
    require((fits, f"{type(grouping).__name__} must return one group per layer, with a flag per vector."))
    penalties = torch.full((len(groups), 2), math.nan)
    for depth, (group, vectors, ranges) in enumerate(
        zip(groups, scene.unit_vectors, scene.ranges, strict=True)
    ):
        for side, members in enumerate((group.sensitive, ~group.sensitive)):
            if members.any():
                penalties[depth, side] = certainty_penalty(
                    vectors.index_select(0, members.nonzero()[:, 0]), ranges
                )
    return Grouped(scene.layers, groups, penalties, scene.scores)


def selector(threshold: Threshold, cutoffs: Sequence[float] | None = None) -> Callable[[int, Tensor], Tensor]:
    """Return a scene's `select`: by each layer's fixed cutoff if given, or else by the threshold's own."""
    return lambda index, scores: scores >= (threshold.cutoff(scores) if cutoffs is None else cutoffs[index])


@dataclass
class Grouper:
    """Encodes, scores and groups photographs when it is called, with each stage cached.

    `scored` and `grouped` count the images whose scores and groups were not in the cache.
    """

    extractor: Extractor
    sensitivity: Sensitivity
    grouping: Grouping
    threshold: Threshold
    concepts: Sequence[str]
    seed: int
    scored: int = 0
    grouped: int = 0

    def __call__(self, photos: Sequence[Photo]) -> Iterator[tuple[Photo, Grouped]]:
        cutoffs = self._dataset_cutoffs(photos) if self.threshold.scope == "dataset" else None
        for photo, features in zip(photos, self.extractor.features(photos), strict=True):
            yield photo, self._groups(photo, features, cutoffs)

    def _dataset_cutoffs(self, photos: Sequence[Photo]) -> list[float]:
        sample = [
            photos[i] for i in sorted(stream(0, "threshold").permutation(len(photos))[:_THRESHOLD_IMAGES])
        ]
        pairs = track(
            zip(sample, self.extractor.features(sample), strict=True), "Finding the thresholds", len(sample)
        )
        scores = [[group.scores.clone() for group in self._groups(*pair, None).groups] for pair in pairs]
        return [self.threshold.cutoff(torch.cat(layer)) for layer in zip(*scores, strict=True)]

    @cached_property
    def _identities(self) -> tuple[str, str]:
        grouping = describe(self.grouping), describe(self.threshold), code_digest(Grouper)
        return digest(describe(self.sensitivity), code_digest(Annotation), self.concepts), digest(grouping)

    def _scores(self, photo: Photo, features: Features, key: str) -> list[Tensor]:
        sizes = [len(layer.values) for layer in features.layers]

        def score() -> dict[str, Tensor]:
            scores = self.sensitivity.score(Subject(photo, features, self.extractor), self.concepts)
            fits = [tuple(s.shape) for s in scores] == [(size,) for size in sizes]
            if not fits or not torch.cat(scores).isfinite().all():
                raise InputError(
                    f"{type(self.sensitivity).__name__} must return one finite score per vector."
                )
            self.scored += 1
            return {"scores": torch.cat(scores).float()}

        return list(self.extractor.cache.fetch("scores", key, score)["scores"].split(sizes))

    def _groups(self, photo: Photo, features: Features, cutoffs: Sequence[float] | None) -> Grouped:
        cache, features_key = self.extractor.cache, self.extractor.key(photo)
        annotation = photo.annotation and (repr(photo.annotation.regions), sorted(photo.annotation.labels))
        scores_key = digest(features_key, self._identities[0], annotation)
        key = digest(scores_key, self._identities[1], cutoffs)
        seeded_key = digest(key, self.seed)
        if (entry := cache.get("groups", key) or cache.get("groups", seeded_key)) is None:
            rng, drawn = stream(self.seed, "grouping", photo.digest), []

            def draw() -> np.random.Generator:
                drawn.append(True)  # only then do the groups depend on the seed
                return rng

            code = code_digest(type(self.grouping), Grouper)
            scene = Scene(
                features.layers,
                self._scores(photo, features, scores_key),
                selector(self.threshold, cutoffs),
                draw,
                lambda name, compute: cache.fetch("clusters", digest(features_key, code, name), compute),
            )
            fresh = group_scene(self.grouping, scene)
            self.grouped += 1
            entry = {
                "scores": torch.cat([group.scores.float() for group in fresh.groups]),
                "sensitive": torch.cat([group.sensitive.bool() for group in fresh.groups]),
                "links": torch.tensor([group.links for group in fresh.groups]),
                "penalties": fresh.penalties,
                "own": torch.cat(list(fresh.own)),
            }
            cache.put("groups", seeded_key if drawn else key, entry)
        sizes = [len(layer.values) for layer in features.layers]
        parts = entry["scores"].split(sizes), entry["sensitive"].split(sizes), entry["links"].tolist()
        groups = [Group(*part) for part in zip(*parts, strict=True)]
        return Grouped(features.layers, groups, entry["penalties"], entry["own"].split(sizes))
