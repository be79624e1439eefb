"""Additive noise, as it is applied and as it is declared."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bodhi_exp.core.errors import fraction, one_of, positive, require
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.families import FAMILIES, Family

# How many clip norms apart two neighbouring vectors can be, and what makes them neighbours.
ADJACENCIES = {"replace": (2, "replacing a vector by any other"), "zero": (1, "replacing a vector by zeros")}
_USUAL_DELTA = 1e-5


def _gaussian_epsilon(multiplier: float, delta: float) -> float:
    from dp_accounting.gaussian_mechanism import get_epsilon_gaussian  # takes a second to import

    return float(get_epsilon_gaussian(multiplier, delta)) if multiplier > 1e-6 else math.inf


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Independent noise on every value, after an optional clip of each vector's norm.

    Args:
        family: "laplace" (the scale is b) or "gaussian" (the scale is sigma).
        scale: The scale outright. It takes the place of `epsilon`.
        clip_norm: The bound on each vector's norm: L1 for Laplace, L2 for Gaussian.
        calibration: "ratio" takes the scale as c / epsilon. "analytic" derives it from `clip_norm`,
            `epsilon` and `delta`, by the Laplace or the analytic Gaussian mechanism.
        adjacency: For "analytic": "replace" (sensitivity 2 x clip_norm) or "zero" (clip_norm).
    """

    family: str = "laplace"
    epsilon: float = 0.1
    c: float = 1.0
    scale: float | None = None
    clip_norm: float | None = None
    delta: float | None = None
    calibration: str = "ratio"
    adjacency: str = "replace"

    def __post_init__(self) -> None:
        require(*self.conditions())

    def conditions(self) -> list[tuple[bool, str]]:
        analytic = self.calibration == "analytic"
        optional = {"scale": self.scale, "clip_norm": self.clip_norm}
        pure = self.family != "gaussian"
        return [
            one_of("family", self.family, FAMILIES),
            one_of("calibration", self.calibration, ["ratio", "analytic"]),
            one_of("adjacency", self.adjacency, ADJACENCIES),
            positive("epsilon", self.epsilon),
            positive("c", self.c),
            *(positive(name, value) for name, value in optional.items() if value is not None),
            *(
                []
                if self.delta is None or (pure and self.delta == 0)
                else [fraction("delta", self.delta, 1e-5)]
            ),
            (not analytic or self.clip_norm is not None, "calibration=analytic needs clip_norm, such as 1."),
            (
                not analytic or pure or self.delta is not None,
                "Analytic Gaussian noise needs delta, such as 1e-5.",
            ),
        ]

    @property
    def law(self) -> Family:
        return FAMILIES[self.family]

    @property
    def _sensitivity(self) -> float:
        return ADJACENCIES[self.adjacency][0] * (self.clip_norm or math.inf)

    @cached_property
    def noise_scale(self) -> float:
        if self.scale is not None:
            return float(self.scale)
        if self.calibration == "ratio":
            return float(self.c / self.epsilon)
        if self.family == "laplace":
            return float(self._sensitivity / self.epsilon)
        from dp_accounting.gaussian_mechanism import get_sigma_gaussian

        return self._sensitivity * float(get_sigma_gaussian(self.epsilon, self.delta))

    def epsilon_at(self, ratio: float) -> float:
        """Return the epsilon that this calibration gives to `ratio` times the declared scale."""
        if not ratio > 0:
            return math.inf if ratio == 0 else math.nan
        if self.calibration == "ratio":
            return self.c / (ratio * self.noise_scale)
        return self._composed(ratio * self.noise_scale, 1)

    def _composed(self, scale: float, vectors: int) -> float:
        multiplier = scale / self._sensitivity
        if self.family == "laplace":
            return vectors / multiplier
        return _gaussian_epsilon(multiplier / math.sqrt(vectors), self.delta or _USUAL_DELTA)

    def epsilon_per_image(self, vectors: int) -> float:
        """Return what the declared settings compose to over one image's vectors: infinite with no clip."""
        return math.inf if self.clip_norm is None else self._composed(self.noise_scale, vectors)

    def explain_budget(self, vectors: int | None) -> str:
        """Say what the settings imply for an image with this many noised vectors, if that is known."""
        if self.clip_norm is None:
            return "The budget per image is unbounded: no clipping limits what one vector can reveal."
        delta = f"delta = {self.delta or _USUAL_DELTA:g}" if self.family == "gaussian" else "delta = 0"
        per_vector = f"The declared settings imply epsilon = {self.epsilon_per_image(1):.3g} per vector"
        terms = f"({delta}; neighbours differ by {ADJACENCIES[self.adjacency][1]})"
        if not vectors:
            return f"{per_vector} {terms}. Give (images, tokens, dim) arrays for the figure per image."
        return (
            f"{per_vector}, which composes to {self.epsilon_per_image(vectors):.4g} over the {vectors:,} noised "
            f"vectors of one image {terms}. Vectors sent without noise are not covered at all."
        )

    def clip(self, values: Tensor) -> Tensor:
        if self.clip_norm is None:
            return values
        wide = values if values.dtype == torch.float64 else values.float()
        norms = torch.linalg.vector_norm(wide, ord=self.law.power, dim=-1, keepdim=True)
        clipped: Tensor = wide * (self.clip_norm / norms.clamp(min=self.clip_norm))
        return clipped

    def unit_noise(self, values: Tensor, site: Site) -> Tensor:
        """Return the noise for `values` at unit scale. It is drawn on the CPU, so devices agree."""
        return torch.from_numpy(self.law.draw(tuple(values.shape), site.stream()))

    def apply(self, values: Tensor, site: Site) -> Tensor:
        return self._add(self.clip(values), values, site)

    def _add(self, base: Tensor, values: Tensor, site: Site) -> Tensor:
        return base.add(self.unit_noise(values, site).to(values.device), alpha=self.noise_scale).to(
            values.dtype
        )


@dataclass(frozen=True)
class NoNoise:
    """Changes nothing. As a mechanism it claims `family`; as a reference it declares no noise."""

    family: str = "laplace"

    def apply(self, values: Tensor, site: Site) -> Tensor:
        return values
