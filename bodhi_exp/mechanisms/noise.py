"""Additive noise, as it is applied and as it is declared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from bodhi_exp.core.constraints import Checked, Positive, ShareBelowOne
from bodhi_exp.core.errors import InputError
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.families import FAMILIES, Family, FamilyName

Calibration = Literal["auto", "ratio", "analytic"]
Adjacency = Literal["replace", "zero"]
ClipScope = Literal["vector", "image"]
Delta = Annotated[ShareBelowOne, Field(description="be from 0 to below 1, such as delta=1e-5")]

# How many clip norms apart two neighbouring vectors can be, and what a vector may be replaced by.
ADJACENCIES = {"replace": (2, "any other"), "zero": (1, "zeros")}
_USUAL_DELTA = 1e-5


def _gaussian_epsilon(multiplier: float, delta: float) -> float:
    from dp_accounting.gaussian_mechanism import get_epsilon_gaussian  # takes a second to import

    return float(get_epsilon_gaussian(multiplier, delta)) if multiplier > 1e-6 else math.inf


def calibration_for(clip_norm: object, delta: object, c: object) -> Calibration:
    """Return the calibration that "auto" stands for, given which of these settings are not None."""
    return "analytic" if clip_norm is not None and delta is not None and c is None else "ratio"


@dataclass(frozen=True, kw_only=True)
class Noise(Checked):
    """Independent noise on every value, after an optional clip of each vector's norm.

    Args:
        family: "laplace" (the scale is b) or "gaussian" (the scale is sigma).
        scale: The scale outright, or one for each channel. It takes the place of `epsilon`.
        clip_norm: The bound on each vector's norm: L1 for Laplace, L2 for Gaussian.
        clip_scope: "vector"; or "image", which bounds all the vectors that it is given together.
        calibration: "ratio" takes the scale as c / epsilon, with c = 1 by default. "analytic" derives it from
            `clip_norm`, `epsilon` and `delta`, by the Laplace or the analytic Gaussian mechanism. "auto" becomes
            "analytic" if there are a `clip_norm` and a `delta` and no `c`, and otherwise "ratio".
        adjacency: "replace" (sensitivity 2 x clip_norm) or "zero" (clip_norm).
    """

    family: FamilyName = "laplace"
    epsilon: Positive = 0.1
    c: Positive | None = None
    scale: Positive | Annotated[Sequence[Positive], Field(min_length=1)] | None = None
    clip_norm: Positive | None = None
    delta: Delta | None = None
    calibration: Calibration = "auto"
    adjacency: Adjacency = "replace"
    clip_scope: ClipScope = "vector"

    def __post_init__(self) -> None:
        if self.calibration == "auto":
            object.__setattr__(self, "calibration", calibration_for(self.clip_norm, self.delta, self.c))
        object.__setattr__(self, "c", 1.0 if self.c is None else self.c)
        super().__post_init__()

    def conditions(self) -> list[tuple[object, str]]:
        analytic, pure = self.calibration == "analytic", self.family != "gaussian"
        return [
            (pure or self.delta != 0, "delta=0 must be above 0 for Gaussian noise, such as delta=1e-5."),
            (not analytic or self.clip_norm is not None, "calibration=analytic needs clip_norm, such as 1."),
            (
                not analytic or pure or self.delta is not None,
                "Analytic Gaussian noise needs delta, such as 1e-5.",
            ),
        ]

    @property
    def law(self) -> Family:
        """The distribution of the noise at unit scale."""
        return FAMILIES[self.family]

    @property
    def _sensitivity(self) -> float:
        return ADJACENCIES[self.adjacency][0] * (self.clip_norm or math.inf)

    @cached_property
    def noise_scale(self) -> float:
        """The scale or, with one for each channel, the smallest, which decides the budget."""
        if self.scale is not None:
            return float(np.min(self.scale))
        if self.calibration != "analytic":
            return float((self.c or 1) / self.epsilon)
        if self.family == "laplace":
            return float(self._sensitivity / self.epsilon)
        from dp_accounting.gaussian_mechanism import get_sigma_gaussian

        return self._sensitivity * float(get_sigma_gaussian(self.epsilon, self.delta))

    def channel_factors(self, dim: int) -> Any:
        """Return each channel's scale over `noise_scale`: an array, or 1 if they are all alike."""
        if not isinstance(self.scale, Sequence):
            return 1.0
        if len(self.scale) != dim:
            raise InputError(f"scale has {len(self.scale)} values for {dim} channels: give one for each.")
        return np.array(self.scale, dtype=np.float32) / np.float32(self.noise_scale)

    def scaled(self, factor: float) -> "Noise":
        """Return the same noise at a multiple of its scale."""
        if isinstance(self.scale, Sequence):
            return replace(self, scale=tuple(factor * np.array(self.scale)))
        return replace(self, scale=factor * self.noise_scale)

    def epsilon_at(self, ratio: float) -> float:
        """Return the epsilon that this calibration gives to `ratio` times the declared scale."""
        if not ratio > 0:
            return math.inf if ratio == 0 else math.nan
        if self.calibration == "analytic":
            return self.accounted(ratio)
        return (self.c or 1) / (ratio * self.noise_scale)

    def accounted(self, ratio: float, releases: int = 1) -> float:
        """Return the accountant's epsilon for some clipped vectors together, at `ratio` times the declared scale."""
        multiplier = ratio * self.noise_scale / self._sensitivity
        if self.family == "laplace":
            return releases / multiplier
        return _gaussian_epsilon(multiplier / math.sqrt(releases), self.delta or _USUAL_DELTA)

    def epsilon_per_image(self, vectors: int) -> float:
        """Return what the declared settings compose to over one image's vectors: infinite with no clip."""
        return math.inf if self.clip_norm is None else self.accounted(1, vectors)

    @property
    def terms(self) -> str:
        """The delta and the neighbouring inputs that the accountant's epsilon assumes, in words."""
        delta = self.delta or _USUAL_DELTA if self.family == "gaussian" else 0
        unit = "an image's features" if self.clip_scope == "image" else "a vector"
        return f"delta = {delta:g}; neighbours differ by replacing {unit} by {ADJACENCIES[self.adjacency][1]}"

    def clip(self, values: Tensor) -> Tensor:
        """Scale vectors of shape (..., n, dim) down to `clip_norm`, one by one or each image's together."""
        if self.clip_norm is None:
            return values
        wide = values if values.dtype == torch.float64 else values.float()
        axes = (-2, -1) if self.clip_scope == "image" else (-1,)
        norms = torch.linalg.vector_norm(wide, ord=self.law.power, dim=axes, keepdim=True)
        clipped: Tensor = wide * (self.clip_norm / norms.clamp(min=self.clip_norm))
        return clipped

    def unit_noise(self, values: Tensor, site: Site) -> Tensor:
        """Return the noise for `values` at unit scale. It is drawn on the CPU, so devices agree."""
        return torch.from_numpy(self.law.draw(tuple(values.shape), site.stream()))

    def apply(self, values: Tensor, site: Site) -> Tensor:
        """Return vectors of shape (n, dim) clipped and noised, in their own type."""
        return self._add(self.clip(values), values, site)

    def _add(self, base: Tensor, values: Tensor, site: Site) -> Tensor:
        noise = self.unit_noise(values, site)
        if isinstance(self.scale, Sequence):
            noise = noise * torch.from_numpy(self.channel_factors(values.shape[-1]))
        return base.add(noise.to(values.device), alpha=self.noise_scale).to(values.dtype)


@dataclass(frozen=True)
class NoNoise:
    """Changes nothing. As a mechanism it claims `family`; as a reference it declares no noise."""

    family: str = "laplace"

    def apply(self, values: Tensor, site: Site) -> Tensor:
        """Return the values themselves."""
        return values
