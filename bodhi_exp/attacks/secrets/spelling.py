"""Making a VLM answer with digits alone, with several prompts voting on each digit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bodhi_exp.core.errors import require
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.generation import decode_greedily
from bodhi_exp.vlm.sequences import Batch, Prompt, Segment

_DIGITS = "0123456789"


def _digit_tokens(vlm: Vlm) -> list[int]:
    ids: list[int] = vlm.processor.tokenizer(_DIGITS, add_special_tokens=False).input_ids[-len(_DIGITS) :]
    spelled = [vlm.processor.tokenizer.decode([token]).strip() for token in ids]
    require(
        (spelled == list(_DIGITS), f"attack=readout needs one token for each digit, which {vlm.title} lacks.")
    )
    return ids


def _digit_logits(vlm: Vlm, hidden: Tensor, ids: list[int]) -> Tensor:
    return vlm.logits(hidden)[..., ids].float()


def _segment(batch: Batch, start: int, stop: int) -> Segment:
    return Segment(
        *(x[0, start:stop] for x in (batch.embeddings, batch.position_ids, batch.is_visual, batch.labels))
    )


@torch.no_grad()
def spell(vlm: Vlm, votes: Sequence[Sequence[Prompt]], opening: str, length: int) -> list[str]:
    """Return the digits that follow `opening` in the answer, for each group of prompts.

    Each digit is the likeliest under the mean of its group's probabilities.
    """
    ids, prompts = _digit_tokens(vlm), [prompt for group in votes for prompt in group]
    sizes = list(map(len, votes))

    def head(hidden: Tensor) -> Tensor:
        groups = _digit_logits(vlm, hidden, ids).softmax(dim=1).split(sizes)
        voted = torch.full((len(hidden), max(ids) + 1), -1.0, device=hidden.device)
        voted[:, ids] = torch.cat([group.mean(dim=0).expand_as(group) for group in groups])
        return voted

    images, questions = [], []
    for prompt in prompts:
        # A digit and the stop token close this answer, so that the opening is cut into tokens as it will be.
        batch, end = vlm.batch([prompt], [f"{opening} 0"]), vlm.image_end(prompt.visual)
        images.append(_segment(batch, 0, end))
        questions.append(_segment(batch, end, -2))
    rows = decode_greedily(vlm.decoder, head, images, questions, stop=[-1], max_new_tokens=length)
    firsts = torch.tensor([0, *sizes[:-1]]).cumsum(dim=0).tolist()
    return ["".join(_DIGITS[ids.index(token)] for token in rows[first]) for first in firsts]


def digit_likelihoods(vlm: Vlm, prompts: Sequence[Prompt], opening: str, codes: Sequence[str]) -> Tensor:
    """Return each true digit's log-probability among the ten, given those before it: shape (prompts, length)."""
    ids, batch = _digit_tokens(vlm), vlm.batch(prompts, [f"{opening} {code}" for code in codes])
    hidden, length = vlm.hidden_states(batch), len(codes[0])
    ends = batch.attention_mask.sum(dim=1).tolist()
    before = torch.stack([row[end - length - 2 : end - 2] for row, end in zip(hidden, ends, strict=True)])
    truth = torch.tensor([list(map(int, code)) for code in codes])
    return _digit_logits(vlm, before, ids).log_softmax(dim=-1).cpu().gather(2, truth[..., None])[..., 0]
