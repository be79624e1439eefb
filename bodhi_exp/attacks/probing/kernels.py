"""The ways to turn messages into a classifier's kernel, of shape (all messages, public ones). The public come first."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bodhi_exp.attacks.messages.descriptions import invariants
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import MOSTLY, WHOLLY, Restorer
from bodhi_exp.core.linear import moments
from bodhi_exp.core.spill import Spill

_BLOCK_VALUES = 16_000_000  # of whole messages, at a time


def linear_kernel(vectors: Sequence[Tensor], public: int) -> Tensor:
    """Return the mean products of standardised vectors with the first `public` of them."""
    rows = torch.stack(list(vectors))
    mean, spread = moments(rows[:public].double())
    standard = ((rows - mean) / spread).float().nan_to_num().clamp(-10, 10)
    return (standard @ standard[:public].T).double() / rows.shape[1]


def _whole_kernel(messages: Sequence[Received], public: int) -> Tensor:
    """Return the linear kernel of messages of one shape. It is summed over blocks of rows, which wait on disk."""
    rows, width = messages[0].values.shape
    step, spill = max(1, _BLOCK_VALUES // (width * len(messages))), Spill()
    if step >= rows:
        return linear_kernel([one.values.flatten() for one in messages], public)
    parts = [[spill.keep({"part": part.flatten()}) for part in one.values.split(step)] for one in messages]
    total = torch.zeros(len(messages), public, dtype=torch.float64)
    for block in zip(*parts, strict=True):
        vectors = [read()["part"] for read in block]
        total += len(vectors[0]) * linear_kernel(vectors, public)
    return total / (rows * width)


def linear_kernels(messages: Sequence[Received], public: int) -> Iterator[Tensor]:
    """Yield the kernels of a linear probe: on the mean token, and on the whole message if all have one shape."""
    means, shapes = zip(*((one.values.mean(dim=0), one.values.shape) for one in messages), strict=True)
    yield linear_kernel(means, public)
    if len(set(shapes)) == 1 and shapes[0][0] > 1:
        yield _whole_kernel(messages, public)


def _pooled(values: Tensor) -> Tensor:
    return torch.cat([values.mean(dim=0), values.amax(dim=0)])


def from_masks(messages: Sequence[Received], public: int) -> Iterator[Tensor]:
    """Yield kernels of shape (all, public) from the kept cells alone and, if those differ, the grids."""
    yield linear_kernel([torch.cat([one.kept, torch.tensor([len(one.values)])]) for one in messages], public)
    grids = [one.own_grid or one.grid for one in messages]
    if len(set(grids)) > 1:
        sides = torch.tensor(grids).log()
        yield torch.exp(-4 * torch.cdist(sides, sides[:public]).double())


def from_messages(messages: Sequence[Received], public: int, restorer: Restorer | None) -> Iterator[Tensor]:
    """Yield all of the attribute attack's kernels."""
    yield from linear_kernels(messages, public)
    yield linear_kernel([_pooled(one.values) for one in messages], public)
    yield from from_masks(messages, public)
    texts = [one.text.mean(dim=0) for one in messages if one.text is not None]
    if len(texts) == len(messages):
        words = linear_kernel(texts, public)
        yield words
        yield (words + next(linear_kernels(messages, public))) / 2
    if restorer and restorer.share >= MOSTLY:
        yield linear_kernel([_pooled(restorer.restored(one).values) for one in messages], public)
    if restorer and restorer.share < WHOLLY:
        for describe in invariants(one.values for one in messages[:public]):
            yield linear_kernel([_pooled(describe(one.values)) for one in messages], public)


def from_questions(questions: Sequence[str], public: int) -> Iterator[Tensor]:
    """Yield the baseline's kernel, shape (all, public), from the TF-IDF of the questions' words alone."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectoriser = TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2)).fit(questions[:public])
    words = vectoriser.transform(questions)
    yield torch.from_numpy((words @ words[:public].T).toarray())
