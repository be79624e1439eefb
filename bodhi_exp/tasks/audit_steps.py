"""The steps of `task=audit`: one pass over the features, and then the assessment of what it gathered."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil
import torch
from PIL import Image
from torch import Tensor

from bodhi_exp.assessors.base import Assessor, Evidence, Vectors
from bodhi_exp.attacks.effort import Effort
from bodhi_exp.audit.auditor import Auditor
from bodhi_exp.audit.group_statistics import GroupStatistics
from bodhi_exp.audit.inputs import GivenFeatures, Photographs
from bodhi_exp.audit.magnitudes import Magnitudes
from bodhi_exp.audit.result import AuditResult
from bodhi_exp.core.arrays import widened
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.progress import track
from bodhi_exp.mechanisms.base import Mechanism, Site
from bodhi_exp.mechanisms.noise import NoNoise
from bodhi_exp.reporting.features import FeatureSample
from bodhi_exp.reporting.overlays import overlay_groups
from bodhi_exp.reporting.page import Chart
from bodhi_exp.tasks.base import Context

if TYPE_CHECKING:
    from bodhi_exp.attacks.audited import AuditedFeatures, Tradeoff

_TRIED = 256  # vectors
_WORKING_COPIES = 3  # of a batch's features: the model's own, the cached ones, and the normalised ones


def sensitive_spread(source: Photographs | GivenFeatures) -> float:
    """Return the sensitive clean values' standard deviation about their channels' means."""
    layers: dict[str, Magnitudes] = {}
    for seen in source.observations(NoNoise(), GroupStatistics()):
        clean = widened(seen.noised).numpy()
        layers.setdefault(seen.layer, Magnitudes(clean.shape[1])).add(clean, clean, len(clean), None)
    scatter = sum(layer.scatter for layer in layers.values())
    require((scatter > 0, "task.noise_to_feature needs sensitive features that vary."))
    return math.sqrt(scatter / sum(layer.sensitive * layer.dim for layer in layers.values()))


def rehearse(
    source: Photographs | GivenFeatures, mechanism: Mechanism, max_vectors: int, context: Context
) -> dict[str, float]:
    """Read all the data, encode one image, and estimate what the audit would need.

    The mechanism is tried on a few vectors of each layer, so that a dry run refuses one that does not fit them.
    """
    if isinstance(source, Photographs):
        extractor, photos = source.grouper.extractor, source.dataset.photos()

        def encoded() -> list[Tensor]:
            for photo in track(photos, "Reading images"):
                picture = photo.load()
            return [layer.values for layer in extractor.backbone.encode([picture])[0].layers]

        # A sweep's cells share it.
        layers = context.latest.fetch(
            digest("rehearsal", describe([source.dataset, extractor.backbone])), encoded
        )
        size = sum(values.nbytes for values in layers)
        batch, cached = size * extractor.batch_size, size * len(photos)
    else:
        layers = [next(pair.blocks())[0] for pair in source.pairs]
        batch, cached = max(block[0].nbytes for pair in source.pairs for block in pair.blocks()), 0
    for depth, values in enumerate(layers):
        mechanism.apply(values[:_TRIED].clone(), Site(context.seed, "dry run", depth, len(layers)))
    samples = sum(3 * 4 * max_vectors * values.shape[-1] for values in layers)
    memory = psutil.Process().memory_info().rss + _WORKING_COPIES * batch + samples
    images = int(source.counts()["images"])
    return {"images": images, "layers": len(layers), "memory_gb": memory / 1e9, "cache_gb": cached / 1e9}


def overlays(statistics: GroupStatistics) -> list[tuple[str, Image.Image]]:
    """Return the first photographs with their sensitive groups drawn in, each after its caption."""
    return [
        (f"{photo.name} (highest score {peak:.2f})", overlay_groups(photo.load(), masks))
        for photo, peak, masks in statistics.examples
    ]


@dataclass(frozen=True)
class Gathered:
    """All that one pass over the features gathers. It holds for any assessor, so a sweep's cells share it."""

    auditor: Auditor
    evidence: Evidence | None
    statistics: GroupStatistics
    pictures: Sequence[tuple[str, Image.Image]]
    charts: Sequence[Chart]
    tradeoff: "Tradeoff | None"


def gather(
    source: Photographs | GivenFeatures,
    mechanism: Mechanism,
    auditor: Auditor,
    plots: FeatureSample | None,
    attacked: "AuditedFeatures | None",
    device: torch.device,
) -> Gathered:
    """Noise every layer of every image once, and show it to the auditor, the plots and the attacks."""
    statistics = GroupStatistics()
    for observation in source.observations(mechanism, statistics):
        for observer in filter(None, [auditor, plots, attacked]):
            observer.add(observation)
    charts, tradeoff = plots.charts() if plots else [], attacked.attack() if attacked else None
    return Gathered(auditor, auditor.evidence(device), statistics, overlays(statistics), charts, tradeoff)


def attacks_on(
    source: Photographs | GivenFeatures, mechanism: Mechanism, effort: Effort | None, context: Context
) -> "AuditedFeatures":
    """Return the observer that keeps some of the audited features, to attack them afterwards."""
    from bodhi_exp.attacks.audited import AuditedFeatures  # a plain audit need not load the attacks
    from bodhi_exp.data.vqa.selection import questions_or_photos

    assert isinstance(source, Photographs)
    identity = digest(source.grouper.extractor.identity, source.dataset.fingerprint())
    images, concepts = questions_or_photos(source.dataset), source.grouper.concepts
    first_layers = partial(source.first_layers, mechanism)
    return AuditedFeatures(
        images, concepts, context.seed, context.cache, identity, effort, first_layers, context.device
    )


def assess(seen: Gathered, assessor: Assessor, probe: float | None, alpha: float) -> AuditResult:
    """Return the verdict and the assessor's figures. With `probe`, also assess the noise scaled by that."""
    evidence = seen.evidence
    result = seen.auditor.result(assessor, evidence)
    if probe is None or evidence is None:
        return result
    weaker = {name: Vectors(v.clean, v.clean.lerp(v.observed, probe)) for name, v in evidence.layers.items()}
    p = assessor.assess(replace(evidence, layers=weaker)).metrics.get("bas_p_value", math.nan)
    return replace(
        result,
        metrics=result.metrics | {"probe_p_value": p, "probe_caught": p if math.isnan(p) else p <= alpha},
    )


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
