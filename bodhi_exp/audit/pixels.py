"""The audit of noise on pixels: the reference is simulated through the backbone."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.base import Assessment, Assessor, Evidence, Several, Values, Vectors
from bodhi_exp.assessors.empa import Empa
from bodhi_exp.assessors.references import SimulatedReference
from bodhi_exp.audit.auditor import MAX_VALUES
from bodhi_exp.audit.checks.pixel_pooling import cancelling_pixel_noise
from bodhi_exp.audit.group_statistics import covered_patches
from bodhi_exp.audit.magnitudes import Magnitudes
from bodhi_exp.audit.pixel_metrics import PictureComparison, psnr
from bodhi_exp.audit.result import AuditResult, build_result
from bodhi_exp.audit.simulated import LADDER, WEAKER, invert_ladder, judge_simulated
from bodhi_exp.audit.verdict import Judgement
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.arrays import widened
from bodhi_exp.core.layers import Features
from bodhi_exp.core.progress import batches, track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.families import Floats
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.mechanisms.pixels import perturb

_WEAKER_DRAWS = 2


@dataclass(frozen=True)
class Target:
    """A photograph, the pixels that are declared noised, and the picture as it was observed."""

    photo: Photo
    region: NDArray[np.bool_]
    observed: Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class _Draw:
    """The sampled vectors and values of one version of every picture."""

    vectors: dict[str, Tensor]
    values: Floats


class _Simulator:
    """Sends versions of the same pictures through the backbone, and takes the same sample of each."""

    def __init__(self, targets: Sequence[Target], extractor: Extractor, max_vectors: int, seed: int) -> None:
        self._targets, self._extractor, self._seed = targets, extractor, seed
        self.pictures = [target.photo.load() for target in targets]
        # Afresh, in the same batches as the noised pictures, so that no difference comes from the cache.
        self.clean = self.encode(self.pictures)
        self._comparisons = [PictureComparison(picture) for picture in self.pictures]
        self.masks, self._rows, self._cells = [], [], []
        rng = stream(seed, "pixel sample")
        total = sum(layer.values.numel() for features in self.clean for layer in features.layers)
        for target, features in zip(targets, self.clean, strict=True):
            mostly, touched = (
                covered_patches(target.region, features.layers, share) for share in (0.5, 1e-5)
            )
            masks = [half if half.any() else some for half, some in zip(mostly, touched, strict=True)]
            self.masks.append(masks)
            share = max(1, max_vectors // len(targets))
            self._rows.append(
                [np.sort(rng.permutation(np.flatnonzero(mask.numpy()))[:share]) for mask in masks]
            )
            sizes = [layer.values.numel() for layer in features.layers]
            self._cells.append(
                [rng.choice(n, min(n, math.ceil(MAX_VALUES * n / total)), replace=False) for n in sizes]
            )
        self.clean_draw = self.sample(self.clean)

    def encode(self, pictures: Sequence[Image.Image]) -> list[Features]:
        """Return each picture's features, computed afresh in the extractor's batches."""
        parts = batches(pictures, self._extractor.batch_size)
        return [features for batch in parts for features in self._extractor.backbone.encode(batch)]

    def perturbed(self, noise: Noise, role: str) -> list[Image.Image]:
        """Return the pictures with noise on their regions, drawn from the stream that `role` names."""
        pairs = enumerate(zip(self.pictures, self._targets, strict=True))
        return [
            perturb(picture, t.region, noise, Site(self._seed, str(i), role=role))
            for i, (picture, t) in pairs
        ]

    def sample(self, encoded: Sequence[Features]) -> _Draw:
        """Return the vectors and values at the places that were chosen once for all versions."""
        vectors, values = defaultdict(list), []
        for features, rows, cells in zip(encoded, self._rows, self._cells, strict=True):
            for layer, own_rows, own_cells in zip(features.layers, rows, cells, strict=True):
                vectors[layer.name].append(layer.values[own_rows].float())
                values.append(layer.values[np.divmod(own_cells, layer.values.shape[1])].double().numpy())
        return _Draw({name: torch.cat(parts) for name, parts in vectors.items()}, np.concatenate(values))

    def change(self, draw: _Draw) -> float:
        """Return the features' squared change over their squared size. Each layer counts alike, whatever its units."""
        shifts = [
            (draw.vectors[name] - x).square().mean() / x.square().mean().clamp(min=1e-30)
            for name, x in self.clean_draw.vectors.items()
        ]
        return float(torch.stack(shifts).mean())

    def indicators(self, pictures: Sequence[Image.Image], draw: _Draw) -> dict[str, float]:
        """Return three measures that grow with the noise: of the features, of the pixels and of lost keypoints."""
        pairs = list(zip(self._comparisons, pictures, strict=True))
        lost = [comparison.lost_keypoints(picture) for comparison, picture in pairs]
        lost = [share for share in lost if not math.isnan(share)]
        error = float(np.mean([comparison.squared_error(picture) for comparison, picture in pairs]))
        return {
            "features": self.change(draw),
            "psnr": error,
            "sift": float(np.mean(lost)) if lost else math.nan,
        }

    def simulate(
        self, noise: Noise, replicates: int
    ) -> tuple[dict[float, list[_Draw]], dict[float, dict[str, float]]]:
        """Return the draws, and the first one's `indicators`, by their multiple of the noise's scale."""
        plan = [(1.0, n) for n in range(replicates + 1)]
        plan += [(factor, n) for factor in LADDER for n in range(_WEAKER_DRAWS if factor in WEAKER else 1)]
        draws, ladder = defaultdict(list), {}
        for factor, number in track(plan, "Simulating the reference"):
            pictures = self.perturbed(noise.scaled(factor), f"reference {factor} {number}")
            draw = self.sample(self.encode(pictures))
            draws[factor].append(draw)
            if number == 0:
                ladder[factor] = self.indicators(pictures, draw)
        return draws, ladder

    def magnitudes(self, observed: Sequence[Features]) -> dict[str, Magnitudes]:
        """Return, by layer, how far the observed features lie from the clean ones."""
        totals = {layer.name: Magnitudes(layer.values.shape[1]) for layer in self.clean[0].layers}
        for before, after, masks in zip(self.clean, observed, self.masks, strict=True):
            for old, new, mask in zip(before.layers, after.layers, masks, strict=True):
                x, y, inside = widened(old.values).numpy(), widened(new.values).numpy(), mask.numpy()
                totals[old.name].add(x[inside], y[inside], len(x), (y - x)[~inside])
        return totals


