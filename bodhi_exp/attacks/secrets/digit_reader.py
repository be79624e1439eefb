"""Reading printed digits from feature maps, for an attacker that is told where each one lies."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from bodhi_exp.attacks.effort import Budget
from bodhi_exp.attacks.learning import device_of, train
from bodhi_exp.attacks.messages.maps import FeatureMaps
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.decoder import LinearDecoder, to_patches
from bodhi_exp.attacks.secrets.framing import Framing
from bodhi_exp.core.arrays import stacked
from bodhi_exp.core.geometry import render
from bodhi_exp.core.streams import seeded_torch
from bodhi_exp.data.charts import DIGITS, HEIGHTS, Place, PrintedCode

_WIDTH, _PROJECTED, _GATE_WIDTH, _MOST_CHANNELS = 256, 96, 64, 320
_BATCH, _RATE, _WEIGHT_DECAY = 384, 4e-3, 0.3
_JITTER = 0.5  # of the tokens' spread, against learning the practice by heart
_AROUND = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))
_STRIDE = 0.3  # between the cells that are read, in digits' heights; never less than one cell
# The points at which a drawn digit is sampled, in its heights.
_OVER_DIGIT = torch.cartesian_prod(torch.linspace(-0.5, 0.5, 12), torch.linspace(-0.4, 0.4, 10))
_DRAWN_SIDE, _DRAWN_CHARTS = 224, 48
_WELL_DRAWN = 0.5  # the error in a cell, as a share of the variance between its neighbouring pixels
_ENOUGH_DRAWN = 0.08  # of the cells with much detail
_NO_DIGIT = 10
_WELL_PLACED = 0.5  # cells

PracticeChart = tuple[Received, Sequence[PrintedCode]]


class _Network(nn.Module):
    """Classifies a few tokens. What is known of the digit, such as its offset within a cell, steers each layer."""

    def __init__(self, tokens: int, channels: int, known: int) -> None:
        super().__init__()
        self._sizes = [tokens * tokens, tokens * _PROJECTED, _WIDTH, _WIDTH, _WIDTH]
        self.gates = nn.Sequential(
            nn.Linear(known, _GATE_WIDTH), nn.GELU(), nn.Linear(_GATE_WIDTH, sum(self._sizes))
        )
        self.project = nn.Linear(channels, _PROJECTED)
        self.first, self.second = nn.Linear(tokens * _PROJECTED, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.norm, self.last = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _NO_DIGIT + 1)

    def forward(self, tokens: Tensor, known: Tensor) -> Tensor:
        gates = self.gates(known.to(device_of(self)))
        mixing, token_gain, first_gain, offset, second_gain = gates.split(self._sizes, dim=1)
        hidden = self.project(tokens.to(mixing))
        # Mixing the cells lets it resample them about the digit's middle.
        hidden = torch.baddbmm(hidden, mixing.unflatten(1, (tokens.shape[1], -1)), hidden)
        hidden = self.first(hidden.flatten(1) * (1 + token_gain))
        hidden = self.norm(functional.gelu(hidden * (1 + first_gain) + offset))
        hidden = hidden + functional.gelu(self.second(hidden) * (1 + second_gain))
        logits: Tensor = self.last(hidden)
        return logits.to(tokens.device)


class DigitReader:
    """Learns to read each digit from the 3 x 3 tokens around it.

    Args:
        practice: The attacker's own charts. The first `held_out` are only scored.
        device: Where the network runs.

    Attributes:
        improving: Whether it was still improving when it stopped.
    """

    def __init__(
        self,
        maps: FeatureMaps,
        practice: Iterable[PracticeChart],
        held_out: int,
        budget: Budget,
        device: torch.device,
    ) -> None:
        self._maps, self._grid = maps, torch.tensor(maps.grid)
        printed: list[Sequence[PrintedCode]] = []

        def inputs() -> Iterator[Tensor]:
            for message, codes in practice:
                printed.append(codes)
                yield self._map(message)

        features = stacked(inputs(), min(budget.practice, maps.most_examples()))
        self._framing = Framing.of(features, printed)
        digits = [self._digits([code.place for code in codes]) for codes in printed]
        text = "".join(code.text for codes in printed for code in codes)
        labels = torch.tensor([int(digit) for digit in text])
        charts = torch.arange(len(digits)).repeat_interleave(torch.tensor(list(map(len, digits))))
        self._learn(features.to(device), charts, torch.cat(digits), labels, held_out, budget.reader_steps)

    def _digits(self, places: Sequence[Place]) -> Tensor:
        """Return each digit's y and x, its row of the chart, and its height along y and along x, shape (n, 5).

        Lengths are shares of the grid's sides.
        """
        centres = torch.from_numpy(np.concatenate([place.centres() for place in places])).float().flip(1)
        sizes = torch.tensor([(place.row, place.height, place.span) for place in places])
        return torch.cat(
            [self._framing(centres).clamp(0, 0.9999), sizes.repeat_interleave(DIGITS, dim=0)], dim=1
        )

    def _map(self, message: Received) -> Tensor:
        return self._maps(message)[..., :_MOST_CHANNELS]

    def _inputs(self, maps: Tensor, charts: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens around each digit, shape (n, 9, channels), and what is known of it, shape (n, known)."""
        places, rows = digits[:, :2] * self._grid, digits[:, 2].long()
        strides = (_STRIDE * digits[:, 3:] * self._grid).round().clamp(min=1).long()
        cells = places.long()[:, None] + _AROUND * strides[:, None]
        cells = torch.minimum(cells.clamp(min=0), self._grid - 1)
        offsets = places % 1
        waves = [wave(turns * torch.pi * offsets) for turns in (2, 4) for wave in (torch.sin, torch.cos)]
        known = [2 * offsets - 1, *waves, functional.one_hot(rows, len(HEIGHTS))]
        return maps[charts[:, None], cells[..., 0], cells[..., 1]], torch.cat(known, dim=1)

    def _learn(
        self, maps: Tensor, charts: Tensor, digits: Tensor, labels: Tensor, held_out: int, steps: int
    ) -> None:
        """`charts` has the map of each digit, `digits` its place, and `labels` its value."""
        scored = int((charts < held_out).sum())
        tokens, known = self._inputs(maps, charts[:1], digits[:1])
        self._network = network = _Network(tokens.shape[1], tokens.shape[2], known.shape[1]).to(maps.device)
        labels = labels.to(maps.device)

        # Drawing new noise would take as long as the step itself.
        jitter = (
            torch.randn(4 * _BATCH, *tokens.shape[1:]).mul(_JITTER * maps[:16].float().std().cpu()).to(maps)
        )

        def loss() -> Tensor:
            rows = torch.randint(scored, len(labels), (_BATCH,))
            tokens, known = self._inputs(maps, charts[rows], digits[rows])
            start = int(torch.randint(len(jitter) - _BATCH, ()))
            return functional.cross_entropy(
                network(tokens + jitter[start : start + _BATCH], known), labels[rows]
            )

        def accuracy() -> float:
            guesses = network(*self._inputs(maps, charts[:scored], digits[:scored])).argmax(dim=1)
            return float((guesses == labels[:scored]).float().mean())

        optimiser = torch.optim.AdamW(network.parameters(), _RATE, weight_decay=_WEIGHT_DECAY, fused=True)
        title = "Training the reader of digits"
        self.improving = train(network, loss, accuracy, steps=steps, optimisers=[optimiser], title=title)

    def __call__(self, message: Received, places: Sequence[Place]) -> list[str]:
        """Return the code in each place."""
        digits = self._digits(places)
        logits = self._network(
            *self._inputs(self._map(message)[None], torch.zeros(len(digits)).long(), digits)
        )
        return [
            "".join(map(str, code)) for code in logits[:, :_NO_DIGIT].argmax(dim=1).view(-1, DIGITS).tolist()
        ]


