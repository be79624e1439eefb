"""Greedy decoding of a batch whose prompts have gaps in their positions."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bodhi_exp.core.errors import InputError
from bodhi_exp.vlm.sequences import Batch, Segment, Thinning, axes_first, padded_to
from bodhi_exp.vlm.thinning import run_decoder


def _distinct(segments: Sequence[Segment]) -> tuple[list[Segment], list[int]]:
    """Return the segments without consecutive repeats, and the index of each among those."""
    distinct: list[Segment] = []
    index = []
    for segment in segments:
        if not (
            distinct
            and torch.equal(segment.positions, distinct[-1].positions)
            and torch.equal(segment.embeddings, distinct[-1].embeddings)
        ):
            distinct.append(segment)
        index.append(len(distinct) - 1)
    return distinct, index


def _likeliest(logits: Tensor) -> Tensor:
    if logits.isnan().any():
        raise InputError("The model's logits are NaN: check its input, or use vlm.dtype=float32.")
    return logits.argmax(dim=-1)


@torch.no_grad()
def decode_greedily(
    decoder: Any,
    head: Callable[[Tensor], Tensor],
    openings: Sequence[Segment],
    questions: Sequence[Segment],
    *,
    stop: Collection[int],
    max_new_tokens: int,
) -> list[list[int]]:
    """Return the token ids of each prompt's greedy continuation, up to a stop token.

    The stock `generate` cannot do this as cheaply: here neighbours with the same opening (the
    prompt up to the end of the image) share its keys and values, and finished rows leave.
    """
    from transformers import DynamicCache

    cache = DynamicCache(config=decoder.config)

    def advance(embeddings: Tensor, mask: Tensor, positions: Tensor) -> Any:
        return decoder(
            inputs_embeds=embeddings,
            attention_mask=mask,
            position_ids=axes_first(positions),
            cache=cache,
            use_cache=True,
        ).last_hidden_state

    distinct, index = _distinct(openings)
    shared, own = Batch.of(distinct), Batch.of(questions)
    device = shared.embeddings.device
    advance(shared.embeddings, shared.attention_mask, shared.position_ids)
    cache.batch_select_indices(torch.tensor(index, device=device))
    mask = torch.cat([shared.attention_mask[index], own.attention_mask], dim=1)
    rows = torch.arange(len(questions), device=device)
    last = own.attention_mask.sum(dim=1) - 1
    hidden = advance(own.embeddings, mask, own.position_ids)[rows, last]
    positions = own.position_ids[rows, last]

    stop_ids = torch.tensor(list(stop), device=device)
    answers: list[list[int]] = [[] for _ in questions]
    for remaining in reversed(range(max_new_tokens)):
        tokens = _likeliest(head(hidden))
        going = (~torch.isin(tokens, stop_ids)).nonzero()[:, 0]
        if len(going) < len(rows):
            cache.batch_select_indices(going)
            rows, tokens, mask, positions = (x[going] for x in (rows, tokens, mask, positions))
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            answers[row].append(token)
        if not remaining or not len(rows):
            break
        positions = positions + 1
        mask = nn.functional.pad(mask, (0, 1), value=1)
        embeddings = padded_to(shared.embeddings.shape[-1], decoder.get_input_embeddings()(tokens))[:, None]
        hidden = advance(embeddings, mask, positions[:, None])[:, 0]
    return answers


@torch.no_grad()
def decode_thinned(
    thinning: Thinning,
    decoder: Any,
    head: Callable[[Tensor], Tensor],
    openings: Sequence[Segment],
    questions: Sequence[Segment],
    *,
    stop: Collection[int],
    max_new_tokens: int,
) -> list[list[int]]:
    """Decode greedily while visual tokens are dropped inside the decoder.

    The layers then differ in length, so there is no key-value cache: each step runs the whole text.
    New tokens count as the answer's, so the prompt alone decides the drops.
    """
    going = dict(enumerate(opening + question for opening, question in zip(openings, questions, strict=True)))
    answers: list[list[int]] = [[] for _ in questions]
    for _ in range(max_new_tokens):
        output = run_decoder(decoder, range(len(decoder.layers)), Batch.of(list(going.values()), thinning))
        last = output.embeddings[torch.arange(len(going)), output.attention_mask.sum(dim=1) - 1]
        for row, token in zip(list(going), _likeliest(head(decoder.norm(last)))[:, None], strict=True):
            text = going.pop(row)
            if int(token) not in stop:
                answers[row].append(int(token))
                embedded = padded_to(text.embeddings.shape[-1], decoder.get_input_embeddings()(token))
                going[row] = text + Segment.of(embedded, text.positions[-1:] + 1, labels=token)
        if not going:
            break
    return answers
