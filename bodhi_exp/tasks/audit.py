"""Audit the noise on sensitive features, as the Bodhi VLM paper does: find them, noise them, and assess."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import pandas as pd
import pydantic

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.base import Assessor, Several
from bodhi_exp.assessors.empa import Empa
from bodhi_exp.audit.auditor import Auditor
from bodhi_exp.audit.figures import estimate_needs, with_group_figures
from bodhi_exp.audit.group_statistics import GroupStatistics
from bodhi_exp.audit.inputs import GivenFeatures, Photographs
from bodhi_exp.audit.pixels import audit_pixels
from bodhi_exp.audit.result import AuditResult
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.backbones.plain import as_backbone
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.devices import statistics_device
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.data.arrays import Arrays
from bodhi_exp.data.image_pairs import ImagePairs
from bodhi_exp.data.pairs import LayerPair
from bodhi_exp.data.photos import PhotoSource
from bodhi_exp.data.recording import ClientRecording
from bodhi_exp.grouping.base import Grouping
from bodhi_exp.grouping.grouper import Grouper
from bodhi_exp.grouping.threshold import Threshold
from bodhi_exp.mechanisms.faults import INDEPENDENT
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.mechanisms.stage import as_mechanism
from bodhi_exp.reporting.audit import audit_page
from bodhi_exp.reporting.features import FeatureSample
from bodhi_exp.reporting.overlays import overlay_groups
from bodhi_exp.reporting.page import Chart, Page
from bodhi_exp.sensitivity.base import Sensitivity
from bodhi_exp.sensitivity.concepts import Concepts
from bodhi_exp.tasks.audit_steps import (
    assess,
    attack_code,
    attacks_on,
    gather,
    sensitive_spread,
    try_mechanism,
)
from bodhi_exp.tasks.base import Context, Outcome
from bodhi_exp.tasks.unused import Unused, because, of_noise

_HEADLINE = (
    "verdict", "epsilon_hat_per_vector", "epsilon_hat_per_image", "scale_ratio", "epsilon_hat", "bas", "bas_p_value",
    "noise_to_feature", "localization_auroc",
    "annotated_clean_share", "psnr_region", "utility", "empa_shortfall", "images", "images_encoded",
)  # fmt: skip
_LAYER_CURVES = (
    "scale_ratio", "epsilon_hat", "bas", "bias", "bas_p_value", "deviation", "rmse", "noise_to_feature",
    "localization_auroc", "precision", "recall", "ncp_sensitive",
)  # fmt: skip
_MAX_IMAGE_CURVE = 1000


@runtime_checkable
class FeatureSource(Protocol):
    """A data set that holds features, and so needs no model."""

    def pairs(self, seed: int) -> Sequence[LayerPair]:
        """Return each layer's clean features, with the observed ones if the data set has those."""
        ...


def _is_on_pixels(dataset: Any, noise_space: str) -> bool:
    return noise_space == "pixels" or isinstance(dataset, ImagePairs)


def prepare(**components: Any) -> dict[str, Any]:
    """Drop the components that this data set makes needless, and check the rest against each other."""
    dataset, concepts = components["dataset"], concept_list(components["concepts"])
    photos = isinstance(dataset, PhotoSource)
    own_noise = isinstance(dataset, Arrays | ClientRecording | ImagePairs)
    pixels = _is_on_pixels(dataset, components["noise_space"])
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
        needless = ["backbone", "sensitivity", *(["grouping"] if components["noise_on"] != "groups" else [])]
        return components | dict.fromkeys([*needless, *(["mechanism"] if own_noise else [])])
    dataset.check_concepts(concepts)
    dataset.photos()
    if isinstance(sensitivity := components["sensitivity"], Concepts):
        components["sensitivity"] = sensitivity.for_backbone(components["backbone"], concepts)
    return components | ({"mechanism": None} if own_noise else {})


def _can_attack(dataset: Any, mechanism: Any, on_pixels: bool) -> bool:
    """The attacker expects independent noise of one scale, so it would give anything else false credit."""
    by_channel = isinstance(getattr(mechanism, "scale", None), Sequence)
    plain = type(mechanism) in INDEPENDENT and not by_channel and not on_pixels
    return plain and isinstance(dataset, PhotoSource) and len({one.digest for one in dataset.photos()}) > 3


def imported_late(tradeoff: bool = False, **_: Any) -> list[Any]:
    """Return the code that these options import while the task runs, so that a change to it outdates a sweep."""
    return list(attack_code()) if tradeoff else []


