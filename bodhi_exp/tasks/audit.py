"""The Bodhi VLM pipeline: features, scores, groups, noise, assessment."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from bodhi_exp.assessors.auditor import Auditor, AuditSettings, Observation
from bodhi_exp.assessors.base import Assessor, Vectors
from bodhi_exp.assessors.features import observations
from bodhi_exp.assessors.result import AuditResult
from bodhi_exp.backbones.base import Backbone
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.devices import statistics_device
from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import to_pixels
from bodhi_exp.core.layers import Layer
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.arrays import Arrays
from bodhi_exp.data.image_pairs import ImagePairs
from bodhi_exp.data.pairs import LayerPair
from bodhi_exp.data.photos import Photo, PhotoSource
from bodhi_exp.grouping.base import Grouping, Scene
from bodhi_exp.grouping.threshold import Threshold
from bodhi_exp.mechanisms.base import Mechanism, Site
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.mechanisms.pixels import perturb
from bodhi_exp.reporting.features import FeatureSample
from bodhi_exp.sensitivity.annotations import annotated_mask
from bodhi_exp.sensitivity.base import Sensitivity
from bodhi_exp.sensitivity.concepts import Concepts
from bodhi_exp.tasks.audit_outcome import audit_outcome, dry_run_outcome
from bodhi_exp.tasks.base import Context, Outcome
from bodhi_exp.tasks.grouper import Grouped, Grouper, group_scene, selector
from bodhi_exp.tasks.pixel_audit import Target, audit_pixels
from bodhi_exp.tasks.survey import Survey, covered_patches


@runtime_checkable
class FeatureSource(Protocol):
    """A data set that holds features, and so needs no model."""

    def pairs(self, seed: int) -> Sequence[LayerPair]: ...


def prepare(**components: Any) -> dict[str, Any]:
    """Drop the components that this data set makes needless, and check the rest against each other."""
    dataset, concepts = components["dataset"], concept_list(components["concepts"])
    photos = isinstance(dataset, PhotoSource)
    own_noise = isinstance(dataset, Arrays | ImagePairs)
    pixels = components["noise_space"] == "pixels" or isinstance(dataset, ImagePairs)
    require(
        (
            photos or isinstance(dataset, FeatureSource),
            f"task=audit cannot read {type(dataset).__name__}: use images or arrays.",
        ),
        (photos or not pixels, "noise_space=pixels needs a data set of images."),
        (
            not pixels or isinstance(components["reference"], Noise),
            "Noise on pixels needs reference=laplace or gaussian.",
        ),
        (
            not own_noise or components["noise_on"] == "auto",
            "noise_on does not apply to your own noise: give masks.",
        ),
        (0 <= components["min_group_coverage"] <= 1, "min_group_coverage must be a share, from 0 to 1."),
    )
    if not photos:
        unused = ["backbone", "sensitivity", *(["grouping"] if components["noise_on"] != "groups" else [])]
        return components | dict.fromkeys([*unused, *(["mechanism"] if own_noise else [])])
    dataset.check_concepts(concepts)
    dataset.photos()
    if isinstance(sensitivity := components["sensitivity"], Concepts):
        components["sensitivity"] = sensitivity.for_backbone(components["backbone"], concepts)
    return components | ({"mechanism": None} if own_noise else {})


@dataclass(frozen=True)
class _Photographs:
    """The photographs' part of one audit."""

    dataset: PhotoSource
    grouper: Grouper
    mechanism: Mechanism
    on_annotations: bool
    survey: Survey

    def _grouped(self) -> Iterator[tuple[int, Photo, Grouped, Any]]:
        photos, concepts = self.dataset.photos(), self.grouper.concepts
        for index, (photo, grouped) in enumerate(track(self.grouper(photos), "Auditing images", len(photos))):
            mask = (
                annotated_mask(photo, concepts, "noise_on=annotations")
                if self.on_annotations
                else photo.mask(concepts)
            )
            yield index, photo, grouped, mask

    def noise_features(self) -> Iterator[Observation]:
        for index, photo, grouped, mask in self._grouped():
            truth = None if mask is None else covered_patches(mask, grouped.layers)
            marked = truth if truth and self.on_annotations else [group.sensitive for group in grouped.groups]
            error = values = 0.0
            for depth, (layer, sensitive) in enumerate(zip(grouped.layers, marked, strict=True)):
                clean = layer.values.index_select(0, sensitive.nonzero()[:, 0])
                site = Site(self.grouper.seed, f"{index} {photo.name}", depth, len(marked))
                noised = self.mechanism.apply(clean.clone(), site) if len(clean) else clean
                origins = np.column_stack([np.full(len(sensitive), index), np.arange(len(sensitive))])
                yield Observation(layer.name, layer.values, sensitive, noised, None, origins)
                error, values = (
                    error + float(torch.dist(noised.float(), clean.float(), 1)),
                    values + clean.numel(),
                )
            self.survey.add(grouped, truth, marked)
            self.survey.add_photo(photo, grouped, error / values if values else math.nan)

    def noise_pixels(self, limit: int) -> list[Target]:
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
            self.survey.add(grouped, truth, covered_patches(region, grouped.layers))
            self.survey.add_photo(photo, grouped)
            if region.any():
                kept[index] = self._target(photo, region, Site(seed, f"{index} {photo.name}"))
                kept = {i: kept[i] for i in sorted(sorted(kept, key=lambda i: ranks[i])[:limit])}
        return list(kept.values())

    def _target(self, photo: Photo, region: Any, site: Site) -> Target:
        if isinstance(dataset := self.dataset, ImagePairs):
            return Target(photo, region, lambda _: dataset.perturbed(photo))
        return Target(photo, region, lambda picture: perturb(picture, region, self.mechanism, site))


