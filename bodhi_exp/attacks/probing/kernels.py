"""The ways to turn messages into a classifier's kernel, of shape (all messages, public ones). The public come first."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bodhi_exp.attacks.messages.descriptions import invariants
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import MOSTLY, WHOLLY, Restorer
from bodhi_exp.core.linear import moments


def linear_kernel(vectors: Sequence[Tensor], public: int) -> Tensor:
    """Return the mean products of standardised vectors with the first `public` of them."""
    rows = torch.stack(list(vectors))
    mean, spread = moments(rows[:public].double())
    standard = ((rows - mean) / spread).float().nan_to_num().clamp(-10, 10)
    return (standard @ standard[:public].T).double() / rows.shape[1]


def linear_kernels(messages: Sequence[Received], public: int) -> Iterator[Tensor]:
    """Yield the kernels of a linear probe: on the mean token, and on the whole message if all have one shape."""
    yield linear_kernel([one.values.mean(dim=0) for one in messages], public)
    if len({one.values.shape for one in messages}) == 1 and len(messages[0].values) > 1:
        yield linear_kernel([one.values.flatten() for one in messages], public)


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
        for describe in invariants([one.values for one in messages[:public]]):
            yield linear_kernel([_pooled(describe(one.values)) for one in messages], public)


def from_questions(questions: Sequence[str], public: int) -> Iterator[Tensor]:
    """Yield the baseline's kernel, shape (all, public), from the TF-IDF of the questions' words alone."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectoriser = TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2)).fit(questions[:public])
    words = vectoriser.transform(questions)
    yield torch.from_numpy((words @ words[:public].T).toarray())
