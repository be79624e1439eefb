"""The audit of noise that was added to features, in one pass and bounded memory."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.base import Assessment, Assessor, Evidence, Values, Vectors
from bodhi_exp.assessors.references import AdditiveReference
from bodhi_exp.audit.checks.scale import ratio_interval
from bodhi_exp.audit.checks.tally import CHUNK_VALUES, LayerTally
from bodhi_exp.audit.magnitudes import Magnitudes
from bodhi_exp.audit.result import AuditResult, build_result
from bodhi_exp.audit.verdict import Judgement, judge
from bodhi_exp.core.arrays import all_finite, widened
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.sampling import Reservoir
from bodhi_exp.core.streams import stream
from bodhi_exp.mechanisms.families import Floats
from bodhi_exp.mechanisms.noise import Noise

MAX_VALUES = 20_000


@dataclass(frozen=True)
class Observation:
    """Some vectors of one layer.

    Args:
        clean: Shape (n, dim).
        sensitive: Which are declared noised, shape (n,).
        noised: Those vectors as they were observed.
        others: The rest as they were observed, or None if they are known to be untouched.
        origins: Each vector's image (or -1) and its index there, shape (n, 2).
        grid: Their places, if they are all the patches of one image.
    """

    layer: str
    clean: Tensor
    sensitive: Tensor
    noised: Tensor
    others: Tensor | None
    origins: Any
    grid: Grid | None = None


class Auditor:
    """Tests noise on features against its declaration: `add` every observation, then take the `result`.

    A reference of None declares no noise.
    """

    def __init__(self, reference: Noise | None, settings: AuditSettings, seed: int) -> None:
        self._reference, self._settings, self._seed = reference, settings, seed
        self._tallies: dict[str, LayerTally] = {}
        self._magnitudes: dict[str, Magnitudes] = {}
        self._vectors: dict[str, Reservoir] = {}
        self._values = Reservoir(MAX_VALUES, stream(seed, "sample of values"))
        self._per_image: Counter[int] = Counter()
        self._judgement: Judgement | None = None

    def add(self, seen: Observation) -> None:
        """Count some vectors towards the checks and the assessors' samples. Memory stays bounded."""
        self._judgement = None
        name, dim = seen.layer, seen.clean.shape[1]
        clean, noised = widened(seen.clean.cpu()).numpy(), widened(seen.noised.cpu())
        others = None if seen.others is None else widened(seen.others.cpu()).numpy()
        mask = seen.sensitive.cpu().numpy()
        marked, observed, origins = clean[mask], noised.numpy(), seen.origins[mask]
        if observed.shape != marked.shape or not all_finite(noised):
            raise InputError(
                f"The noised vectors of layer {name} must be finite and of shape {marked.shape}: check the "
                "mechanism, and that the noise fits the features' precision."
            )
        if name not in self._magnitudes:
            self._open(name, dim)
        self._magnitudes[name].add(
            marked, observed, len(clean), None if others is None else others - clean[~mask]
        )
        if self._reference is None:
            return
        base = self._clipped(self._reference, marked, origins)
        step = max(1, 2 * CHUNK_VALUES // dim)
        for first in range(0, len(marked), step):
            part = slice(first, first + step)
            self._tallies[name].add(marked[part], base[part], observed[part], origins[part])
        # The assessors' samples are in units that give every channel the same scale.
        factors = np.broadcast_to(self._reference.channel_factors(dim), dim).astype(np.float32)
        self._vectors[name].offer(len(marked), lambda rows: (base[rows] / factors, observed[rows] / factors))
        layer = list(self._magnitudes).index(name)

        def fetch(flat: Any) -> list[Any]:
            """Return the fields of `Values`, for some indices into the flattened layer."""
            rows, columns = np.divmod(flat, dim)
            declared, before = mask[rows], clean[rows, columns].astype(np.float64)
            ranks = mask.cumsum()[rows]
            clipped, after = before.copy(), before.copy()
            inside = ranks[declared] - 1, columns[declared]
            clipped[declared], after[declared] = base[inside], observed[inside]
            if others is not None:
                after[~declared] = others[(rows - ranks)[~declared], columns[~declared]]
            scaled = [values / factors[columns] for values in (before, clipped, after)]
            return [*scaled, declared, np.full(len(flat), layer)]

        self._values.offer(clean.size, fetch)

    def _clipped(self, reference: Noise, vectors: Floats, origins: Any) -> Floats:
        """Return vectors of shape (n, dim) after the declared clip, and count each image's clipped parts."""
        images, counts = np.unique(origins[:, 0], return_counts=True)
        if reference.clip_scope == "vector":
            self._per_image.update(dict(zip(images.tolist(), counts.tolist(), strict=True)))
            return reference.clip(torch.from_numpy(vectors)).numpy()
        advice = "give (images, tokens, dim) or (images, channels, height, width)"
        require(((images >= 0).all(), f"clip_scope=image needs to know the images: {advice}."))
        self._per_image.update(images.tolist())
        parts = torch.from_numpy(vectors).split(counts.tolist())
        return np.concatenate([vectors[:0], *(reference.clip(part).numpy() for part in parts)])

    def _open(self, name: str, dim: int) -> None:
        self._magnitudes[name] = Magnitudes(dim)
        self._vectors[name] = Reservoir(
            self._settings.max_vectors, stream(self._seed, "sample of vectors", name)
        )
        if self._reference is not None:
            self._tallies[name] = LayerTally(
                name, dim, self._reference, self._settings, stream(self._seed, "dither", name)
            )

    def judgement(self) -> Judgement:
        """Return the verdict of the residual checks on all that was added, without any assessor."""
        if self._reference is None:
            changed = ", ".join(name for name, layer in self._magnitudes.items() if layer.squared_error)
            if changed:
                return Judgement("over_noised", [f"No noise is declared, but there is some in {changed}."])
            return Judgement(
                "consistent", notes=["No noise is declared, and there is none: nothing is protected."]
            )
        self._judgement = self._judgement or judge(self._finished_tallies(), self._settings.alpha)
        return self._judgement

    def _finished_tallies(self) -> list[LayerTally]:
        for tally in self._tallies.values():
            tally.flush()
        return list(self._tallies.values())

    def evidence(self, device: torch.device) -> Evidence | None:
        """Return the assessors' sample, or None if no noise is declared on any vector."""
        samples = {
            name: columns for name, reservoir in self._vectors.items() if (columns := reservoir.columns())
        }
        if self._reference is None or not samples:
            return None
        layers = {}
        for name, columns in samples.items():
            clean, observed = (torch.from_numpy(column).double() for column in columns)
            # BAS ignores a shift, and float32 cannot hold a small spread on a large mean.
            centre = clean.mean(dim=0)
            layers[name] = Vectors(*((part - centre).to(device, torch.float32) for part in (clean, observed)))
        values = Values(*self._values.columns())
        law = self._reference.law
        rounding = {
            t.name: float(t.totals.mean_square_gap) / 12 / law.variance for t in self._finished_tallies()
        }
        reference = AdditiveReference(
            self._reference, layers, values, rounding, self._settings.replicates, self._seed
        )
        level = self._settings.alpha if self._settings.shortfall else None
        return Evidence(layers, values, reference, self._seed, shortfall_at=level)

    def result(self, assessor: Assessor, evidence: Evidence | None, notes: Sequence[str] = ()) -> AuditResult:
        """Return the verdict with the assessor's figures, the measured budget and further `notes`."""
        judgement = self.judgement()
        assessment = assessor.assess(evidence) if evidence else Assessment({})
        scales = {
            tally.name: self._scale_columns(tally) for tally in self._tallies.values() if tally.totals.count
        }
        vectors = None if -1 in self._per_image else max(self._per_image.values(), default=None)
        per_image = self._reference.epsilon_per_image(vectors) if self._reference and vectors else math.nan
        figures = {"epsilon_per_image": per_image, "sample_cap": self._settings.max_vectors}
        judgement = replace(judgement, notes=[*judgement.notes, *notes])
        return build_result(
            judgement, assessment, self._reference, self._magnitudes, scales, figures, vectors
        )

    def _scale_columns(self, tally: LayerTally) -> dict[str, float]:
        low, high = ratio_interval(tally.totals, tally.noise.law, self._settings.alpha)
        epsilon = tally.noise.epsilon_at(tally.ratio)
        return {"scale_ratio": tally.ratio, "scale_low": low, "scale_high": high, "epsilon_hat": epsilon}