def _calibrated_empa(assessor: Assessor) -> Empa:
    members = assessor.members.values() if isinstance(assessor, Several) else [assessor]
    return next((member for member in members if isinstance(member, Empa)), Empa())


def audit_pixels(
    targets: Sequence[Target],
    extractor: Extractor,
    reference: Noise,
    assessor: Assessor,
    settings: AuditSettings,
    seed: int,
    device: torch.device,
) -> AuditResult:
    """Audit noise on pixels, by comparing its effect on the features with simulations of `reference`."""
    if not targets:
        nothing = Judgement("inconclusive", ["No pixel is marked sensitive, so there was no noise to check."])
        return build_result(nothing, Assessment({}), reference, {}, {}, {})
    simulator = _Simulator(targets, extractor, settings.max_vectors, seed)
    clean = simulator.clean_draw
    draws, ladder = simulator.simulate(reference, settings.replicates)
    seen_pictures = [
        target.observed(picture) for target, picture in zip(targets, simulator.pictures, strict=True)
    ]
    seen_features = simulator.encode(seen_pictures)
    seen = simulator.sample(seen_features)

    def layers(draw: _Draw) -> dict[str, Vectors]:
        return {
            name: Vectors(x.to(device), draw.vectors[name].to(device)) for name, x in clean.vectors.items()
        }

    stacks = {
        name: torch.stack([draw.vectors[name] for draw in draws[1.0]]).to(device) for name in clean.vectors
    }
    simulated = SimulatedReference(stacks, np.stack([draw.values for draw in draws[1.0]]))
    everywhere = np.ones(len(clean.values), dtype=bool)  # attention spreads pixel noise to every patch
    values = Values(
        clean.values, clean.values, seen.values, everywhere, np.zeros(len(everywhere), dtype=np.int64)
    )
    evidence = Evidence(layers(seen), values, simulated, seed, simulated=True)
    empa = _calibrated_empa(assessor)

    def p_value(draw: _Draw) -> float:
        return empa.assess(replace(evidence, layers=layers(draw))).metrics.get("bas_p_value", math.nan)

    measured = simulator.indicators(seen_pictures, seen)
    expected = [simulator.change(draw) for draw in draws[1.0]]
    ladder[1.0]["features"] = float(np.mean(expected))
    ratios = {
        name: invert_ladder(value, {f: row[name] for f, row in ladder.items()})
        for name, value in measured.items()
    }
    weaker_p = {factor: max(map(p_value, draws[factor])) for factor in WEAKER}
    judgement = judge_simulated(
        p_value(seen), measured["features"], expected, weaker_p, ratios["features"], settings.alpha
    )
    regions = [target.region for target in targets]
    cancelling = cancelling_pixel_noise(simulator.pictures, seen_pictures, regions, stream(seed, "dither"))
    if cancelling:
        judgement = Judgement("mismatch", cancelling, ratio=judgement.ratio, shortfall=judgement.shortfall)
    note = (
        "Pixel noise has no exact test: EMPA's verdict and the rough scale rest on simulations "
        f"of {len(targets)} images."
    )
    figures = {
        "images_simulated": len(targets),
        "sample_cap": settings.max_vectors,
        "psnr": psnr(measured["psnr"]),
        "sift_matches": 1 - measured["sift"],
        "psnr_epsilon_hat": reference.epsilon_at(ratios["psnr"]),
        "sift_epsilon_hat": reference.epsilon_at(ratios["sift"]),
    }
    assessors: dict[str, Assessor] = {"verdict": empa}
    if assessor is not empa:
        assessors["chosen"] = assessor
    assessment, magnitudes = Several(assessors).assess(evidence), simulator.magnitudes(seen_features)
    return build_result(replace(judgement, notes=[note]), assessment, reference, magnitudes, {}, figures)
