"""Showing that all that is random in a message is plain noise, added to each value.

No statistic can tell noise from a cipher's output. But we seed the generators, so we can draw the noise again:
if each value holds one fresh draw of a continuous law and nothing else, there is no lattice, copy or key.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bodhi_exp.attacks.credit.samplers import Sampler, samplers
from bodhi_exp.attacks.credit.trials import Trial, Trials, Unproven

_FEWEST_ROWS = 4
_SLACK = 3  # steps of rounding that a few operations on a value may add up to
_STANDARD_ERRORS, _BIAS_OF_ROUNDING = 5, 0.1


def _redrawn(sampler: Sampler, trial: Trial, *, by_channel: bool) -> Tensor:
    """Return a trial's two draws, shape (2, rows, channels). A map is drawn one channel after another."""
    rows, channels = trial.nudged.shape
    draws = torch.stack([sampler(site, rows * channels) for site in trial.sites])
    return draws.view(2, channels, rows).mT if by_channel else draws.view(2, rows, channels)


def _deviations(
    sampler: Sampler, some: Sequence[Trial], trials: Trials, *, by_channel: bool
) -> Tensor | None:
    """Return each channel's standard deviation if the noise is a multiple of the sampler's draws, or else None."""
    draws = torch.cat([_redrawn(sampler, trial, by_channel=by_channel) for trial in some], dim=1)
    if torch.finfo(draws.dtype).eps > torch.finfo(trials.precision).eps:
        return None  # noise that is coarser than the message leaves the features in the low bits
    drawn = draws[0].double() - draws[1].double()
    found = torch.cat([trial.noise_change for trial in some])
    sizes = torch.cat([trial.messages[0].abs().amax(dim=0) for trial in some])
    weights = (sizes + found.abs().mean(dim=0)).clamp(min=1e-100) ** -2  # large values are rounded coarsely
    scales = (weights * found * drawn).sum(dim=0) / (weights * drawn**2).sum(dim=0).clamp(min=1e-300)
    deviations = scales.abs() * draws.double().std()
    sizes = sizes + 2 * deviations
    is_explained = (found - scales * drawn).abs() <= _SLACK * trials.step(sizes)
    # Rounding must not be all that explains a channel.
    is_clear = ~found.any(dim=0) | (deviations > 2 * trials.step(sizes).median(dim=0).values)
    return deviations if is_explained.all() and is_clear.all() else None


def _check_additive(trials: Trials, deviations: Tensor) -> None:
    for trial in trials:
        sizes = trial.messages.abs().flatten(0, 1).amax(dim=0).maximum(deviations)
        allowed = _SLACK * trials.step(sizes) * (deviations > 0)
        if ((trial.signal_change[0] - trial.signal_change[1]).abs() > allowed).any():
            raise Unproven(
                "the defence's noise depends on the features, and so may carry them (add noise of a fixed scale)"
            )


def _check_low_bits(trials: Trials, deviations: Tensor) -> None:
    """The other checks allow for rounding. So see that an image's last bits do not repeat under other noise."""
    pairs = torch.cat([torch.stack([trial.messages[0, 0], trial.nudged]) for trial in trials], dim=1)
    pairs = pairs[..., deviations > 0].flatten(1)
    leading_bits = torch.ldexp(torch.ones_like(pairs), torch.frexp(pairs).exponent - 1)
    steps = (pairs.abs() / trials.step(leading_bits)).round()
    for place in (1, 2, 4):
        correlation = (steps // place % 2).corrcoef()[0, 1]
        if correlation > _BIAS_OF_ROUNDING + _STANDARD_ERRORS / math.sqrt(pairs.shape[1]):
            raise Unproven("the last bits of the defence's values follow the image")


def _check_edges(trials: Trials, deviations: Tensor, queries: int) -> None:
    """Another image is ruled out once one value lies beyond the noise's edges. That must be expected at most once."""
    is_noised = deviations > 0
    widths = math.sqrt(12) * deviations[is_noised]
    expected = max(float((trial.signal_change[0][:, is_noised].abs() / widths).sum()) for trial in trials)
    if queries * expected > 1:
        raise Unproven("the edges of uniform noise can give an image away (add Gaussian or Laplace noise)")


def _identified(trials: Trials, device: torch.device, queries: int) -> Tensor:
    few = trials[: math.ceil(_FEWEST_ROWS / len(trials[0].nudged))]
    for sampler in samplers(device):
        for by_channel in (True, False):
            if _deviations(sampler, few, trials, by_channel=by_channel) is not None:
                deviations = _deviations(sampler, trials, trials, by_channel=by_channel)
                if deviations is not None:
                    if sampler.is_uniform:
                        _check_edges(trials, deviations, queries)
                    return deviations
    raise Unproven(
        "the defence's randomness is not plain noise, so it may only scramble the features (it must add one "
        "Gaussian or Laplace draw to each value, at a fixed scale for each channel)"
    )


def noise_deviations(trials: Trials, device: torch.device, queries: int) -> Tensor:
    """Return the standard deviation of the noise on each channel, which may be 0, or raise `Unproven`."""
    is_random = any(trial.noise_change.any() for trial in trials)
    deviations = _identified(trials, device, queries) if is_random else torch.zeros_like(trials.messages[0])
    _check_additive(trials, deviations)
    if is_random:
        _check_low_bits(trials, deviations)
    return deviations
