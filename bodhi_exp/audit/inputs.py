"""What an audit looks at: photographs that are encoded and grouped, or features that are given."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bodhi_exp.audit.auditor import Observation
from bodhi_exp.audit.features import observations
from bodhi_exp.audit.group_statistics import GroupStatistics, covered_patches, covered_shares
from bodhi_exp.audit.pixels import Target
from bodhi_exp.core.geometry import to_pixels
from bodhi_exp.core.layers import Layer
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.image_pairs import ImagePairs
from bodhi_exp.data.pairs import LayerPair
from bodhi_exp.data.photos import Photo, PhotoSource, scale_metrics
from bodhi_exp.grouping.base import Grouping, Scene
from bodhi_exp.grouping.grouper import Grouped, Grouper, group_scene, selector
from bodhi_exp.grouping.localisation import POSITIVE_COVERAGE
from bodhi_exp.grouping.threshold import Threshold
from bodhi_exp.mechanisms.base import Mechanism, Site
from bodhi_exp.mechanisms.pixels import perturb
from bodhi_exp.sensitivity.annotations import annotated_mask


@dataclass(frozen=True, kw_only=True)
class _Listed(PhotoSource):
    given: Sequence[Photo]

    def listing(self) -> Sequence[Photo]:
        return self.given


@dataclass(frozen=True)
class Photographs:
    """Photographs that an audit encodes, groups and noises itself.

    Noise goes on each image's sensitive groups or, with `on_annotations`, on its annotated regions.
    """

    dataset: PhotoSource
    grouper: Grouper
    on_annotations: bool

    def counts(self) -> dict[str, int | str]:
        """Return the number of images, how many were not in the cache, and what the data set left out."""
        return {
            "images": len(self.dataset.photos()),
            "images_encoded": self.grouper.extractor.encoded,
            "images_scored": self.grouper.scored,
            "images_grouped": self.grouper.grouped,
            **self.dataset.counts(),
            **scale_metrics(self.dataset.photos()),
        }

    def _grouped(self) -> Iterator[tuple[int, Photo, Grouped, Any]]:
        photos, concepts = self.dataset.photos(), self.grouper.concepts
        for index, (photo, grouped) in enumerate(track(self.grouper(photos), "Auditing images", len(photos))):
            needed = self.on_annotations
            mask = annotated_mask(photo, concepts, "noise_on=annotations") if needed else photo.mask(concepts)
            yield index, photo, grouped, mask

    def observations(self, mechanism: Mechanism, statistics: GroupStatistics) -> Iterator[Observation]:
        """Yield each layer of each image with the mechanism's noise on it, and fill in `statistics`."""
        for index, photo, grouped, mask in self._grouped():
            shares = None if mask is None else covered_shares(mask, grouped.layers)
            truth = shares and [share >= POSITIVE_COVERAGE for share in shares]
            marked = truth if truth and self.on_annotations else [group.sensitive for group in grouped.groups]
            error, values, changed = 0.0, 0, []
            for depth, (layer, sensitive) in enumerate(zip(grouped.layers, marked, strict=True)):
                clean = layer.values.index_select(0, sensitive.nonzero()[:, 0])
                site = Site(self.grouper.seed, f"{index} {photo.name}", depth, len(marked))
                noised = mechanism.apply(clean.clone(), site) if len(clean) else clean
                origins = np.column_stack([np.full(len(sensitive), index), np.arange(len(sensitive))])
                yield Observation(layer.name, layer.values, sensitive, noised, None, origins, layer.grid)
                moves = (noised.float() - clean.float()).abs_().sum(dim=1)
                changed.append(sensitive.masked_scatter(sensitive, moves > 0).numpy())
                error += float(moves.sum())
                values += clean.numel()
            statistics.add(grouped, truth, marked)
            if shares:
                statistics.add_exposure(shares, changed)
            statistics.add_photo(photo, grouped, error / values if values else math.nan)

    def first_layers(self, mechanism: Mechanism, photos: Sequence[Photo]) -> list[Observation]:
        """Return the first layer of each of some other photographs, which are grouped and noised like these."""
        others = replace(self, dataset=_Listed(given=photos), grouper=copy.copy(self.grouper))
        found: dict[int, Observation] = {}
        for seen in others.observations(mechanism, GroupStatistics()):
            found.setdefault(int(seen.origins[0, 0]), seen)
        return list(found.values())

    def pixel_targets(self, mechanism: Mechanism, statistics: GroupStatistics, limit: int) -> list[Target]:
        """Return a seeded sample of the photographs that have a region to noise."""
        dataset, seed = self.dataset, self.grouper.seed
        ranks, kept = stream(seed, "pixel images").permutation(len(dataset.photos())), dict[int, Target]()
        for index, photo, grouped, mask in self._grouped():
            if isinstance(dataset, ImagePairs):
                region = dataset.declared(photo)
            else:
                top = grouped.groups[-1].sensitive, grouped.layers[-1].grid
                region = mask if self.on_annotations else to_pixels(*top, photo.load().size[::-1])
            truth = None if mask is None else covered_patches(mask, grouped.layers)
            statistics.add(grouped, truth, covered_patches(region, grouped.layers))
            statistics.add_photo(photo, grouped)
            if region.any():
                kept[index] = self._target(photo, region, mechanism, Site(seed, f"{index} {photo.name}"))
                kept = {i: kept[i] for i in sorted(sorted(kept, key=lambda i: ranks[i])[:limit])}
        return list(kept.values())

    def _target(self, photo: Photo, region: Any, mechanism: Mechanism, site: Site) -> Target:
        dataset = self.dataset
        if isinstance(dataset, ImagePairs):
            return Target(photo, region, lambda _: dataset.perturbed(photo))
        return Target(photo, region, lambda picture: perturb(picture, region, mechanism, site))


@dataclass(frozen=True)
class GivenFeatures:
    """Feature arrays that an audit is given, with or without their noise.

    Noise goes on the marked vectors or, with a `grouping`, on the groups that it makes of those marks.
    """

    pairs: Sequence[LayerPair]
    grouping: Grouping | None
    threshold: Threshold
    seed: int

    def counts(self) -> dict[str, int]:
        """Return the number of images, which is 0 if the arrays have no axis for them."""
        images = max((len(pair.clean) for pair in self.pairs if pair.clean.ndim == 3), default=0)
        return {"images": images, "images_encoded": 0}

    def observations(self, mechanism: Mechanism, statistics: GroupStatistics) -> Iterator[Observation]:
        """Return the layers in blocks. The mechanism noises those that come with no observed features."""
        pairs = self.pairs
        if self.grouping is not None:
            labels, rng = [pair.sensitive.flatten() for pair in pairs], stream(self.seed, "grouping")
            layers = [Layer(p.name, (p.sensitive.numel(), 1), p.clean.flatten(0, -2)) for p in pairs]
            scene = Scene(layers, [flags.float() for flags in labels], selector(self.threshold), lambda: rng)
            grouped = group_scene(self.grouping, scene)
            marked = [group.sensitive for group in grouped.groups]
            statistics.add(grouped, labels, marked, spatial=False)
            pairs = [
                replace(p, sensitive=flags.view_as(p.sensitive))
                for p, flags in zip(pairs, marked, strict=True)
            ]
        return observations(pairs, mechanism, self.seed)
