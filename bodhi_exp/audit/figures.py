"""An audit's overall figures, and the estimate of what one would need."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import psutil

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.audit.inputs import GivenFeatures, Photographs
from bodhi_exp.audit.result import AuditResult
from bodhi_exp.core.progress import track

_WORKING_COPIES = 3  # of a batch's features: the model's own, the cached ones, and the normalised ones


def with_group_figures(
    result: AuditResult, figures: Mapping[str, Any], min_group_coverage: float, expected: float
) -> AuditResult:
    """Add the groups' figures and each estimate's error, and flag groups that got too little of the noise.

    `expected` is the epsilon that the declared scale stands for.
    """
    if (share := figures.get("group_coverage", math.nan)) < min_group_coverage:
        finding = (
            f"Coverage: only {share:.1%} of the sensitive groups got noise, below "
            f"min_group_coverage={min_group_coverage:g}."
        )
        result = replace(result, verdict="under_noised", findings=[finding, *result.findings])
    error = abs(result.epsilon_hat / expected - 1)
    metrics = {**result.metrics, "flagged": int(result.flagged), "epsilon_error": error, **figures}
    for name in ("psnr_epsilon_hat", "sift_epsilon_hat", "noise_mle", "moment_reg"):
        if name in metrics:
            metrics[f"{name.removesuffix('_epsilon_hat')}_epsilon_error"] = abs(metrics[name] / expected - 1)
    return replace(result, metrics=metrics)


def estimate_needs(source: Photographs | GivenFeatures, settings: AuditSettings) -> dict[str, float]:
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
    return {
        "images": int(source.counts()["images"]),
        "layers": len(layers),
        "memory_gb": memory,
        "cache_gb": cached / 1e9,
    }
