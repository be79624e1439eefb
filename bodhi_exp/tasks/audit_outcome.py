"""An audit's metrics, curves and page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd
import psutil

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.result import AuditResult
from bodhi_exp.core.progress import track
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.reporting.audit import audit_page
from bodhi_exp.reporting.page import Chart, Page
from bodhi_exp.tasks.audit_inputs import GivenFeatures, Photographs
from bodhi_exp.tasks.base import Outcome
from bodhi_exp.tasks.survey import Survey

_HEADLINE = (
    "verdict", "scale_ratio", "epsilon_hat", "bas", "bas_p_value", "noise_to_feature", "localization_auroc",
    "images", "images_encoded",
)  # fmt: skip
_LAYER_CURVES = (
    "scale_ratio", "epsilon_hat", "bas", "bias", "bas_p_value", "deviation", "rmse", "noise_to_feature",
    "localization_auroc", "precision", "recall", "ncp_sensitive",
)  # fmt: skip
_MAX_IMAGE_CURVE = 1000
_WORKING_COPIES = 3  # of a batch's features: the model's own, the cached ones, and the normalised ones


def audit_outcome(
    result: AuditResult,
    survey: Survey,
    counts: Mapping[str, int],
    *,
    reference: Noise | None,
    alpha: float,
    self_test: bool,
    min_group_coverage: float,
    fail_on_violation: bool,
    charts: Sequence[Chart],
) -> Outcome:
    groups, images = survey.layers(), pd.DataFrame(survey.images)
    figures = survey.metrics(groups)
    if (share := figures.get("group_coverage", math.nan)) < min_group_coverage:
        finding = (
            f"Coverage: only {share:.1%} of the sensitive groups got noise, below "
            f"min_group_coverage={min_group_coverage:g}."
        )
        result = replace(result, verdict="under_noised", findings=[finding, *result.findings])
    error = abs(result.epsilon_hat / result.metrics["epsilon_declared"] - 1)
    metrics = {**result.metrics, "flagged": int(result.flagged), "epsilon_error": error, **figures, **counts}
    for name in ("psnr_epsilon_hat", "sift_epsilon_hat", "noise_mle", "moment_reg"):
        if name in metrics:
            metrics[f"{name.removesuffix('_epsilon_hat')}_epsilon_error"] = abs(
                metrics[name] / metrics["epsilon_declared"] - 1
            )
    result = replace(result, metrics=metrics)
    series = {
        f"layer/{name}": list(t[name]) for t in (result.layers, groups) for name in _LAYER_CURVES if name in t
    }
    if not images.empty:
        series["image/deviation"] = list(images["deviation"][:_MAX_IMAGE_CURVE])
    return Outcome(
        {"verdict": result.verdict, **metrics, "self_test": int(self_test)},
        audit_page(result, reference, alpha, self_test, groups, images, survey.pictures, charts),
        [*_HEADLINE, *(name for name in metrics if f"{name}_p_value" in metrics and name not in _HEADLINE)],
        series,
        violation=fail_on_violation and result.verdict != "consistent",
    )


def dry_run_outcome(source: Photographs | GivenFeatures, settings: AuditSettings) -> Outcome:
    """Read all the data, send one image through the model, and estimate what the audit would need."""
    if isinstance(source, Photographs):
        extractor, photos = source.grouper.extractor, source.dataset.photos()
        for photo in track(photos, "Reading images"):
            picture = photo.load()
        layers = [layer.values for layer in extractor.backbone.encode([picture])[0].layers]
        size = sum(values.nbytes for values in layers)
        working, cached = _WORKING_COPIES * size * extractor.batch_size, size * len(photos)
    else:
        layers = [pair.clean for pair in source.pairs]
        working, cached = (
            _WORKING_COPIES * max(block[0].nbytes for p in source.pairs for block in p.blocks()),
            0,
        )
    samples = sum(3 * 4 * settings.max_vectors * values.shape[-1] for values in layers)
    memory = (psutil.Process().memory_info().rss + working + samples) / 1e9
    metrics = {
        "images": source.counts()["images"],
        "layers": len(layers),
        "memory_gb": memory,
        "cache_gb": cached / 1e9,
    }
    lead = (
        f"The settings and the data are in order. Expect about {memory:.1f} GB of memory and "
        f"{cached / 1e9:.2g} GB of cache."
    )
    return Outcome(metrics, Page("Dry run: nothing was audited", [lead]), list(metrics))
