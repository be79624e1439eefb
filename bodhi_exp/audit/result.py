"""The result of an audit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd

from bodhi_exp.assessors.base import Assessment
from bodhi_exp.audit.budget import budget_limits, budget_sentences, measured_budget
from bodhi_exp.audit.magnitudes import Magnitudes, summarise
from bodhi_exp.audit.verdict import FLAGS, Judgement
from bodhi_exp.mechanisms.noise import Noise


@dataclass(frozen=True)
class AuditResult:
    """How the observed noise compares with the declared reference. It is not a privacy guarantee.

    Args:
        verdict: "consistent", "under_noised", "over_noised", "mismatch" or "inconclusive".
        scale_ratio: The measured scale over the declared one, pooled over layers; NaN if it is unknown.
        epsilon_hat: The measured scale as an epsilon: the accountant's, or the paper's c / scale, as declared.
        interval_reliable: False when a check other than scale failed, since the interval assumes them.
        bas: Eq. 8. Like `bias` (Eq. 9) and `bas_p_value`, None where EMPA did not compute it.
        findings: Which check failed, where, and by how much.
        notes: Limits of this audit that are no fault.
        layers: One row per layer.
        metrics: Every overall figure, by name.
        budget: What epsilon the measured noise gives, in words.
    """

    verdict: str
    scale_ratio: float
    epsilon_hat: float
    epsilon_interval: tuple[float, float]
    interval_reliable: bool
    bas: float | None
    bias: float | None
    bas_p_value: float | None
    findings: list[str]
    notes: list[str] = field(repr=False)
    layers: pd.DataFrame = field(repr=False, compare=False)
    metrics: dict[str, float] = field(repr=False, compare=False)
    budget: list[str] = field(default_factory=list)

    @property
    def flagged(self) -> bool:
        """Whether the verdict is a fault: "under_noised", "over_noised" or "mismatch"."""
        return self.verdict in FLAGS


def build_result(
    judgement: Judgement,
    assessment: Assessment,
    reference: Noise | None,
    magnitudes: Mapping[str, Magnitudes],
    scales: Mapping[str, Mapping[str, float]],
    extra_metrics: Mapping[str, float],
    releases: int | None = None,
) -> AuditResult:
    """Put a verdict, an assessor's figures and each layer's sums together as an audit's result.

    `releases` is how many separately clipped parts an image has, if that is known.
    """
    ratios = (judgement.ratio, *judgement.interval)
    epsilon, most, least = (reference.epsilon_at(ratio) if reference else math.nan for ratio in ratios)
    metrics = {
        **(measured_budget(reference, judgement, releases) if reference else {}),
        "flagged": int(judgement.verdict in FLAGS),
        "scale_declared": reference.noise_scale if reference else 0.0,
        "scale_ratio": judgement.ratio,
        "scale_low": judgement.interval[0],
        "scale_high": judgement.interval[1],
        "epsilon_declared": reference.epsilon if reference and reference.scale is None else math.nan,
        "epsilon_hat": epsilon,
        "epsilon_low": least,
        "epsilon_high": most,
        "interval_reliable": int(judgement.reliable),
        "smallest_shortfall": judgement.shortfall,
        **dict.fromkeys(("bas", "bias", "bas_p_value"), math.nan),
        **assessment.metrics,
        **summarise(magnitudes.values()),  # exact, where an assessor's rmse comes from a sample
        **extra_metrics,
    }
    rows = [
        {
            "layer": name,
            "failed_checks": ", ".join(judgement.failed.get(name, [])),
            "dim": layer.dim,
            **dict.fromkeys(("scale_ratio", "scale_low", "scale_high", "epsilon_hat"), math.nan),
            **scales.get(name, {}),
            **summarise([layer]),
            **assessment.layers.get(name, {}),
        }
        for name, layer in magnitudes.items()
    ]
    bas, bias, p_value = (
        None if math.isnan(metrics[k]) else metrics[k] for k in ("bas", "bias", "bas_p_value")
    )
    return AuditResult(
        judgement.verdict,
        judgement.ratio,
        epsilon,
        (least, most),
        judgement.reliable,
        bas,
        bias,
        p_value,
        list(judgement.findings),
        [*judgement.notes, *([budget_limits(reference, releases)] if reference else []), *assessment.notes],
        pd.DataFrame(rows),
        metrics,
        budget_sentences(reference, judgement, releases) if reference else [],
    )