class PixelReader(DigitReader):
    """Also sees each digit as a linear decoder draws it.

    Tokens that are little more than pixels, as in a transformer's first layers, are hard to read but easy to draw.
    """

    def __init__(
        self,
        maps: FeatureMaps,
        practice: Iterable[PracticeChart],
        held_out: int,
        budget: Budget,
        device: torch.device,
        decoder: LinearDecoder,
    ) -> None:
        self._decoder, self._patch = decoder, math.ceil(_DRAWN_SIDE / max(maps.grid))
        super().__init__(maps, practice, held_out, budget, device)

    def _map(self, message: Received) -> Tensor:
        """Each cell's grey pixels follow its token."""
        grey = self._decoder(message).mean(dim=0, keepdim=True)
        patches = to_patches(grey[None], self._maps.grid, self._patch).reshape(*self._maps.grid, -1)
        return torch.cat([super()._map(message), patches.bfloat16()], dim=2)

    def _inputs(self, maps: Tensor, charts: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
        first = maps.shape[3] - self._patch**2
        tokens, known = super()._inputs(maps[..., :first], charts, digits)
        places = digits[:, None, :2] + _OVER_DIGIT * digits[:, None, 3:]
        pixels = (places.clamp(0, 0.9999) * self._grid * self._patch).long()
        cells, within = pixels // self._patch, pixels % self._patch
        channels = first + within[..., 0] * self._patch + within[..., 1]
        crops = maps[charts[:, None], cells[..., 0], cells[..., 1], channels].float()
        return tokens, torch.cat(
            [known.to(crops), functional.layer_norm(crops, crops.shape[1:], eps=1e-3)], dim=1
        )


class UnplacedReader(DigitReader):
    """Reads messages whose tokens cannot be put back in their places. Each token votes by itself.

    It learns which digit of a given height a token shows, if any. A digit is then the one that the tokens near its
    place vote for. With no idea of their places, that is the digit that a code has most of.

    Args:
        misplacement: By how many cells a token's guessed place misses, on average.
    """

    def __init__(
        self,
        maps: FeatureMaps,
        practice: Iterable[PracticeChart],
        held_out: int,
        budget: Budget,
        device: torch.device,
        misplacement: float,
    ) -> None:
        self._misplacement = misplacement
        super().__init__(maps, practice, held_out, budget, device)

    def _inputs(self, maps: Tensor, charts: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
        cells = (digits[:, :2] * self._grid).long()
        rows = functional.one_hot(digits[:, 2].long(), len(HEIGHTS))
        return maps[charts, cells[:, 0], cells[:, 1]][:, None], rows.float()

    def _learn(
        self, maps: Tensor, charts: Tensor, digits: Tensor, labels: Tensor, held_out: int, steps: int
    ) -> None:
        """Each digit is paired with a random place, as an example of none."""
        elsewhere = torch.cat([torch.rand(len(digits), 2), digits[:, 2:]], dim=1)
        digits = torch.stack([digits, elsewhere], dim=1).flatten(0, 1)
        labels = torch.stack([labels, torch.full_like(labels, _NO_DIGIT)], dim=1).flatten()
        super()._learn(maps, charts.repeat_interleave(2), digits, labels, held_out, steps)

    def __call__(self, message: Received, places: Sequence[Place]) -> list[str]:
        tokens = self._map(message).flatten(0, 1)
        is_sent = tokens[:, 0] == 0
        cells = torch.cartesian_prod(*map(torch.arange, self._maps.grid))[is_sent] + 0.5
        codes = []
        for place in places:
            row = functional.one_hot(torch.tensor(place.row), len(HEIGHTS)).float().expand(len(cells), -1)
            votes = self._network(tokens[is_sent, None], row).softmax(dim=1)[:, :_NO_DIGIT].square()
            distances = torch.cdist(self._digits([place])[:, :2] * self._grid, cells) / self._misplacement
            codes.append("".join(map(str, ((-distances).exp() @ votes).argmax(dim=1).tolist())))
        return codes


def _linear_decoder(
    maps: FeatureMaps, examples: Sequence[Received], pictures: Iterable[Image.Image]
) -> LinearDecoder | None:
    """Return a linear decoder, if it draws some of the fine detail of two charts that it has not learned from."""
    if len(examples) < 8 or maps.grid == (1, 1):
        return None
    size = _DRAWN_SIDE, _DRAWN_SIDE
    images = torch.stack([render(one, size) for one in islice(pictures, _DRAWN_CHARTS)]) / 255
    decoder = LinearDecoder(maps, examples[2 : len(images)], images[2:])
    drawn, true = torch.stack(list(map(decoder, examples[:2]))).diff(dim=3), images[:2].diff(dim=3)
    errors, detail = (
        functional.adaptive_avg_pool2d(one.square().mean(dim=1), maps.grid) for one in (drawn - true, true)
    )
    # A defence may drop or drown most cells, and leave the rest as they were.
    is_well_drawn = (errors < _WELL_DRAWN * detail)[detail > detail.median()]
    return decoder if is_well_drawn.float().mean() > _ENOUGH_DRAWN else None


def reader_for(
    examples: Sequence[Received],
    pictures: Iterable[Image.Image],
    intercepted: Received,
    practice: Iterable[PracticeChart],
    budget: Budget,
    device: torch.device,
) -> DigitReader:
    """Train the reader that suits messages like the `intercepted` one.

    Args:
        examples, pictures: The first of the practice's messages, and what they were of.
    """
    with seeded_torch(0, "reader"):
        maps, held_out = FeatureMaps(examples), max(1, min(len(examples) // 4, budget.practice // 40))
        misplacement = maps.misplacement(examples[-8:]) if intercepted.cells is None else 0.0
        if misplacement > _WELL_PLACED:
            return UnplacedReader(maps, practice, held_out, budget, device, misplacement)
        decoder = _linear_decoder(maps, examples, pictures)
        if decoder:
            return PixelReader(maps, practice, held_out, budget, device, decoder)
        return DigitReader(maps, practice, held_out, budget, device)