def _regrouped(
    pairs: Sequence[LayerPair], grouping: Grouping, threshold: Threshold, seed: int, survey: Survey
) -> list[LayerPair]:
    """Group labelled features with their labels as scores, and mark the groups in place of the labels."""
    labels = [pair.sensitive.flatten() for pair in pairs]
    layers = [
        Layer(p.name, (len(flags), 1), p.clean.flatten(0, -2)) for p, flags in zip(pairs, labels, strict=True)
    ]
    rng = stream(seed, "grouping")
    grouped = group_scene(
        grouping, Scene(layers, [flags.float() for flags in labels], selector(threshold), lambda: rng)
    )
    marked = [group.sensitive for group in grouped.groups]
    survey.add(grouped, labels, marked)
    return [
        replace(pair, sensitive=flags.view(pair.sensitive.shape))
        for pair, flags in zip(pairs, marked, strict=True)
    ]


def _assess(
    auditor: Auditor, assessor: Assessor, device: torch.device, probe: float | None, alpha: float
) -> AuditResult:
    evidence = auditor.evidence(device)
    result = auditor.result(assessor, evidence)
    if probe is None or evidence is None:
        return result
    weaker = {name: Vectors(v.clean, v.clean.lerp(v.observed, probe)) for name, v in evidence.layers.items()}
    p = assessor.assess(replace(evidence, layers=weaker)).metrics.get("bas_p_value", math.nan)
    return replace(
        result,
        metrics=result.metrics | {"probe_p_value": p, "probe_caught": p if math.isnan(p) else p <= alpha},
    )


def audit(
    context: Context,
    *,
    dataset: PhotoSource | FeatureSource,
    backbone: Backbone | None,
    sensitivity: Sensitivity | None,
    grouping: Grouping | None,
    mechanism: Mechanism | None,
    reference: Noise | NoNoise,
    assessor: Assessor,
    concepts: Sequence[str] | str,
    threshold: Threshold,
    settings: AuditSettings,
    noise_on: str = "auto",
    noise_space: str = "features",
    min_group_coverage: float = 0.0,
    fail_on_violation: bool = False,
    probe_factor: float | None = None,
    pixel_images: int = 8,
    feature_plots: bool = False,
) -> Outcome:
    """Find the sensitive features, noise them unless the user already has, and check that noise."""
    require(
        (probe_factor is None or probe_factor > 0, f"task.probe_factor={probe_factor} must be above 0."),
        (pixel_images > 0, f"task.pixel_images={pixel_images} must be 1 or more."),
    )
    seed, device, survey, counts = context.seed, statistics_device(context.device), Survey(), {}
    declared = reference if isinstance(reference, Noise) else None
    auditor, plots = Auditor(declared, settings, seed), FeatureSample(seed) if feature_plots else None

    def check_features(seen: Iterable[Observation]) -> AuditResult:
        for observation in seen:
            auditor.add(observation)
            if plots:
                plots.add(observation)
        return _assess(auditor, assessor, device, probe_factor, settings.alpha)

    if isinstance(dataset, PhotoSource):
        assert backbone and sensitivity and grouping
        extractor = Extractor(backbone, context.cache)
        if context.dry_run:
            return dry_run_outcome(dataset, extractor, settings)
        grouper = Grouper(extractor, sensitivity, grouping, threshold, concept_list(concepts), seed)
        photographs = _Photographs(
            dataset, grouper, mechanism or NoNoise(), noise_on == "annotations", survey
        )
        if declared and (noise_space == "pixels" or isinstance(dataset, ImagePairs)):
            result = audit_pixels(
                photographs.noise_pixels(pixel_images), extractor, declared, assessor, settings, seed, device
            )
        else:
            result = check_features(photographs.noise_features())
        work = {
            "images_encoded": extractor.encoded,
            "images_scored": grouper.scored,
            "images_grouped": grouper.grouped,
        }
        counts = {"images": len(dataset.photos()), **work, **dataset.counts()}
    else:
        pairs = dataset.pairs(seed)
        if context.dry_run:
            return dry_run_outcome(pairs, None, settings)
        if grouping and noise_on == "groups":
            pairs = _regrouped(pairs, grouping, threshold, seed, survey)
        result = check_features(observations(pairs, mechanism or NoNoise(), seed))
        counts = {
            "images": max((len(pair.clean) for pair in pairs if pair.clean.ndim == 3), default=0),
            "images_encoded": 0,
        }
    return audit_outcome(
        result,
        survey,
        counts,
        reference=declared,
        alpha=settings.alpha,
        self_test=mechanism is not None,
        min_group_coverage=min_group_coverage,
        fail_on_violation=fail_on_violation,
        charts=plots.charts() if plots else [],
    )
