"""Mechanisms with the bugs of real pipelines. Each claims to be the correct noise that it extends."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bodhi_exp.core.constraints import Fraction, Positive
from bodhi_exp.core.errors import require
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.families import FAMILIES
from bodhi_exp.mechanisms.noise import Noise, NoNoise


@dataclass(frozen=True, kw_only=True)
class WrongScale(Noise):
    """Applies `factor` times the declared scale."""

    factor: Positive = 0.9

    def unit_noise(self, values: Tensor, site: Site) -> Tensor:
        return self.factor * super().unit_noise(values, site)


@dataclass(frozen=True, kw_only=True)
class WrongFamily(Noise):
    """Draws from the other family, with the same variance."""

    def unit_noise(self, values: Tensor, site: Site) -> Tensor:
        other = next(law for law in FAMILIES.values() if law is not self.law)
        noise = torch.from_numpy(other.draw(tuple(values.shape), site.stream()))
        return noise * math.sqrt(self.law.variance / other.variance)


@dataclass(frozen=True, kw_only=True)
class Truncated(Noise):
    """Clamps the noise at `bound` times its scale."""

    bound: Positive = 3.0

    def unit_noise(self, values: Tensor, site: Site) -> Tensor:
        return super().unit_noise(values, site).clamp(-self.bound, self.bound)


@dataclass(frozen=True, kw_only=True)
class SkippedClip(Noise):
    """Adds the noise without clipping first."""

    def conditions(self) -> list[tuple[object, str]]:
        needed = (self.clip_norm is not None, "mechanism=skipped_clip needs a clip to skip: set clip_norm.")
        return [*super().conditions(), needed]

    def apply(self, values: Tensor, site: Site) -> Tensor:
        return self._add(values, values, site)


@dataclass(frozen=True, kw_only=True)
class SkippedLayer(Noise):
    """Leaves one layer clean. `layer` counts from 0, or from the top if negative."""

    layer: int = -1

    def apply(self, values: Tensor, site: Site) -> Tensor:
        exists = -site.layers <= self.layer < site.layers
        require((exists, f"mechanism.layer={self.layer} does not exist: use 0 to {site.layers - 1}."))
        return values if site.layer == self.layer % site.layers else super().apply(values, site)


@dataclass(frozen=True, kw_only=True)
class PartialCoverage(Noise):
    """Noises each vector only with probability `share`."""

    share: Fraction = 0.9

    def apply(self, values: Tensor, site: Site) -> Tensor:
        draws = replace(site, role=f"{site.role} coverage").stream().random((*values.shape[:-1], 1))
        covered = torch.from_numpy(draws < self.share).to(values.device)
        return torch.where(covered, super().apply(values, site), values)


@dataclass(frozen=True, kw_only=True)
class ReusedSeed(Noise):
    """Seeds the generator in the same way for every image and layer."""

    def unit_noise(self, values: Tensor, site: Site) -> Tensor:
        # Row by row, so that images with different numbers of vectors still share their first ones.
        rng = replace(site, sample="", layer=0).stream()
        rows = [torch.from_numpy(self.law.draw((values.shape[-1],), rng)) for _ in values.flatten(0, -2)]
        return torch.stack(rows).reshape(values.shape) if rows else torch.zeros(values.shape)


@dataclass(frozen=True, kw_only=True)
class Broadcast(Noise):
    """Draws one value per vector, and adds it to every channel."""

    def unit_noise(self, values: Tensor, site: Site) -> Tensor:
        return super().unit_noise(values[..., :1], site)


@dataclass(frozen=True, kw_only=True)
class WeakQuarter(Noise):
    """Gives the first quarter of the vectors, or with `channels` of those, a tenth of the scale."""

    channels: bool = False

    def unit_noise(self, values: Tensor, site: Site) -> Tensor:
        noise = super().unit_noise(values, site)
        weak = noise.mT if self.channels else noise
        weak[: len(weak) // 4] *= 0.1
        return noise


@dataclass(frozen=True, kw_only=True)
class RepeatedOnce(Noise):
    """Gives the last tenth of the first layer's vectors the noise of its first tenth."""

    def unit_noise(self, values: Tensor, site: Site) -> Tensor:
        noise = super().unit_noise(values, site)
        count = len(values) // 10 if site.layer == 0 else 0
        noise[len(noise) - count :] = noise[:count].clone()
        return noise


@dataclass(frozen=True, kw_only=True)
class Rectified(Noise):
    """Applies a ReLU after the noise."""

    def apply(self, values: Tensor, site: Site) -> Tensor:
        return super().apply(values, site).relu()


# What these add to a vector, if anything, is drawn alike and afresh for every value.
INDEPENDENT = NoNoise, Noise, WrongScale, WrongFamily, Truncated, SkippedClip, SkippedLayer, PartialCoverage
