"""`audit_features`: auditing any pipeline from its features before and after the noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from bodhi_exp.assessors.auditor import Alpha, AuditSettings, Tolerance
from bodhi_exp.assessors.empa import Empa
from bodhi_exp.audit.auditor import Auditor, Observation
from bodhi_exp.audit.result import AuditResult
from bodhi_exp.core.arrays import as_tensor
from bodhi_exp.core.constraints import CountOrZero, checked
from bodhi_exp.core.devices import statistics_device
from bodhi_exp.core.errors import require
from bodhi_exp.data.pairs import LayerPair, pair_layers
from bodhi_exp.mechanisms.base import Mechanism, Site
from bodhi_exp.mechanisms.noise import Adjacency, Calibration, ClipScope, Noise, NoNoise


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


def audited(
    pairs: Sequence[LayerPair],
    mechanism: Mechanism,
    declared: Noise | None,
    settings: AuditSettings,
    seed: int,
) -> Auditor:
    """Return an auditor that has seen all the pairs' `observations`."""
    auditor = Auditor(declared, settings, seed)
    for observation in observations(pairs, mechanism, seed):
        auditor.add(observation)
    return auditor


def verdict_on(
    clean: Any, observed: Any, declared: Noise | None, seed: int, settings: AuditSettings | None = None
) -> str:
    """Return the verdict alone, on one layer or several whose vectors are all declared noised."""
    pairs = pair_layers(clean, observed, None)
    return audited(pairs, NoNoise(), declared, settings or AuditSettings(), seed).judgement().verdict


def _plain(value: Any, name: str) -> Any:
    """Return a tensor or an array as a number, or as a tuple if it holds several."""
    if not hasattr(value, "shape") and not isinstance(value, list | tuple):
        return value
    numbers = as_tensor(value, name).double().flatten().tolist()
    return numbers[0] if len(numbers) == 1 else tuple(numbers)


@checked
def audit_features(
    clean: Any,
    observed: Any,
    epsilon: float | None = None,
    *,
    family: str = "laplace",
    c: float | None = None,
    sensitive: Any = None,
    alpha: Alpha = 0.05,
    replicates: CountOrZero = 99,
    seed: CountOrZero = 0,
    delta: float | None = None,
    clip_norm: float | None = None,
    calibration: Calibration = "auto",
    adjacency: Adjacency = "replace",
    scale: Any = None,
    precision: str | torch.dtype | None = None,
    clip_scope: ClipScope = "vector",
    grid: float | None = None,
    tolerance: Tolerance = (0.0, 0.01),
) -> AuditResult:
    """Check whether `observed` is `clean` plus the declared noise. This is no privacy guarantee.

    Args:
        clean: An array or tensor of shape (vectors, dim), (images, tokens, dim) or (images, channels, height,
            width), before any clip; or a list or dict of them, one per layer.
        observed: The same vectors after the noise, in the same form.
        epsilon: The declared budget, 0.1 by default. With `clip_norm` and `delta` the scale is the accountant's.
            Otherwise, or if `c` is given, it is the paper's c / epsilon, with c = 1 by default.
        family: "laplace" or "gaussian".
        sensitive: Boolean masks, in the same form, of the vectors declared noised. None means all.
        alpha: The most that correct noise may be flagged.
        replicates: Draws of the reference for EMPA's p-value; 0 skips them. The verdict does not use it.
        clip_norm: The declared bound on each vector's norm: L1 for Laplace, L2 for Gaussian.
        calibration: "analytic" or "ratio" chooses between those two outright.
        clip_scope: "vector", or "image" if the clip bounds all of an image's noised vectors in a layer together.
        adjacency: For "analytic": "replace" (sensitivity 2 x clip_norm) or "zero" (clip_norm).
        scale: The declared b or sigma outright, in place of `epsilon`: a number, or one for each channel.
        precision: "bfloat16", "float16", "float32" or "float64": the coarsest format that the values went
            through. By default it is detected from `observed`.
        grid: The widest step of any even grid that they were rounded to. By default that is detected too.
        tolerance: The shares of too little and of too much noise that are forgiven, or one share for both.
    """
    require((observed is not None, "observed=None: give the features after the noise."))
    numbers = {"epsilon": 0.1 if epsilon is None else epsilon, "c": c, "scale": scale, "clip_norm": clip_norm}
    plain: Any = {name: _plain(value, name) for name, value in (numbers | {"delta": delta}).items()}
    plain["family"] = family  # `Noise` checks it together with the numbers
    reference = Noise(calibration=calibration, adjacency=adjacency, clip_scope=clip_scope, **plain)
    rounded_to = (
        None if precision is None else getattr(precision, "__name__", str(precision)).removeprefix("torch.")
    )
    settings = AuditSettings(
        alpha=alpha,
        replicates=replicates,
        precision=rounded_to,
        grid=_plain(grid, "grid"),
        tolerance=tolerance,
    )
    pairs = pair_layers(clean, observed, sensitive, rounded_to)
    auditor = audited(pairs, NoNoise(), reference, settings, seed)
    assumed, notes = epsilon is None and scale is None, []
    if assumed:
        notes.append("Neither epsilon nor scale was given, so the noise was tested against epsilon=0.1.")
    if epsilon is not None and scale is not None:
        notes.append("epsilon is not used, as scale takes its place.")
    result = auditor.result(Empa(), auditor.evidence(statistics_device(pairs[0].clean.device)), notes)
    return replace(result, metrics=result.metrics | {"epsilon_declared": math.nan}) if assumed else result
