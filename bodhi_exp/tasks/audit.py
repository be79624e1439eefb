"""The Bodhi VLM pipeline: features, scores, groups, noise, assessment."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import pydantic
import torch

from bodhi_exp.assessors.auditor import Auditor, AuditSettings
from bodhi_exp.assessors.base import Assessor, Vectors
from bodhi_exp.assessors.magnitudes import Magnitudes
from bodhi_exp.assessors.result import AuditResult
from bodhi_exp.backbones.base import Backbone
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.arrays import widened
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.devices import statistics_device
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.data.arrays import Arrays
from bodhi_exp.data.image_pairs import ImagePairs
from bodhi_exp.data.pairs import LayerPair
from bodhi_exp.data.photos import PhotoSource
from bodhi_exp.data.recording import ClientRecording
from bodhi_exp.grouping.base import Grouping
from bodhi_exp.grouping.threshold import Threshold
from bodhi_exp.mechanisms.base import Mechanism
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.reporting.features import FeatureSample
from bodhi_exp.sensitivity.base import Sensitivity
from bodhi_exp.sensitivity.concepts import Concepts
from bodhi_exp.tasks.audit_inputs import GivenFeatures, Photographs
from bodhi_exp.tasks.audit_outcome import audit_outcome, dry_run_outcome
from bodhi_exp.tasks.base import Context, Outcome
from bodhi_exp.tasks.grouper import Grouper
from bodhi_exp.tasks.pixel_audit import audit_pixels
from bodhi_exp.tasks.survey import Survey


@runtime_checkable
class FeatureSource(Protocol):
    """A data set that holds features, and so needs no model."""

    def pairs(self, seed: int) -> Sequence[LayerPair]: ...


def prepare(**components: Any) -> dict[str, Any]:
    """Drop the components that this data set makes needless, and check the rest against each other."""
    dataset, concepts = components["dataset"], concept_list(components["concepts"])
    photos = isinstance(dataset, PhotoSource)
    own_noise = isinstance(dataset, Arrays | ClientRecording | ImagePairs)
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


def _spread(source: Photographs | GivenFeatures) -> float:
    """Return the sensitive clean values' standard deviation about their channels' means."""
    layers: dict[str, Magnitudes] = {}
    for seen in source.observations(NoNoise(), Survey()):
        clean = widened(seen.noised).numpy()
        layers.setdefault(seen.layer, Magnitudes(clean.shape[1])).add(clean, clean, len(clean), None)
    scatter = sum(layer.scatter for layer in layers.values())
    require((scatter > 0, "task.noise_to_feature needs sensitive features that vary."))
    return math.sqrt(scatter / sum(layer.sensitive * layer.dim for layer in layers.values()))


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
    probe_factor: pydantic.PositiveFloat | None = None,
    noise_to_feature: pydantic.PositiveFloat | None = None,
    pixel_images: pydantic.PositiveInt = 8,
    feature_plots: bool = False,
) -> Outcome:
    """Find the sensitive features, noise them unless the user already has, and check that noise."""
    seed, device, survey = context.seed, statistics_device(context.device), Survey()
    source: Photographs | GivenFeatures
    if isinstance(dataset, PhotoSource):
        assert backbone and sensitivity and grouping
        extractor = Extractor(backbone, context.cache)
        grouper = Grouper(extractor, sensitivity, grouping, threshold, concept_list(concepts), seed)
        source = Photographs(dataset, grouper, noise_on == "annotations")
    else:
        source = GivenFeatures(dataset.pairs(seed), grouping, threshold, seed)
    if context.dry_run:
        return dry_run_outcome(source, settings)

    declared, applied = reference if isinstance(reference, Noise) else None, mechanism or NoNoise()
    on_pixels = noise_space == "pixels" or isinstance(dataset, ImagePairs)
    if noise_to_feature is not None:
        if declared is None or not isinstance(applied, Noise) or on_pixels:
            raise InputError("task.noise_to_feature needs a built-in mechanism and reference, on features.")
        scale = noise_to_feature * _spread(source) / math.sqrt(declared.law.variance)
        declared, applied = replace(declared, scale=scale), replace(applied, scale=scale)

    plots = FeatureSample(seed)
    if on_pixels:
        assert declared and isinstance(source, Photographs)
        targets = source.pixel_targets(applied, survey, pixel_images)
        result = audit_pixels(targets, source.grouper.extractor, declared, assessor, settings, seed, device)
    else:
        auditor = Auditor(declared, settings, seed)
        for observation in source.observations(applied, survey):
            auditor.add(observation)
            if feature_plots:
                plots.add(observation)
        result = _assess(auditor, assessor, device, probe_factor, settings.alpha)
    return audit_outcome(
        result,
        survey,
        source.counts(),
        reference=declared,
        alpha=settings.alpha,
        self_test=mechanism is not None,
        min_group_coverage=min_group_coverage,
        fail_on_violation=fail_on_violation,
        charts=plots.charts(),
    )
