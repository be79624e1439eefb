"""Sharpening a decoder's picture: its pixels are changed until the encoder gives the intercepted message."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.learning import descend
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.sender import CommonGrid
from bodhi_exp.attacks.pixels.gradients import WhiteBox
from bodhi_exp.core.geometry import Grid, resized
from bodhi_exp.core.linear import LinearMap, moments
from bodhi_exp.core.progress import batches, track

_RATE, _LEVELS, _MOST_ROWS = 0.05, 6, 20_000
_SMOOTHNESS, _COLOUR_SMOOTHNESS, _ANCHOR = (1.3, 0.3), 2.5, 0.3  # the first at the start, and at the end
_NOISE_PRIOR = 4.0  # how much more the priors weigh where the message is all noise
_UNHURRIED = 40  # with fewer steps than this, each is longer, and the priors weigh more to match
_RARE, _RARE_WEIGHT = 0.01, 3.0  # a share of the rows, and a multiple of the usual channel's weight
_LEAST_EXPLAINED, _CLEAR_GAIN = 0.05, 0.15
# From brightness and two differences of colour to RGB. Photographs vary most in brightness.
_COLOURS = torch.tensor([[1, 0.37, 0.21], [1, 0, -0.42], [1, -0.37, 0.21]])


def _on_cells(message: Received, grid: Grid) -> tuple[Tensor, Tensor]:
    """Return a row for each cell of a grid, shape (cells, width), and which of them are known, shape (cells,)."""
    if message.cells is None:
        message = Received(message.values.mean(dim=0, keepdim=True), torch.zeros(1, dtype=torch.long), (1, 1))
    if message.grid != grid:
        message = message.pooled(grid) if grid < message.grid else message.on(grid)
    return message.by_cell(message.values.new_zeros(message.values.shape[1])).float(), message.mask > 0


class _Layout:
    """Arranges a batch of the encoder's tokens as the attacker's messages are, in one differentiable step.

    It learns how by sending the tokens' own numbers the messages' way: to the `common` grid, and then to `target`.
    """

    def __init__(self, own: Grid, common: CommonGrid, target: Grid, device: torch.device) -> None:
        numbers = torch.arange(own[0] * own[1])
        moved = common.move(Received(numbers[:, None].float(), numbers, own))
        self._cells, (cells, self._folded) = len(numbers), moved.values.shape
        sources = moved.values.flatten().long()
        self._sources = None if sources.equal(numbers) else sources.to(device)
        self._mixing = None
        if moved.grid != target:
            self._mixing = _on_cells(replace(moved, values=torch.eye(cells)), target)[0].to(device)

    def reordered(self, weights: Tensor) -> Tensor:
        """Return a map of messages' rows for ours. A folded row runs by channel there, and here by token."""
        return torch.unflatten(weights, 0, (-1, self._folded)).transpose(0, 1).flatten(0, 1)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return rows of shape (n, cells, width) for tokens of shape (n, tokens, token width)."""
        rows = tokens if tokens.shape[1] == self._cells else tokens[:, -self._cells :]
        if self._sources is not None:
            rows = rows.index_select(1, self._sources)
        rows = rows.reshape(len(rows), -1, self._folded * rows.shape[2])
        return rows if self._mixing is None else self._mixing @ rows


def _is_rare(rows: Tensor) -> Tensor:
    """Mark the channels that have one and the same value in nearly all rows."""
    return (rows != rows.median(dim=0).values).float().mean(dim=0) < _RARE


@dataclass(frozen=True)
class _SharedSpace:
    """Maps the encoder's tokens and a message to one space, in which they agree up to the defence's noise.

    Args:
        of_tokens, of_message: The two maps' matrices. `offset` goes with the first.
        unexplained: The share of the messages' variance there that the tokens do not explain.
    """

    of_tokens: Tensor
    offset: Tensor
    of_message: Tensor
    unexplained: float

    @classmethod
    def fit(cls, tokens: Tensor, messages: Tensor) -> "_SharedSpace":
        """Fit on pairs of rows, shapes (n, width) and (n, message width). It stands in for any defence."""
        weight, bias = torch.eye(tokens.shape[1]), torch.zeros(tokens.shape[1])
        if not tokens.equal(messages):
            layer = LinearMap.fit(tokens, messages, torch.arange(len(tokens)) < len(tokens) // 5).as_layer()
            weight, bias = layer.weight.T, layer.bias
        mean, spread = moments(messages)
        # A channel that is nearly always off has next to no spread, and would outweigh all others once it is on.
        spread = torch.where(_is_rare(messages), spread.clamp(min=spread.median() / _RARE_WEIGHT), spread)
        effects = (weight / spread).norm(dim=1)
        shares = torch.where(
            _is_rare(tokens), _RARE_WEIGHT * effects.median() / effects.clamp(min=1e-30), 1
        ).clamp(max=1)
        bias = bias + ((1 - shares) * tokens.mean(dim=0)) @ weight
        weight = shares[:, None] * weight
        standard, noise = (messages - mean) / spread, (messages - tokens @ weight - bias) / spread
        # Half-way to white, as weak directions hold the fine detail, but less so where they hold noise.
        variances, axes = torch.linalg.eigh(standard.T @ standard / len(standard))
        whitening = (
            axes / (0.1 * (variances.clamp(min=0) + 0.02).sqrt() + (noise @ axes).square().mean(dim=0)).sqrt()
        )
        whitening = whitening / (standard @ whitening).square().mean().sqrt().clamp(min=1e-6)
        unexplained = float((noise @ whitening).square().mean()) if standard.any() else 1.0
        whitening = whitening / spread[:, None]
        return cls(weight @ whitening, bias @ whitening, whitening, unexplained)


def _priors(pictures: Tensor, start: Tensor, done: float) -> Tensor:
    """Return how unlike a photograph each picture is, and how far its broad colours are from the decoder's."""
    down, across = pictures.diff(dim=2)[..., 1:], pictures.diff(dim=3)[:, :, 1:]
    edges = ((down.square() + across.square()).mean(dim=1) + 1e-5).sqrt().mean(dim=(1, 2))
    coloured = sum((one - one.mean(dim=1, keepdim=True)).abs().mean(dim=(1, 2, 3)) for one in (down, across))
    drift = functional.adaptive_avg_pool2d(pictures - start, 14).square().mean(dim=(1, 2, 3))
    smoothness = _SMOOTHNESS[0] + done * (_SMOOTHNESS[1] - _SMOOTHNESS[0])
    return smoothness * edges + _COLOUR_SMOOTHNESS * coloured + _ANCHOR * (drift + 1e-6).sqrt()


