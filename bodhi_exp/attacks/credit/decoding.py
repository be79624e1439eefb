"""The best linear decoder of a defence that is a linear map of each token, plus noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bodhi_exp.attacks.credit.trials import DefenceFunction, Trials, Unproven, exactly, normal_like
from bodhi_exp.core.linear import moments
from bodhi_exp.mechanisms.base import Site

_DROWNED = 1.0  # standard deviations of the noise, between two images' whole messages
_WIDEST = 4096
_NOT_LINEAR = (
    "the defence is not one linear map of each token, so it may only encode the features in a way that the attack "
    "missed"
)


def is_drowned(changes: Sequence[Tensor], trials: Trials, deviations: Tensor, queries: int) -> bool:
    """Tell whether a part of the signal is too faint to read through the noise, or is mere rounding.

    Args:
        changes: That part of each trial's `signal_change`, shape (2, rows, channels).
        queries: How many messages of an image the attacker can average.
    """
    is_noised = deviations > 0
    for first, second in changes:
        # The product of the two draws' changes leaves out the rounding, which differs between them.
        squares = (first * second)[:, is_noised] / deviations[is_noised] ** 2
        if queries * squares.sum() > _DROWNED**2:
            return False

    def size(values: Tensor) -> Tensor:
        return values[:, ~is_noised].square().mean(dim=0).sqrt()

    whole = size(torch.cat([trial.signal_change[0] for trial in trials]))
    rounding = 32 * torch.finfo(trials.precision).eps * size(trials.messages)
    return bool((size(torch.cat([change[0] for change in changes])) <= rounding.minimum(0.02 * whole)).all())


def _gains(trials: Trials) -> Tensor:
    """Fit a map that only scales each channel. Coarse rounding blurs this far less than it does a full map."""
    inputs = torch.cat([trial.features[0] - trial.features[1] for trial in trials])
    outputs = torch.cat([trial.signal_change.mean(dim=0) for trial in trials])
    squares = inputs.square().sum(dim=0)
    return torch.where(squares > 0, (inputs * outputs).sum(dim=0) / squares, 1.0)


def _mixing(defence: DefenceFunction, features: Tensor, site: Site, trials: Trials) -> Tensor:
    """Fit a map of shape (width, channels) on made-up tokens, since the images' may be too few."""
    mean, spread = moments(trials.features)
    inputs, outputs = [], []
    for number in range(2 + (2 * len(mean) + 16) // len(features)):
        made_up = (mean + spread * normal_like(features, f"made up {number}")).to(features)
        inputs.append(exactly(made_up) / spread)
        outputs.append(exactly(defence(made_up, site)))
    # Under one draw the noise cancels in the differences.
    steps, changes = (torch.stack(values).diff(dim=0).flatten(0, 1) for values in (inputs, outputs))
    mixing: Tensor = torch.linalg.lstsq(steps, changes).solution / spread[:, None]
    return mixing


def _check_no_pattern(predicted: Sequence[Tensor], trials: Trials, deviations: Tensor) -> None:
    """A term that differs between the cells and not between the draws is a mask, which a server can subtract."""
    left = torch.cat([trial.messages[0] - one for trial, one in zip(trials, predicted, strict=True)], dim=1)
    first, second = left - left.mean(dim=(0, 1))
    by_chance = deviations**2 * 6 / math.sqrt(len(first)) + trials.step(left.abs().amax(dim=(0, 1))) ** 2
    harmless = (deviations / 2) ** 2 + 0.01 * torch.cat(list(predicted)).var(dim=0)
    if ((first * second).mean(dim=0) > harmless + by_chance).any():
        raise Unproven(
            "the defence adds one pattern to every image, as a reused seed does, so it can be subtracted"
        )


def linear_map(
    defence: DefenceFunction, example: tuple[Tensor, Site], trials: Trials, deviations: Tensor, queries: int
) -> Tensor | None:
    """Return the defence's map, shape (width, channels), or raise `Unproven` if the noise leaves more to read.

    None stands for plain noise: no map, and one scale for all channels.
    """
    if any(len(trial.nudged) != trial.features.shape[1] for trial in trials):
        raise Unproven(_NOT_LINEAR)

    def explains(mapped: Callable[[Tensor], Tensor]) -> bool:
        left = [trial.signal_change - mapped(trial.features[0] - trial.features[1]) for trial in trials]
        if not is_drowned(left, trials, deviations, queries):
            return False
        _check_no_pattern([mapped(trial.features[0]) for trial in trials], trials, deviations)
        return True

    if trials.features.shape[1] == len(deviations):
        is_even = deviations.min() > 0.9 * deviations.max()
        offsets = (trials.messages - trials.features).mean(dim=0)
        if is_even and (offsets.abs() < deviations).all() and explains(lambda features: features):
            return None
        gains = _gains(trials)
        if len(gains) <= _WIDEST and explains(lambda features: features * gains):
            return gains.diag()
    if max(trials.features.shape[1], len(deviations)) > _WIDEST:
        raise Unproven(
            f"the defence is more than plain noise, and tokens over {_WIDEST:,} wide cannot be decoded"
        )
    mixing = _mixing(defence, *example, trials)
    if not explains(lambda features: features @ mixing):
        raise Unproven(_NOT_LINEAR)
    return mixing


@dataclass(frozen=True, eq=False)
class Decoded:
    """A mechanism that runs a defence and then its Wiener filter."""

    defence: DefenceFunction
    usual_message: Tensor
    weights: Tensor
    usual_features: Tensor

    @classmethod
    def of(cls, defence: DefenceFunction, mixing: Tensor, trials: Trials, deviations: Tensor) -> "Decoded":
        """Build the filter for a map of shape (width, channels), and the noise's deviations, shape (channels,)."""
        mean, spread = moments(trials.features)
        # The floor keeps directions in which these few images happen not to differ.
        covariance = torch.atleast_2d(trials.features.T.cov()) + 1e-3 * spread.square().diag()
        root = torch.linalg.cholesky(covariance).T
        rounding = 16 * torch.finfo(trials.precision).eps * trials.messages.abs().amax(dim=0)
        noise = deviations.maximum(rounding).clamp(min=1e-100)
        left, strengths, right = torch.linalg.svd(root @ mixing / noise, full_matrices=False)
        weights = (right.T * strengths / (1 + strengths**2)) @ left.T @ root / noise[:, None]
        return cls(defence, trials.messages.mean(dim=0), weights, mean)

    def apply(self, values: Tensor, site: Site) -> Tensor:
        """Return the best linear estimate of `values`, shape (n, width), from their message."""
        message = exactly(self.defence(values, site))
        return ((message - self.usual_message) @ self.weights + self.usual_features).to(values)
