"""The front door for auditing any pipeline from its features."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.empa import Empa
from bodhi_exp.audit.auditor import Auditor, Observation
from bodhi_exp.audit.result import AuditResult
from bodhi_exp.core.devices import statistics_device
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.data.pairs import LayerPair, pair_layers
from bodhi_exp.mechanisms.base import Mechanism, Site
from bodhi_exp.mechanisms.noise import Noise, NoNoise


def observations(pairs: Sequence[LayerPair], mechanism: Mechanism, seed: int) -> Iterator[Observation]:
    """Yield the pairs in blocks. `mechanism` noises the layers that come with no observed features."""
    for index, pair in enumerate(pairs):
        for block, (clean, observed, sensitive, origins) in enumerate(pair.blocks()):
            if observed is None:
                noised = mechanism.apply(clean[sensitive], Site(seed, f"block {block}", index, len(pairs)))
                yield Observation(pair.name, clean, sensitive, noised, None, origins)
            else:
                yield Observation(
                    pair.name, clean, sensitive, observed[sensitive], observed[~sensitive], origins
                )


def verdict_on(clean: torch.Tensor, observed: torch.Tensor, declared: Noise | None, seed: int) -> str:
    """Return the verdict alone, on vectors that are all declared noised."""
    auditor = Auditor(declared, AuditSettings(replicates=0), seed)
    for observation in observations(pair_layers(clean, observed, None), NoNoise(), seed):
        auditor.add(observation)
    return auditor.judgement().verdict


def audit_features(
    clean: Any,
    observed: Any,
    epsilon: float | None = None,
    *,
    family: str = "laplace",
    c: float = 1.0,
    sensitive: Any = None,
    alpha: float = 0.05,
    replicates: int = 99,
    seed: int = 0,
    delta: float | None = None,
    clip_norm: float | None = None,
    calibration: str = "ratio",
    adjacency: str = "replace",
    scale: float | None = None,
    precision: str | torch.dtype | None = None,
) -> AuditResult:
    """Check whether `observed` is `clean` plus the declared noise. This is no privacy guarantee.

    Args:
        clean: An array or tensor of shape (vectors, dim) or (images, tokens, dim), before any clip; or a
            list or dict of them, one per layer.
        observed: The same vectors after the noise, in the same form.
        epsilon: The declared budget, 0.1 by default. The scale is c / epsilon unless declared otherwise.
        family: "laplace" or "gaussian".
        sensitive: Boolean masks, in the same form, of the vectors declared noised. None means all.
        alpha: The most that correct noise may be flagged.
        replicates: Draws of the reference for EMPA's p-value; 0 skips them. The verdict does not use it.
        clip_norm: The declared bound on each vector's norm: L1 for Laplace, L2 for Gaussian.
        calibration: "analytic" derives the scale from `clip_norm`, `epsilon` and `delta`.
        adjacency: For "analytic": "replace" (sensitivity 2 x clip_norm) or "zero" (clip_norm).
        scale: The declared b or sigma outright, in place of `epsilon`.
        precision: "bfloat16", "float16", "float32" or "float64": the coarsest format that the values went
            through. By default it is detected from `observed`.
    """
    require(
        (observed is not None, "observed=None: give the features after the noise."), at_least("seed", seed, 0)
    )
    reference = Noise(
        family=family,
        epsilon=0.1 if epsilon is None else epsilon,
        c=c,
        scale=scale,
        clip_norm=clip_norm,
        delta=delta,
        calibration=calibration,
        adjacency=adjacency,
    )
    rounded_to = (
        None if precision is None else getattr(precision, "__name__", str(precision)).removeprefix("torch.")
    )
    auditor = Auditor(
        reference, AuditSettings(alpha=alpha, replicates=replicates, precision=rounded_to), seed
    )
    pairs = pair_layers(clean, observed, sensitive)
    for observation in observations(pairs, NoNoise(), seed):
        auditor.add(observation)
    return auditor.result(Empa(), auditor.evidence(statistics_device(pairs[0].clean.device)))