def unused(
    dataset: Any,
    sensitivity: Any,
    grouping: Any,
    mechanism: Any,
    reference: Any,
    assessor: Any,
    settings: AuditSettings,
    noise_space: str,
    noise_to_feature: Any,
    **_: Any,
) -> dict[str, Unused]:
    """Return the settings that these arguments leave unused."""
    photos, pixels = isinstance(dataset, PhotoSource), _is_on_pixels(dataset, noise_space)
    assessed = "assessor", "task.settings.replicates", "task.settings.max_vectors", "task.probe_factor"
    scales = [f"{part}.{name}" for part in ("mechanism", "reference") for name in ("epsilon", "scale")]
    return {
        **of_noise("mechanism", mechanism),
        **of_noise("reference", reference, explained=True),
        **because("task.noise_to_feature sets the scale", *scales, when=noise_to_feature),
        **because(
            "the data set holds features, not images", "backbone", "sensitivity", "concepts", when=not photos
        ),
        **because(
            "no groups are made without noise_on=groups", "grouping", "task.threshold", when=not grouping
        ),
        **because("the data set brings its own noise", "mechanism", when=mechanism is None),
        **because(
            "no noise is declared", *assessed, "reference.family", when=not isinstance(reference, Noise)
        ),
        **because(
            "the backbone scores the concepts itself",
            "sensitivity.fallback",
            when=isinstance(sensitivity, Concepts) and sensitivity.model is None,
        ),
        **because(
            "it needs four images or more, and built-in, independent noise of one scale on their features",
            "task.tradeoff",
            when=not _can_attack(dataset, mechanism, pixels),
        ),
        **because(
            "it needs EMPA, replicates, and noise that is declared on the features",
            "task.settings.shortfall",
            when=pixels
            or not (
                isinstance(assessor, Empa | Several) and settings.replicates and isinstance(reference, Noise)
            ),
        ),
        **because("pixels have no exact test", "task.settings.grid", "task.settings.tolerance", when=pixels),
        **because("the noise is not on pixels", "task.pixel_images", when=not pixels),
        **because("the noise is on pixels", "task.probe_factor", "task.feature_plots", when=pixels),
        **because("grouping.mdav is off", "grouping.k", when=getattr(grouping, "mdav", None) is False),
        **because("grouping.ncp is off", "grouping.max_ncp", when=getattr(grouping, "ncp", None) is False),
    }


def audit(
    context: Context,
    *,
    dataset: PhotoSource | FeatureSource,
    backbone: Any,
    sensitivity: Sensitivity | None,
    grouping: Grouping | None,
    mechanism: Any,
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
    tradeoff: bool = False,
) -> Outcome:
    """Find the sensitive features, noise them unless the user already has, and check that noise."""
    seed, device = context.seed, statistics_device(context.device)
    source: Photographs | GivenFeatures
    if isinstance(dataset, PhotoSource):
        assert sensitivity and grouping
        extractor = Extractor(as_backbone(backbone, context.device), context.cache)
        grouper = Grouper(extractor, sensitivity, grouping, threshold, concept_list(concepts), seed)
        source = Photographs(dataset, grouper, noise_on == "annotations")
    else:
        source = GivenFeatures(dataset.pairs(seed), grouping, threshold, seed)
    declared = reference if isinstance(reference, Noise) else None
    applied = as_mechanism(NoNoise() if mechanism is None else mechanism)
    on_pixels = _is_on_pixels(dataset, noise_space)
    tradeoff = tradeoff and _can_attack(dataset, applied, on_pixels)
    if noise_to_feature is not None and (declared is None or not isinstance(applied, Noise) or on_pixels):
        raise InputError("task.noise_to_feature needs a built-in mechanism and reference, on features.")
    if context.dry_run:
        if mechanism is not None and not on_pixels:
            try_mechanism(source, applied, seed)
        needs = estimate_needs(source, settings)
        lead = (
            f"The settings and the data are in order. Expect about {needs['memory_gb']:.1f} GB of memory and "
            f"{needs['cache_gb']:.2g} GB of cache."
        )
        return Outcome(needs, Page("Dry run: nothing was audited", [lead]), list(needs))

    if noise_to_feature is not None:
        assert declared and isinstance(applied, Noise)
        scale = noise_to_feature * sensitive_spread(source) / math.sqrt(declared.law.variance)
        declared, applied = replace(declared, scale=scale), replace(applied, scale=scale)

    charts: Sequence[Chart] = ()
    if on_pixels:
        assert declared and isinstance(source, Photographs)
        targets = source.pixel_targets(applied, statistics := GroupStatistics(), pixel_images)
        result = audit_pixels(targets, source.grouper.extractor, declared, assessor, settings, seed, device)
    else:
        attacked = attacks_on(source, context) if tradeoff else None
        auditor, plots = Auditor(declared, settings, seed), FeatureSample(seed) if feature_plots else None
        parts = [
            dataset,
            backbone,
            sensitivity,
            grouping,
            threshold,
            concepts,
            noise_on,
            applied,
            declared,
            settings,
        ]
        seen = context.latest.fetch(
            digest(describe(parts), seed, context.device, feature_plots, tradeoff),
            lambda: gather(source, applied, auditor, plots, attacked, device),
        )
        statistics, charts = seen.statistics, seen.charts
        result = assess(seen, assessor, probe_factor, settings.alpha)
        result = replace(result, metrics={**result.metrics, **seen.tradeoff})

    groups, images, self_test = statistics.layers(), pd.DataFrame(statistics.images), mechanism is not None
    expected = declared.epsilon_at(1) if declared else math.nan
    result = with_group_figures(
        result, statistics.metrics(groups) | source.counts(), min_group_coverage, expected
    )
    pictures = [
        (f"{photo.name} (highest score {peak:.2f})", overlay_groups(photo.load(), masks))
        for photo, peak, masks in statistics.examples
    ]
    metrics = result.metrics
    return Outcome(
        {"verdict": result.verdict, **metrics, "self_test": int(self_test)},
        audit_page(result, declared, settings.alpha, self_test, groups, images, pictures, charts),
        [*_HEADLINE, *(name for name in metrics if f"{name}_p_value" in metrics and name not in _HEADLINE)],
        _curves(result, groups, images),
        violation=fail_on_violation and result.verdict != "consistent",
        findings=result.findings,
    )


def _curves(result: AuditResult, groups: pd.DataFrame, images: pd.DataFrame) -> dict[str, list[float]]:
    curves = {
        f"layer/{name}": list(t[name]) for t in (result.layers, groups) for name in _LAYER_CURVES if name in t
    }
    return curves | (
        {} if images.empty else {"image/deviation": list(images["deviation"][:_MAX_IMAGE_CURVE])}
    )
