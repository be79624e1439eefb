"""Further training pairs for a `Restorer`, since a few images cannot fix a map between wide tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from bodhi_exp.attacks.messages.received import Received, numbers
from bodhi_exp.attacks.messages.restoration import ROWS, held_out_images
from bodhi_exp.client.message import Message
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.core.linear import moments
from bodhi_exp.core.streams import stream


@torch.no_grad()
def made_up_pairs(
    pipeline: Pipeline, requests: Sequence[Request], own: Sequence[Received], bare: Sequence[Received]
) -> Iterator[tuple[Received, Received]]:
    """Pass public images' tokens through the stages again, half with jitter. Yield output and input.

    Args:
        requests: The attacker's own images.
        own, bare: Their messages, with the stages and without.
    """
    rows = sum(len(one.values) for one in own)
    width, first = max(own[0].values.shape[1], bare[0].values.shape[1]), held_out_images(len(own))
    if not pipeline.sends_tokens or width > ROWS // 2 or first == len(own):
        return
    spread, rng = moments(torch.cat([one.values for one in bare]))[1], stream(pipeline.seed, "made up")
    visual_of = cache(lambda example: pipeline.visual(requests[example]))
    for number in range(len(own) * (min(ROWS, 4 * width) - rows) // rows):
        example = first + number % (len(own) - first)
        visual, source = visual_of(example), bare[example]
        if source.grid != visual.grid:  # it was moved or folded, so the stages would not know it
            return
        jitter = torch.from_numpy(rng.standard_normal(source.values.shape, dtype=np.float32))
        dtype = visual.pruned.prompt.visual.tokens.dtype
        tokens = (source.values + 0.5 * spread * jitter if number % 2 else source.values).to(dtype)
        site = replace(visual.site, sample=f"made up {number}")
        passage = pipeline.links.tokens(tokens.to(pipeline.encoder.device), site)
        sent = numbers(pipeline, Message(passage.parts))
        if sent.shape == own[example].values.shape:
            yield replace(own[example], values=sent), replace(source, values=tokens.to(source.values))
