"""The teacher: which visual tokens the decoder itself uses for its answer. A client cannot compute this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import batches
from bodhi_exp.vlm.answers import prompt_key
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import IGNORED, Batch, Prompt, VisualPrefix, axes_first

Teacher = Literal["attention", "gradient"]

# Earlier layers mostly attend to a few fixed places, whatever the question.
_LATE_LAYERS_FROM = 0.6
_COVERED_IMPORTANCE = 0.75


@contextmanager
def _eager(vlm: Vlm) -> Iterator[None]:
    """Only the plain implementation returns its attention weights."""
    before = vlm.decoder.config._attn_implementation
    vlm.decoder.set_attn_implementation("eager")
    try:
        yield
    finally:
        vlm.decoder.set_attn_implementation(before)


def _late(layers: Sequence[Tensor]) -> Tensor:
    """Sum the late layers' attention over layers and heads: shape (batch, queries, keys)."""
    late = layers[int(_LATE_LAYERS_FROM * len(layers)) :]
    return torch.stack([weights.float().sum(dim=1) for weights in late]).sum(dim=0)


@torch.no_grad()
def _attention(vlm: Vlm, batch: Batch) -> Tensor:
    """Return the late layers' attention to each position from those that predict the answer."""
    late = _late(vlm.decoder(**batch.inputs(), output_attentions=True).attentions)
    predicts = (batch.labels != IGNORED).roll(-1, dims=1)
    # The last two places predict the full stop and the end, which need no image.
    place = predicts.cumsum(dim=1)
    predicts &= place <= (place[:, -1:] - 2).clamp(min=1)
    return (late * predicts[..., None]).sum(dim=1)


@torch.enable_grad()
def _gradient(vlm: Vlm, batch: Batch) -> Tensor:
    """Return how much the answer's loss moves, head by head, as each position is hidden from attention."""
    batch.embeddings.requires_grad_()
    output = vlm.decoder(**batch.inputs(), output_attentions=True)
    gradients = torch.autograd.grad(
        vlm.answer_loss(output.last_hidden_state, batch.labels).sum(), output.attentions
    )
    total = torch.zeros_like(batch.labels, dtype=torch.float32)
    for weights, gradient in zip(output.attentions, gradients, strict=True):
        effect = weights.detach().float() * gradient.float()
        total += (effect - weights.detach() * effect.sum(dim=-1, keepdim=True)).sum(dim=2).abs().sum(dim=1)
    return total


_TEACHERS: dict[str, Callable[[Vlm, Batch], Tensor]] = {"attention": _attention, "gradient": _gradient}


def _shares(vlm: Vlm, batch: Batch, row: int, visual: VisualPrefix, weights: Tensor) -> Tensor:
    """Turn weights over one row's places into shares of its visual tokens, in the order of their cells."""
    order = vlm.cells_at(batch.position_ids[row, batch.is_visual[row]], visual.grid).argsort()
    own = weights[..., batch.is_visual[row]].cpu()[..., order] + 1e-20
    return own / own.sum(dim=-1, keepdim=True)


def importance(
    vlm: Vlm, cache: Cache, prompts: Sequence[Prompt], answers: Sequence[str], teacher: Teacher
) -> list[Tensor]:
    """Return each visual token's share of the importance for each answer: one tensor (n,) per prompt."""
    keys = [
        digest(teacher, code_digest(importance), prompt_key(vlm, prompt, "loss"), answer)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    found = {index: entry for index, key in enumerate(keys) if (entry := cache.get("teacher", key))}
    missing = sorted(set(range(len(keys))) - set(found), key=lambda i: len(prompts[i].question + answers[i]))
    for indices in batches(missing, vlm.batch_size):
        batch = vlm.batch([prompts[i] for i in indices], [answers[i] for i in indices])
        with _eager(vlm):
            weights = _TEACHERS[teacher](vlm, batch)
        for row, index in enumerate(indices):
            shares = _shares(vlm, batch, row, prompts[index].visual, weights[row])
            found[index] = cache.put("teacher", keys[index], {"shares": shares})
    return [found[index]["shares"] for index in range(len(keys))]


@torch.no_grad()
def attention_shares(vlm: Vlm, cache: Cache, visual: VisualPrefix, questions: Sequence[str]) -> Tensor:
    """Return each visual token's share of the attention as each answer starts, shape (questions, n).

    No answer is written and the image is read once, so this costs a fraction of `importance`.
    """
    prompts = [Prompt(visual, question) for question in questions]

    def compute() -> Entry:
        batch, end = vlm.batch(prompts), vlm.image_end(visual)
        with _eager(vlm):
            past = vlm.decoder(
                inputs_embeds=batch.embeddings[:1, :end], attention_mask=batch.attention_mask[:1, :end],
                position_ids=axes_first(batch.position_ids[:1, :end]), use_cache=True,
            ).past_key_values  # fmt: skip
            past.batch_repeat_interleave(len(prompts))
            layers = vlm.decoder(
                inputs_embeds=batch.embeddings[:, end:], attention_mask=batch.attention_mask,
                position_ids=axes_first(batch.position_ids[:, end:]), cache=past, output_attentions=True,
            ).attentions  # fmt: skip
        last = batch.attention_mask[:, end:].sum(dim=1) - 1
        return {"shares": _shares(vlm, batch, 0, visual, _late(layers)[torch.arange(len(prompts)), last])}

    key = digest(code_digest(attention_shares), [prompt_key(vlm, prompt, "loss") for prompt in prompts])
    return cache.fetch("teacher", key, compute)["shares"]


def teacher_targets(shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's utility (0 to 1; 1/2 at the median), shape (questions, n), and each ratio.

    A share counts relative to what its position usually gets, or the student would learn the decoder's
    liking for corners. The ratio drops the tokens that hold the last quarter of the importance.
    """
    usual = (shares.sum(dim=0) + 1 / shares.shape[1]) / (len(shares) + 1)
    relative = shares / usual
    relative = relative / relative.mean(dim=1, keepdim=True)
    covered = relative.sort(descending=True).values.cumsum(dim=1) / shares.shape[1]
    needed = (covered < _COVERED_IMPORTANCE).sum(dim=1) + 1
    return relative / (relative + relative.median(dim=1, keepdim=True).values), 1 - needed / shares.shape[1]
