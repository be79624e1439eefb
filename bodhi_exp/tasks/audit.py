"""Audit the noise on sensitive features, as the Bodhi VLM paper does: find them, noise them, and assess."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Protocol, runtime_checkable

import pandas as pd
from PIL import Image

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.base import Assessor, Several
from bodhi_exp.assessors.empa import Empa
from bodhi_exp.attacks.effort import Effort
from bodhi_exp.audit.auditor import Auditor
from bodhi_exp.audit.group_statistics import GroupStatistics
from bodhi_exp.audit.inputs import GivenFeatures, Photographs
from bodhi_exp.audit.pixels import audit_pixels
from bodhi_exp.audit.result import AuditResult
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.backbones.plain import as_backbone
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.constraints import Count, Positive, Share
from bodhi_exp.core.devices import statistics_device
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.data.arrays import Arrays
from bodhi_exp.data.image_pairs import ImagePairs
from bodhi_exp.data.pairs import LayerPair
from bodhi_exp.data.photos import PhotoSource
from bodhi_exp.data.recording import ClientRecording
from bodhi_exp.grouping.base import Grouping
from bodhi_exp.grouping.grouper import Grouper
from bodhi_exp.grouping.threshold import Threshold
from bodhi_exp.mechanisms.base import Mechanism
from bodhi_exp.mechanisms.faults import INDEPENDENT
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.mechanisms.stage import as_mechanism
from bodhi_exp.reporting.audit import audit_page
from bodhi_exp.reporting.features import FeatureSample
from bodhi_exp.reporting.page import Chart, Page
from bodhi_exp.sensitivity.base import Sensitivity
from bodhi_exp.sensitivity.concepts import Concepts
from bodhi_exp.tasks.audit_steps import (
    Gathered,
    assess,
    attacks_on,
    gather,
    overlays,
    rehearse,
    sensitive_spread,
    with_group_figures,
)
from bodhi_exp.tasks.base import Context, Outcome, Task
from bodhi_exp.tasks.unused import Unused, because, of_noise

_HEADLINE = (
    "verdict", "epsilon_hat_per_vector", "epsilon_hat_per_image", "scale_ratio", "epsilon_hat", "bas", "bas_p_value",
    "noise_to_feature", "localization_auroc",
    "annotated_clean_share", "likeness_region", "digits", "psnr_region", "utility",
    "empa_shortfall", "images", "images_encoded",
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


@dataclass(frozen=True, kw_only=True)
class audit(Task):
    """Finds the sensitive features, noises them unless the user already has, and checks that noise.

    `conf/config.yaml` and `conf/task/audit.yaml` explain the options.
    """

    dataset: PhotoSource | FeatureSource
    backbone: Any
    sensitivity: Sensitivity
    grouping: Grouping
    mechanism: Any
    reference: Noise | NoNoise
    assessor: Assessor
    concepts: Sequence[str] | str
    threshold: Threshold
    settings: AuditSettings
    noise_on: Literal["auto", "groups", "annotations"] = "auto"
    noise_space: Literal["features", "pixels"] = "features"
    min_group_coverage: Share = 0.0
    fail_on_violation: bool = False
    probe_factor: Positive | None = None
    noise_to_feature: Positive | None = None
    pixel_images: Count = 8
    feature_plots: bool = False
    tradeoff: bool = False
    tradeoff_effort: Effort | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dataset, PhotoSource):
            self.dataset.check_concepts(concept_list(self.concepts))
            self.dataset.photos()

    def conditions(self) -> list[tuple[object, str]]:
        has_photos, kind = isinstance(self.dataset, PhotoSource), type(self.dataset).__name__
        can_scale = self._declared and isinstance(self._applied, Noise) and not self._on_pixels
        return [
            (
                has_photos or isinstance(self.dataset, FeatureSource),
                f"task=audit cannot read {kind}: use images or arrays.",
            ),
            (has_photos or not self._on_pixels, "noise_space=pixels needs a data set of images."),
            (self._declared or not self._on_pixels, "Noise on pixels needs reference=laplace or gaussian."),
            (
                self._adds_noise or self.noise_on == "auto",
                "noise_on does not apply to your own noise: give masks.",
            ),
            (
                can_scale or not self.noise_to_feature,
                "noise_to_feature needs a built-in mechanism and reference, on features.",
            ),
        ]

    @property
    def _on_pixels(self) -> bool:
        return self.noise_space == "pixels" or isinstance(self.dataset, ImagePairs)

    @property
    def _adds_noise(self) -> bool:
        """Whether the audit adds the noise that it checks, as the data set brings none."""
        return not isinstance(self.dataset, Arrays | ClientRecording | ImagePairs)

    @property
    def _has_groups(self) -> bool:
        return isinstance(self.dataset, PhotoSource) or self.noise_on == "groups"

    @cached_property
    def _applied(self) -> Mechanism:
        return as_mechanism(self.mechanism) if self._adds_noise and self.mechanism is not None else NoNoise()

    @property
    def _declared(self) -> Noise | None:
        return self.reference if isinstance(self.reference, Noise) else None

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        if isinstance(self.sensitivity, Concepts) and isinstance(self.dataset, PhotoSource):
            return self.sensitivity.for_backbone(self.backbone, concept_list(self.concepts))
        return self.sensitivity

    @property
    def _can_attack(self) -> bool:
        """The attacker expects independent noise of one scale, so it would give anything else false credit."""
        by_channel = isinstance(getattr(self._applied, "scale", None), Sequence)
        if type(self._applied) not in INDEPENDENT or by_channel or self._on_pixels:
            return False
        return (
            isinstance(self.dataset, PhotoSource) and len({one.digest for one in self.dataset.photos()}) > 3
        )

    def inputs(self) -> dict[str, Any]:
        inputs = super().inputs()
        return inputs | {"sensitivity": self._sensitivity} if "sensitivity" in inputs else inputs

    def unused(self) -> dict[str, Unused]:
        scales = "mechanism.epsilon", "mechanism.scale", "reference.epsilon", "reference.scale"
        assessed = (
            "assessor",
            "settings.replicates",
            "settings.max_vectors",
            "probe_factor",
            "reference.family",
        )
        grouped = "grouping", "threshold", "min_group_coverage"
        scores_itself = isinstance(self._sensitivity, Concepts) and self._sensitivity.model is None
        has_null = isinstance(self.assessor, Empa | Several) and self.settings.replicates and self._declared
        attackable = "four images or more, and built-in, independent noise of one scale on their features"
        unused = of_noise("mechanism", self.mechanism) if self._adds_noise else {}
        unused |= of_noise("reference", self.reference, explained=True)
        if not isinstance(self.dataset, PhotoSource):
            unused |= because(
                "the data set holds features, not images", "backbone", "sensitivity", "concepts"
            )
        if self._on_pixels:
            unused |= because("pixels have no exact test", "settings.grid", "settings.tolerance")
            unused |= because("the noise is on pixels", "probe_factor", "feature_plots")
        else:
            unused |= because("the noise is not on pixels", "pixel_images")
        return unused | {
            **because("task.noise_to_feature sets the scale", *scales, when=self.noise_to_feature),
            **because("no groups are made without noise_on=groups", *grouped, when=not self._has_groups),
            **because("the data set brings its own noise", "mechanism", when=not self._adds_noise),
            **because("no noise is declared", *assessed, when=not self._declared),
            **because("the backbone scores the concepts itself", "sensitivity.fallback", when=scores_itself),
            **because(f"it needs {attackable}", "tradeoff", when=not self._can_attack),
            **because(
                "nothing is attacked", "tradeoff_effort", when=not (self.tradeoff and self._can_attack)
            ),
            **because(
                "it needs EMPA, replicates, and noise that is declared on the features",
                "settings.shortfall",
                when=self._on_pixels or not has_null,
            ),
            **because("grouping.mdav is off", "grouping.k", when=not getattr(self.grouping, "mdav", True)),
            **because(
                "grouping.ncp is off", "grouping.max_ncp", when=not getattr(self.grouping, "ncp", True)
            ),
        }

    def _source(self, context: Context) -> Photographs | GivenFeatures:
        """Return the features, with the rule that finds the sensitive ones."""
        if not isinstance(self.dataset, PhotoSource):
            grouping = self.grouping if self._has_groups else None
            return GivenFeatures(self.dataset.pairs(context.seed), grouping, self.threshold, context.seed)
        extractor = Extractor(as_backbone(self.backbone, context.device), context.cache)
        concepts = concept_list(self.concepts)
        grouper = Grouper(extractor, self._sensitivity, self.grouping, self.threshold, concepts, context.seed)
        return Photographs(self.dataset, grouper, self.noise_on == "annotations")

    def dry_run(self, context: Context) -> Outcome:
        source = self._source(context)
        on_features = NoNoise() if self._on_pixels else self._applied
        needs = rehearse(source, on_features, self.settings.max_vectors, context)
        lead = (
            f"The settings and the data are in order. Expect about {needs['memory_gb']:.1f} GB of memory and "
            f"{needs['cache_gb']:.2g} GB of cache."
        )
        return Outcome(needs, Page("Dry run: nothing was audited", [lead]), list(needs))

    def _noises(self, source: Photographs | GivenFeatures) -> tuple[Mechanism, Noise | None]:
        """Return the noise that is applied and the noise that is declared, at any scale that the features set."""
        applied, declared = self._applied, self._declared
        if not (self.noise_to_feature and declared and isinstance(applied, Noise)):
            return applied, declared
        scale = self.noise_to_feature * sensitive_spread(source) / math.sqrt(declared.law.variance)
        return replace(applied, scale=scale), replace(declared, scale=scale)

    def _gathered(
        self,
        context: Context,
        source: Photographs | GivenFeatures,
        applied: Mechanism,
        declared: Noise | None,
    ) -> Gathered:
        """Pass over the features once. Cells of a sweep that differ only in their assessor share the pass."""
        auditor = Auditor(declared, self.settings, context.seed)
        plots = FeatureSample(context.seed) if self.feature_plots else None
        attacked = (
            attacks_on(source, applied, self.tradeoff_effort, context)
            if self.tradeoff and self._can_attack
            else None
        )
        causes = {name: value for name, value in self.inputs().items() if name != "assessor"}
        return context.latest.fetch(
            digest(describe(causes), context.seed, context.device),
            lambda: gather(source, applied, auditor, plots, attacked, statistics_device(context.device)),
        )

    def run(self, context: Context) -> Outcome:
        source, alpha = self._source(context), self.settings.alpha
        applied, declared = self._noises(source)
        charts: Sequence[Chart] = ()
        redrawn: Sequence[Sequence[Image.Image]] = ()
        if self._on_pixels:
            assert declared and isinstance(source, Photographs)
            statistics, device = GroupStatistics(), statistics_device(context.device)
            targets = source.pixel_targets(applied, statistics, self.pixel_images)
            extractor = source.grouper.extractor
            result = audit_pixels(
                targets, extractor, declared, self.assessor, self.settings, context.seed, device
            )
            pictures: Sequence[tuple[str, Image.Image]] = overlays(statistics)
        else:
            seen = self._gathered(context, source, applied, declared)
            statistics, pictures, charts = seen.statistics, seen.pictures, seen.charts
            result = assess(seen, self.assessor, self.probe_factor, alpha)
            if seen.tradeoff:
                result = replace(result, metrics={**result.metrics, **seen.tradeoff.metrics})
                redrawn = seen.tradeoff.pictures

        groups, images = statistics.layers(), pd.DataFrame(statistics.images)
        expected = declared.epsilon_at(1) if declared else math.nan
        figures = statistics.metrics(groups) | source.counts()
        result = with_group_figures(result, figures, self.min_group_coverage, expected)
        metrics = result.metrics
        return Outcome(
            {"verdict": result.verdict, **metrics, "self_test": int(self._adds_noise)},
            audit_page(result, declared, alpha, self._adds_noise, groups, images, pictures, charts, redrawn),
            [
                *_HEADLINE,
                *(name for name in metrics if f"{name}_p_value" in metrics and name not in _HEADLINE),
            ],
            _curves(result, groups, images),
            violation=self.fail_on_violation and result.verdict != "consistent",
            findings=result.findings,
        )


def _curves(result: AuditResult, groups: pd.DataFrame, images: pd.DataFrame) -> dict[str, list[float]]:
    curves = {
        f"layer/{name}": list(t[name]) for t in (result.layers, groups) for name in _LAYER_CURVES if name in t
    }
    if not images.empty:
        curves["image/deviation"] = list(images["deviation"][:_MAX_IMAGE_CURVE])
    return curves
