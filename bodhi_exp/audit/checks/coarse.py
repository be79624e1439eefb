"""Repeated noise under rounding so coarse that it changes every signature. The residuals still correlate."""

from typing import Any

import numpy as np
import torch
from scipy import special

from bodhi_exp.mechanisms.families import Family, Floats

FIRST_VECTORS, LATER_IMAGES = 2048, 2048
_WIDEST, _NARROWEST, _BLOCK = 256, 32, 256
_LEAST_CORRELATION = 0.5  # of a repeat, on the coarsest grid that noise survives


class CoarseSample:
    """The residuals of a layer's first vectors, and of the first vector of some later images."""

    def __init__(self) -> None:
        self._parts: list[tuple[Floats, Any, Any]] = []
        self._kept = 0

    def add(self, residuals: Floats, live: Any, origins: Any) -> None:
        """Keep some of these residuals, shape (n, dim). `live` marks those that can survive rounding."""
        counts = live[:, :_WIDEST].sum(axis=1)
        early = self._kept + np.arange(len(origins)) < FIRST_VECTORS
        opening = np.diff(origins[:, 0], prepend=-1) > 0
        rows = np.flatnonzero((early | opening) & (counts >= _NARROWEST))
        rows = rows[: FIRST_VECTORS + LATER_IMAGES - self._kept]
        if len(rows):
            self._parts.append((residuals[rows, :_WIDEST], counts[rows], origins[rows]))
            self._kept += len(rows)

    def closest(self, law: Family, ratio: float) -> tuple[float, Any, Any] | None:
        """Return a corrected p-value, and the origins of the two vectors whose residuals correlate most."""
        if self._kept < 2:
            return None
        residuals, counts, origins = map(np.concatenate, zip(*self._parts, strict=True))
        scores = torch.from_numpy(special.ndtri(law.cdf(residuals / np.float32(ratio)).clip(1e-4, 1 - 1e-4)))
        units = torch.nn.functional.normalize(scores - scores.mean(dim=1, keepdim=True))
        nearest = [
            (units[start : start + _BLOCK] @ units.T).tril_(start - 1).max(dim=1)
            for start in range(0, len(units), _BLOCK)
        ]
        correlations, partners = (torch.cat(column) for column in zip(*nearest, strict=True))
        second = int(correlations.argmax())
        first, correlation = int(partners[second]), min(float(correlations[second]), 1)
        # The tail of a correlation between normal scores. Only half the values count, as rounded ones are not normal.
        tail = (1 - correlation**2) ** (min(counts[first], counts[second]) / 4)
        p = tail * len(units) ** 2 / 2 if correlation > _LEAST_CORRELATION else 1.0
        return float(p), origins[first], origins[second]
