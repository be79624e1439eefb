"""The pipelines of the calibration study: correct ones of many kinds, and faulty ones."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from bodhi_exp.core.streams import stream
from bodhi_exp.mechanisms import faults
from bodhi_exp.mechanisms.base import Mechanism, Site
from bodhi_exp.mechanisms.noise import Noise

CORRECT = "correct"
_TOKENS = 10  # in each image


def conditions(noise: Noise) -> dict[str, Mechanism]:
    """Return correct noise, and every fault at its default strength."""
    claimed = asdict(noise)
    return {
        CORRECT: noise,
        "5% too little": faults.WrongScale(factor=0.95, **claimed),
        "10% too little": faults.WrongScale(**claimed),
        "wrong family": faults.WrongFamily(**claimed),
        "truncated": faults.Truncated(**claimed),
        "skipped clip": faults.SkippedClip(**claimed),
        "skipped layer": faults.SkippedLayer(**claimed),
        "partial coverage": faults.PartialCoverage(**claimed),
        "reused seed": faults.ReusedSeed(**claimed),
        "broadcast": faults.Broadcast(**claimed),
        "weak images": faults.WeakQuarter(**claimed),
        "weak channels": faults.WeakQuarter(channels=True, **claimed),
        "one image repeated": faults.RepeatedOnce(**claimed),
        "then a ReLU": faults.Rectified(**claimed),
    }


def _int8(values: Tensor, dim: int | None) -> Tensor:
    step = (values.abs().max() if dim is None else values.abs().amax(dim=dim, keepdim=True)) / 127
    return (values / step).round() * step


def _discrete(noise: Noise, shape: torch.Size, rng: np.random.Generator) -> Tensor:
    """Draw the discrete form of the noise's law, on the whole numbers."""
    support, power = np.arange(-60, 61), noise.law.power
    weights = np.exp(-(np.abs(support / noise.noise_scale) ** power) / power)
    return torch.from_numpy(rng.choice(support, tuple(shape), p=weights / weights.sum())).float()


def other_correct(
    layers: Sequence[Tensor], noise: Noise, seed: int
) -> Iterator[tuple[str, Noise, list[Tensor], list[Tensor]]]:
    """Yield further correct pipelines: each one's name, its declaration, and its clean and its observed layers."""

    def noised(mechanism: Mechanism, clean: Sequence[Tensor]) -> list[Tensor]:
        return [mechanism.apply(x, Site(seed, "other", depth, len(clean))) for depth, x in enumerate(clean)]

    sparse, unclipped = [x.relu() for x in layers], replace(noise, clip_norm=None)
    scale = float(torch.cat(sparse).std())
    for name, dim in {"int8": None, "int8 by vector": 1}.items():
        declared = replace(unclipped, scale=scale)
        yield f"{CORRECT}, {name}", declared, sparse, [_int8(x, dim) for x in noised(declared, sparse)]
    declared, whole = replace(unclipped, scale=2.0), [(2 * x / scale).round() for x in layers]
    observed = [x + _discrete(declared, x.shape, stream(seed, "discrete", n)) for n, x in enumerate(whole)]
    yield f"{CORRECT}, discrete", declared, whole, observed
    factors = np.geomspace(0.3, 3, layers[0].shape[1])
    declared = replace(noise, scale=tuple(noise.noise_scale * factors))
    yield f"{CORRECT}, scale by channel", declared, list(layers), noised(declared, layers)
    declared = replace(noise, clip_scope="image")
    images = [x[: len(x) // _TOKENS * _TOKENS].unflatten(0, (-1, _TOKENS)) for x in layers]
    yield f"{CORRECT}, clip by image", declared, images, noised(declared, images)
    more = faults.WrongScale(factor=1.005, **asdict(noise))
    yield f"{CORRECT}, 0.5% too much", noise, list(layers), noised(more, layers)
