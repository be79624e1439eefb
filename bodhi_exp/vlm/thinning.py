"""Running a range of a decoder's layers, and dropping visual tokens between them."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bodhi_exp.vlm.sequences import IGNORED, Batch, Thinning, axes_first


def _run(decoder: Any, layers: range, batch: Batch) -> Batch:
    if not layers:
        return batch
    stretch = copy.copy(decoder)
    stretch._modules = stretch._modules | {
        "layers": decoder.layers[layers.start : layers.stop],
        "norm": nn.Identity(),
    }
    return replace(batch, embeddings=stretch(**batch.inputs()).last_hidden_state)


@torch.no_grad()
def _attention(decoder: Any, index: int, batch: Batch) -> Tensor:
    """Return a layer's attention from each prompt's last token, averaged over heads: (batch, length)."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    layer, attention = decoder.layers[index], decoder.layers[index].self_attn
    hidden = layer.input_layernorm(batch.embeddings[..., : decoder.config.hidden_size])

    def heads(name: str) -> Tensor:
        values = getattr(attention, f"{name}_proj")(hidden).unflatten(-1, (-1, attention.head_dim))
        normed: Tensor = getattr(attention, f"{name}_norm", nn.Identity())(values)
        return normed.transpose(1, 2)

    turns = decoder.rotary_emb(hidden, axes_first(batch.position_ids))
    queries, keys = apply_rotary_pos_emb(heads("q"), heads("k"), *turns)
    asked = batch.attention_mask.bool() & (batch.labels == IGNORED)
    query = queries[torch.arange(len(asked)), :, asked.sum(dim=1) - 1].float()
    keys = keys.float().repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
    logits = (keys @ query[..., None])[..., 0] * attention.head_dim**-0.5
    weights: Tensor = logits.masked_fill(~asked[:, None], -torch.inf).softmax(dim=-1).mean(dim=1)
    return weights


def _thinned(batch: Batch, scores: Tensor, thinning: Thinning) -> Batch:
    """Keep the text, and the visual tokens with the highest scores, in their order."""
    counts = [math.floor(thinning.share * count + 1e-9) for count in batch.is_visual.sum(dim=1).tolist()]
    order = scores.masked_fill(~batch.is_visual, -1).argsort(dim=1, descending=True, stable=True)
    best = order.argsort(dim=1) < torch.tensor(counts, device=scores.device)[:, None]
    batch = batch.keep(batch.attention_mask.bool() & (best | ~batch.is_visual))
    numbers = (batch.attention_mask.cumsum(dim=1) - 1) * batch.attention_mask
    return replace(batch, position_ids=numbers) if thinning.renumbers else batch


def run_decoder(decoder: Any, layers: range, batch: Batch) -> Batch:
    """Return a batch after a range of decoder layers, without the final norm.

    If a layer in the range ranks the visual tokens, the drop that follows from it is made here too.
    """
    start, thinning = layers.start, batch.thinning
    for index in thinning.within(layers) if thinning else ():
        assert thinning
        batch = _run(decoder, range(start, index), batch)
        scores, start = _attention(decoder, index, batch), index + thinning.after
        batch = _thinned(_run(decoder, range(index, start), batch), scores, thinning)
    return _run(decoder, range(start, layers.stop), batch)
