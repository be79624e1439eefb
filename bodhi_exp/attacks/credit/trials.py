"""Running a user's defence with its draws held fixed and its input varied, and the other way round."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from bodhi_exp.core.linear import moments
from bodhi_exp.core.streams import stream
from bodhi_exp.mechanisms.base import Site

# From features of shape (n, width) to what is sent. It draws from the site's generators, which decide its noise.
DefenceFunction = Callable[[Tensor, Site], Tensor]

_FEWEST_GAPS = 8
_NUDGE = 0.1  # of the features' spread: enough to change their low bits, and not what they show


class Unproven(Exception):
    """The defence could not be shown to destroy information. The message is the reason, for a report."""


@dataclass(frozen=True)
class Trial:
    """A defence's messages for two images under each of two draws, in float64.

    Args:
        features: The two images', shape (2, n, width).
        sites: The two draws'. The first is the one that the first image was really sent with.
        messages: By image and then by draw, shape (2, 2, rows, channels).
        nudged: The message for a slightly changed first image, under the second draw.
    """

    features: Tensor
    sites: tuple[Site, Site]
    messages: Tensor
    nudged: Tensor

    @property
    def noise_change(self) -> Tensor:
        """What the other draw changes in the first image's message, shape (rows, channels)."""
        return self.messages[0, 0] - self.messages[0, 1]

    @property
    def signal_change(self) -> Tensor:
        """What the other image changes under each draw, shape (2, rows, channels)."""
        return self.messages[0] - self.messages[1]


class Trials(list[Trial]):
    """Several images' trials, and how finely their messages are held."""

    def __init__(self, trials: Iterable[Trial], *, are_integers: bool) -> None:
        super().__init__(trials)
        self.are_integers = are_integers

    @cached_property
    def features(self) -> Tensor:
        """Each trial's first image, shape (all rows, width)."""
        return torch.cat([trial.features[0] for trial in self])

    @cached_property
    def messages(self) -> Tensor:
        """The messages that were really sent, shape (all rows, channels)."""
        return torch.cat([trial.messages[0, 0] for trial in self])

    @cached_property
    def precision(self) -> torch.dtype:
        """The coarsest type of float that holds the messages exactly."""
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            if all(trial.messages.to(dtype).double().equal(trial.messages) for trial in self):
                return torch.float32 if self.are_integers else dtype
        return torch.float64

    @cached_property
    def grid(self) -> float:
        """The step of any even grid that the values were rounded to: their least gap, if that is common."""
        gaps = torch.cat([trial.messages.flatten() for trial in self[:4]]).unique().diff()
        if len(gaps) and (gaps < 1.01 * gaps.min()).sum() >= _FEWEST_GAPS:
            return float(gaps.min())
        return 1.0 if self.are_integers else 0.0

    def step(self, sizes: Tensor) -> Tensor:
        """Return the widest gap between the values that a message can hold, at these magnitudes."""
        return (torch.finfo(self.precision).eps * sizes.abs()).clamp(min=self.grid)


def exactly(message: Tensor) -> Tensor:
    """Return a message in float64 on the CPU, as MPS has no such type."""
    wide = message.cpu().double()
    if not message.is_floating_point() and wide.abs().max() >= 2**53:
        raise Unproven("the defence sends integers that are too large to be checked")
    return wide


def normal_like(features: Tensor, label: str) -> Tensor:
    """Return seeded standard normal values in the features' shape, as float64 on the CPU."""
    return torch.from_numpy(stream(0, "credit", label).standard_normal(features.shape))


def run_trials(defence: DefenceFunction, inputs: Sequence[tuple[Tensor, Site]]) -> Trials:
    """Send each image's features and the next image's, under the first's own draw and under another."""
    spread = moments(torch.cat([exactly(features) for features, _ in inputs]))[1]
    trials = []
    for number, (features, site) in enumerate(inputs):
        following = inputs[(number + 1) % len(inputs)][0]
        other = following[torch.arange(len(features)) % len(following)]  # images may differ in their size
        nudged = (exactly(features) + _NUDGE * spread * normal_like(features, site.sample)).to(features)
        again = replace(site, sample=f"{site.sample} again")
        cases = [(features, site), (features, again), (other, site), (other, again), (nudged, again)]
        sent = [defence(*case) for case in cases]
        if not exactly(defence(features, site)).equal(exactly(sent[0])):
            raise Unproven(
                "the defence has a generator or a state of its own, so its noise cannot be checked (draw from the "
                "global generator of torch or NumPy, as torch.randn_like does)"
            )
        if len({message.shape for message in sent}) > 1:
            raise Unproven("the size of the defence's message depends on its draws or on the image")
        messages = torch.stack([exactly(message) for message in sent])
        both = torch.stack([exactly(features), exactly(other)])
        trials.append(Trial(both, (site, again), messages[:4].unflatten(0, (2, 2)), messages[4]))
    return Trials(trials, are_integers=not sent[0].is_floating_point())