class _Pyramid:
    """Pictures as a start plus changes at several resolutions, so that broad ones are as easy to make as fine ones."""

    def __init__(self, start: Tensor) -> None:
        self._start = start.clamp(0.02, 0.98).logit()
        sizes = [[max(1, side >> level) for side in start.shape[2:]] for level in reversed(range(_LEVELS))]
        self.levels = [start.new_zeros(len(start), 3, *size).requires_grad_() for size in sizes]

    def pictures(self) -> Tensor:
        change = self.levels[0]
        for level in self.levels[1:]:
            change = functional.interpolate(change, level.shape[2:], mode="bilinear") + level
        return (self._start + torch.einsum("ij,njhw->nihw", _COLOURS.to(change), change)).sigmoid()


class PixelOptimiser:
    """Finds pictures whose features match messages, behind a defence too.

    Args:
        own: The attacker's own messages.
        bare: The same without the mechanism and the codec, on `grid`.

    Attributes:
        improving: Whether the match was still improving when it stopped.
    """

    def __init__(
        self, encoder: WhiteBox, grid: CommonGrid, own: Sequence[Received], bare: Sequence[Received]
    ) -> None:
        self._encoder, self.improving = encoder, False
        self._grid = (1, 1) if any(one.cells is None for one in own) else own[0].grid
        tokens, messages = [], []
        for message, clean in zip(own[: max(8, _MOST_ROWS // len(own[0].values))], bare, strict=False):
            (sent, is_sent), (rows, is_known) = _on_cells(message, self._grid), _on_cells(clean, self._grid)
            tokens.append(rows[is_sent & is_known])
            messages.append(sent[is_sent & is_known])
        self._space = _SharedSpace.fit(torch.cat(tokens), torch.cat(messages))
        self._layout = _Layout(encoder.grid, grid, self._grid, encoder.device)

    @property
    def has_signal(self) -> bool:
        """Whether the messages follow the tokens closely enough to be matched."""
        return self._space.unexplained < 1 - _LEAST_EXPLAINED

    @torch.enable_grad()
    def _optimised(
        self, start: Tensor, messages: Sequence[Received], steps: Iterator[int], count: int
    ) -> Tensor:
        space, device = self._space, self._encoder.device
        start, of_tokens = start.to(device), self._layout.reordered(space.of_tokens).to(device)
        pyramid = _Pyramid(start)
        targets, is_sent = map(
            torch.stack, zip(*(_on_cells(one, self._grid) for one in messages), strict=True)
        )
        targets = (targets @ space.of_message - space.offset).to(device)
        weights = (is_sent / is_sent.sum(dim=1, keepdim=True).clamp(min=1) / targets.shape[2]).to(device)
        pace = min(max(1, _UNHURRIED / count), 3)
        prior_weight = max(pace, 1 + _NOISE_PRIOR * space.unexplained)
        optimiser = torch.optim.Adam(pyramid.levels, pace * _RATE, betas=(0.9, 0.99), eps=1e-12, fused=True)
        errors = []
        for step in descend([optimiser], steps, count, warm_up=5):
            pictures = pyramid.pictures()
            rows = self._layout(self._encoder(pictures, step / count))
            squares = functional.mse_loss(rows @ of_tokens, targets, reduction="none").sum(dim=2)
            error = ((squares * weights).sum(dim=1) + 1e-12).sqrt()
            priors = prior_weight * _priors(pictures, start, step / count)
            gradients = self._encoder.gradients((error + priors).sum(), pyramid.levels)
            for level, gradient in zip(pyramid.levels, gradients, strict=True):
                level.grad = gradient.contiguous()  # the fused step ignores strides
            errors.append(error.detach().mean())  # as a tensor, so that a GPU is not waited for
        self.improving |= bool(errors[-1] < (1 - _CLEAR_GAIN) * errors[count * 3 // 4])
        return pyramid.pictures().detach().cpu()

    def __call__(self, starts: Sequence[Tensor], messages: Sequence[Received], steps: int) -> list[Tensor]:
        """Return a picture for each message, from the decoder's, each of shape (3, rows, columns)."""
        groups = list(batches(range(len(messages)), self._encoder.batch_size))
        progress = track(list(range(steps)) * len(groups), "Optimising the pixels", steps * len(groups))
        pictures: list[Tensor] = []
        for group in groups:
            start = resized(torch.stack([starts[number] for number in group]), self._encoder.size)
            pictures += self._optimised(
                start, [messages[number] for number in group], islice(progress, steps), steps
            )
        return pictures
