"""The verdict's false alarms, coverage and power. The noise here is NumPy's, not our mechanisms'."""

from collections.abc import Iterator

import numpy as np
import torch

import bodhi_exp
from benchmarks.common import Row, rate
from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.audit.auditor import Auditor
from bodhi_exp.audit.features import observations
from bodhi_exp.core.streams import stream
from bodhi_exp.data.pairs import pair_layers
from bodhi_exp.mechanisms.noise import Noise, NoNoise

TRIALS = 200
SHAPES = {"1 layer, 20,000 values": (1, 100, 200), "13 layers, 20,000 values": (13, 24, 64)}
LARGE = {"13 layers, 2 million values": (13, 200, 768)}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def _draw(rng, family, shape):
    return rng.laplace(size=shape) if family == "laplace" else rng.standard_normal(shape)


def _judge(rng, family, shape, dtype, factor):
    """Round both sides after the sum, which is the least favourable way."""
    clean = 3 * rng.standard_normal(shape, dtype=np.float32)
    observed = clean + factor * _draw(rng, family, shape)
    auditor = Auditor(Noise(family=family, epsilon=1), AuditSettings(), seed=0)
    pairs = pair_layers(*(list(torch.from_numpy(x).to(dtype)) for x in (clean, observed)), None)
    for observation in observations(pairs, NoNoise(), 0):
        auditor.add(observation)
    return auditor.judgement()


def _correct_noise(label, shape, cases) -> Iterator[Row]:
    rng = stream(0, "statistics", label)
    results = [_judge(rng, family, shape, dtype, 1) for family, dtype in cases]
    undecided = f"; {sum(r.verdict == 'inconclusive' for r in results)} inconclusive"
    flagged = [r.verdict not in ("consistent", "inconclusive") for r in results]
    yield rate(f"False alarms, {label}", flagged, 0.05, at_least=False, note=undecided)
    yield rate(
        f"Interval coverage, {label}",
        [r.interval[0] <= 1 <= r.interval[1] for r in results],
        0.95,
        at_least=True,
    )


def _cancelling(family) -> Iterator[Row]:
    """Each image has its own marked tokens. A share of their noise's mean is taken away, and the variance restored."""
    rng = stream(0, "statistics", "cancelling", family)
    for share in (0, 0.2, 1):
        verdicts = []
        for _ in range(TRIALS):
            clean, marked = rng.standard_normal((16, 49, 32)), rng.random((16, 49, 1)) < 0.5
            noise = _draw(rng, family, clean.shape) * marked
            left = (
                noise - share * noise.sum(axis=1, keepdims=True) / marked.sum(axis=1, keepdims=True)
            ) * marked
            observed = clean + left * noise.std() / left.std()
            declared = {"family": family, "scale": 1, "sensitive": marked[..., 0], "replicates": 0}
            verdicts.append(bodhi_exp.audit_features(clean, observed, **declared).verdict)
        if share:
            caught = [verdict == "mismatch" for verdict in verdicts]
            yield rate(f"Noise less {share:.0%} of an image's mean, {family}", caught, 0.9, at_least=True)
        else:
            flagged = [verdict != "consistent" for verdict in verdicts]
            yield rate(f"False alarms, {family}, marked tokens of 16 images", flagged, 0.05, at_least=False)


def _empa_flags(family, factor):
    rng, flags = stream(0, "statistics", "empa", family, factor), []
    for trial in range(TRIALS):
        clean = (
            rng.standard_normal((4, 384))[rng.integers(4, size=512)] + rng.standard_normal((512, 384))
        ) / 2**0.5
        scale = 2**-0.5 if family == "laplace" else 1  # as spread out as the features
        observed = clean + factor * scale * _draw(rng, family, clean.shape)
        flags.append(
            bodhi_exp.audit_features(clean, observed, family=family, scale=scale, seed=trial).bas_p_value
            <= 0.05
        )
    return flags


def measure() -> Iterator[Row]:
    for family in ("laplace", "gaussian"):
        for label, shape in SHAPES.items():
            for dtype in DTYPES:
                yield from _correct_noise(f"{family}, {dtype}, {label}", shape, [(family, dtype)] * TRIALS)
            rng = stream(0, "statistics", "power", family, label)
            verdicts = [_judge(rng, family, shape, DTYPES[n % 3], 0.95).verdict for n in range(TRIALS)]
            yield rate(
                f"5% too little, {family}, {label}",
                [v == "under_noised" for v in verdicts],
                0.95,
                at_least=True,
            )
        rng = stream(0, "statistics", "power", family, "1%")
        verdicts = [_judge(rng, family, (1, 1000, 200), torch.float32, 0.99).verdict for _ in range(TRIALS)]
        caught = [verdict == "under_noised" for verdict in verdicts]
        yield rate(f"1% too little, {family}, 200,000 values", caught, 0.96, at_least=True)
        yield from _cancelling(family)
        yield rate(f"EMPA's false alarms, {family}", _empa_flags(family, 1.0), 0.05, at_least=False)
        yield rate(f"EMPA at 10% too little, {family}", _empa_flags(family, 0.9), 0.9, at_least=True)
    every = [(family, dtype) for family in ("laplace", "gaussian") for dtype in DTYPES]
    for label, shape in LARGE.items():
        yield from _correct_noise(f"all families and formats, {label}", shape, every * 34)
