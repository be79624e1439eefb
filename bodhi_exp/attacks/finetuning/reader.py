"""Reading tokens from the activations at a cut: a linear guess, which forward passes then check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.finetuning.regression import RidgeMap, whitening
from bodhi_exp.attacks.finetuning.words import Vocabulary, Wording
from bodhi_exp.core.linear import moments
from bodhi_exp.vlm.layers import run_layers
from bodhi_exp.vlm.sequences import Batch, Prompt, padded_to

_PASSES = 3  # each checks the candidates behind the tokens that the last one chose
_GAP = 15.0  # a token whose log-probability is this far below the best is not worth a forward pass
_POOR_FIT = 2.5  # the logarithm of a squared distance, over the usual one in the same text
_WIDER = 16  # times the shortlist, for a position that none of it explains
_AT_ONCE = 384  # candidates in one forward pass
_SIMULATED_ROWS = 3000
_WEIGHTS = [0.0, *torch.logspace(0, 3.5, 22).tolist()]


@dataclass(frozen=True)
class Activations:
    """One example at the cut, as a server gets it: the start of the prompt, then the image, then the text.

    Args:
        values: Shape (length, any width).
        positions: Shape (length,).
        image: Which rows are visual.
    """

    values: Tensor
    positions: Tensor
    image: slice

    @property
    def text(self) -> Tensor:
        """The activations after the image, shape (text, width)."""
        return self.values[self.image.stop :]


@dataclass(frozen=True)
class KnownMessage:
    """One training example for a `Reader`: a message that the attacker sent itself, and what went into it.

    Args:
        sent: Its message, with any shuffled rows back in order.
        states: The text's activations before the defence, shape (text, width).
        visual: The tokens that its decoder was given for the image, shape (kept, width).
    """

    sent: Activations
    states: Tensor
    visual: Tensor
    wording: Wording


def _unit(rows: Tensor) -> Tensor:
    return functional.normalize(rows, dim=-1, eps=1e-30)


def _log_likelihood(scores: Tensor, right: Tensor) -> float:
    return float(scores.log_softmax(dim=1).gather(1, right[:, None]).sum())


class Reader:
    """Recovers a text's tokens from its activations at a cut, after training on the attacker's messages.

    A token's log-probability is the sum of a prior and two pieces of evidence. Their weights are fitted on
    `trials`, so where a message says nothing, the reader falls back on the prior. The model must have the
    client's adapter while the reader is used.

    Args:
        examples: To fit on.
        trials: Further ones, whose tokens were drawn with the vocabulary's `frequencies`.
        shortlist: How many candidates for one position forward passes check, unless none of them fits.
        shuffled: Whether the defence puts the rows in another order.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        cut: int,
        examples: Sequence[KnownMessage],
        trials: Sequence[KnownMessage],
        *,
        shortlist: int,
        shuffled: bool,
    ) -> None:
        self._vocabulary, self._cut, self._shortlist = vocabulary, cut, shortlist
        vlm, table = vocabulary.vlm, _unit(vocabulary.embeddings)
        self._opening = vlm.batch([Prompt(vocabulary.no_image, "")]).embeddings[0, : vlm.image_start]
        self._moments = moments(_unit(torch.cat([one.sent.text for one in examples]).double()))
        rows = torch.cat([self._rows(one.sent.text) for one in examples])
        ids = torch.cat([one.wording.ids for one in examples])
        states = _unit(torch.cat([one.states for one in examples]))
        # In two steps, so that noise at the cut does not blur what is learned about the model.
        self._defence = RidgeMap(states, rows)
        usual = self._defence(RidgeMap(table[ids], states)(table))
        self._whitening = whitening(rows - usual[ids])
        self._usual = _unit(usual @ self._whitening)
        self._visual = RidgeMap(
            torch.cat([one.sent.values[one.sent.image] for one in examples]),
            torch.cat([one.visual for one in examples]),
        )
        self._sections = self._fit_sections(examples) if shuffled else None
        self._errors = self._fit_errors(examples)
        self._calibrate(trials)

    def _rows(self, values: Tensor) -> Tensor:
        return ((_unit(values.double()) - self._moments[0]) / self._moments[1]).float()

    def _similarity(self, rows: Tensor) -> Tensor:
        """Return each row's cosine with what each token usually gives, shape (rows, tokens)."""
        return _unit(rows @ self._whitening) @ self._usual.T

    def _simulate(self, sent: Activations, text: Tensor, places: Tensor, candidates: Tensor) -> Tensor:
        """Return the row that each candidate would send at its place, behind `text` and the estimated image.

        All candidates share one pass: each attends to what lies before its place, and to itself.

        Args:
            text: The tokens after the image, as far as they are known, shape (text,).
            places, candidates: Each candidate's position in `text` and its token, both of shape (n,).
        """
        vlm, table, start = self._vocabulary.vlm, self._vocabulary.embeddings, sent.image.stop
        text = text[: int(places.max())]
        image, width = self._visual(sent.values[sent.image]), vlm.width_at(0)
        context = torch.cat([self._opening.float().cpu(), image, padded_to(width, table[text])])
        found = []
        for at, tokens in zip(places.split(_AT_ONCE), candidates.split(_AT_ONCE), strict=True):
            order = torch.cat([torch.arange(len(context)), start + at])
            rows = torch.arange(len(order))
            seen = ((rows < order[:, None]) & (rows < len(context))) | (rows == rows[:, None])
            mask = torch.where(seen, 0.0, -torch.inf)[None, None].to(self._opening)
            inputs = torch.cat([context, padded_to(width, table[tokens])])[None].to(self._opening)
            positions = sent.positions[order][None].to(vlm.device)
            batch = Batch(inputs, mask, positions, torch.empty(0), torch.empty(0))
            found.append(run_layers(vlm, range(self._cut), batch).embeddings[0, len(context) :].float().cpu())
        return self._defence(_unit(torch.cat(found)))

    def _fit_errors(self, examples: Sequence[KnownMessage]) -> Tensor:
        """Return the whitening of what the right tokens leave unexplained: the unknown image, and any noise."""
        errors: list[Tensor] = []
        for one in examples:
            if sum(map(len, errors)) < _SIMULATED_ROWS:
                ids = one.wording.ids
                simulated = self._simulate(one.sent, ids, torch.arange(len(ids)), ids)
                errors.append(self._rows(one.sent.text) - simulated)
        return whitening(torch.cat(errors))

    def _closeness(self, rows: Tensor, simulated: Tensor) -> Tensor:
        return -((rows - simulated) @ self._errors).square().sum(dim=1).clamp(min=1e-12).log()

    def _candidates(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return each position's best tokens, shape (text, shortlist), and which of them need a forward pass."""
        best, tokens = scores.topk(min(self._shortlist, scores.shape[1]), dim=1)
        close = best > best[:, :1] - _GAP
        return tokens, close & (close.sum(dim=1, keepdim=True) > 1)

    def _checked(self, sent: Activations, text: Tensor, tokens: Tensor, chosen: Tensor) -> Tensor:
        """Return how close the `chosen` ones of `tokens` come to the message, in the shape of both."""
        places, closeness = chosen.nonzero()[:, 0], torch.zeros(tokens.shape)
        if len(places):
            simulated = self._simulate(sent, text, places, tokens[chosen])
            closeness[chosen] = self._closeness(self._rows(sent.text)[places], simulated)
        return closeness

    def _calibrate(self, trials: Sequence[KnownMessage]) -> None:
        """Choose the weights under which the right tokens are likeliest: for the shortlist, then for the choice."""
        prior = self._vocabulary.frequencies.log()
        right = torch.cat([one.wording.words for one in trials])
        similarity = [self._similarity(self._rows(one.sent.text)) for one in trials]
        of_words = torch.cat([x[one.wording.is_word] for x, one in zip(similarity, trials, strict=True)])
        self._weight = max(_WEIGHTS, key=lambda weight: _log_likelihood(prior + weight * of_words, right))
        rows = []
        for scores, one in zip(similarity, trials, strict=True):
            tokens, chosen = self._candidates(prior + self._weight * scores)
            is_right = tokens == one.wording.ids[:, None]
            counted = (is_right & chosen).any(dim=1) & one.wording.is_word
            chosen &= counted[:, None]
            closeness = self._checked(one.sent, one.wording.ids, tokens, chosen)
            base = torch.where(chosen, prior[tokens], -torch.inf)
            rows.append([part[counted] for part in (base, scores.gather(1, tokens), closeness, is_right)])
        base, linear, closeness, is_right = map(torch.cat, zip(*rows, strict=True))
        place = is_right.int().argmax(dim=1)
        self._final_weights = max(
            product([self._weight * share for share in (1, 0.5, 0.25, 0)], _WEIGHTS),
            key=lambda w: _log_likelihood(base + w[0] * linear + w[1] * closeness, place),
        )

    @staticmethod
    def _section_of(sent: Activations) -> Tensor:
        rows = torch.arange(len(sent.values))
        sections: Tensor = (rows >= sent.image.start).long() + (rows >= sent.image.stop)
        return sections

    def _fit_sections(self, examples: Sequence[KnownMessage]) -> Callable[[Tensor], Tensor]:
        """Learn to tell rows before the image, of the image and after it apart."""
        rows = torch.cat([self._rows(one.sent.values) for one in examples])
        sections = torch.cat([self._section_of(one.sent) for one in examples])
        return RidgeMap(rows, functional.one_hot(sections, 3).float())

    def _in_order(self, sent: Activations) -> Activations:
        """Undo a shuffle. The template's rows are known by their tokens; the user's are chained by forward passes."""
        assert self._sections
        fits = self._sections(self._rows(sent.values))[:, self._section_of(sent)]
        sent = replace(sent, values=sent.values[linear_sum_assignment(fits.T, maximize=True)[1]])
        rows, (before, after) = self._rows(sent.text), self._vocabulary.template
        similarity, template = self._similarity(rows), [*before, *after, *self._vocabulary.ending]
        known = linear_sum_assignment(similarity[:, template].T, maximize=True)[1].tolist()
        tokens = similarity.argmax(dim=1).index_put((torch.tensor(known),), torch.tensor(template))
        first, last = len(before), len(before) + len(after)
        start, middle, end = known[:first], known[first:last], known[last:]

        def closeness(order: list[int], chosen: list[int], places: Tensor) -> Tensor:
            return self._closeness(rows[chosen], self._simulate(sent, tokens[order], places, tokens[chosen]))

        def chained(order: list[int], left: list[int]) -> list[int]:
            while left:
                best = left[int(closeness(order, left, torch.full((len(left),), len(order))).argmax())]
                order, left = [*order, best], [row for row in left if row != best]
            return order

        def fit(split: int) -> float:
            order = [*own[:split], *middle, *own[split:], *end]
            return float(closeness(order, order, torch.arange(len(order))).sum())

        own = chained(start, [row for row in range(len(rows)) if row not in known])
        split = max(range(len(start), len(own) + 1), key=fit)  # where the question ends
        order = chained([*own[:split], *middle], own[split:]) + end
        return replace(sent, values=torch.cat([sent.values[: sent.image.stop], sent.text[order]]))

    def _improved(
        self, sent: Activations, text: Tensor, tokens: Tensor, chosen: Tensor, base: Tensor
    ) -> Tensor:
        """Return the text with the best of the `chosen` candidates in its place. `base` is their score so far."""
        forward = self._final_weights[1]
        for _ in range(_PASSES):
            scores = base + forward * self._checked(sent, text, tokens, chosen)
            best = tokens.gather(1, scores.masked_fill(~chosen, -torch.inf).argmax(dim=1, keepdim=True))[:, 0]
            changed = chosen.any(dim=1) & (best != text)
            text = torch.where(changed, best, text)
            chosen = chosen & (changed.cumsum(dim=0) > changed.long())[:, None]  # what follows a change
        return text

    def __call__(self, sent: Activations, prior: Tensor) -> Tensor:
        """Return the token at each position of the text, given its log-probabilities, shape (text, tokens)."""
        sent = self._in_order(sent) if self._sections else sent
        similarity = self._similarity(self._rows(sent.text))
        scores, (linear, forward) = prior + self._weight * similarity, self._final_weights
        tokens, chosen = self._candidates(scores)
        if not forward:
            return tokens[:, 0]
        base = prior + linear * similarity
        text = self._improved(sent, tokens[:, 0], tokens, chosen, base.gather(1, tokens))
        # Where even the best candidate fits badly, the right one was not on the shortlist.
        tokens = scores.topk(min(_WIDER * self._shortlist, scores.shape[1]), dim=1).indices
        fits = self._checked(sent, text, text[:, None], torch.ones(len(text), 1, dtype=torch.bool))
        missed = (fits < fits.median() - _POOR_FIT).expand_as(tokens)
        return self._improved(sent, text, tokens, missed, base.gather(1, tokens))
