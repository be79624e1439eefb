"""A model's answers, generated in batches and at most once for the same input."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import xxhash

from bodhi_exp.core.cache import Entry
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import batches
from bodhi_exp.pruning.encoders import Store, vlm_identity
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import Prompt

# Prompts are sorted by length within this many batches, to save padding.
WINDOW = 8


@dataclass(frozen=True)
class Answer:
    """`seconds` is its share of its batch's time, in the run that first generated it."""

    text: str
    seconds: float


def prompt_key(vlm: Vlm, prompt: Prompt) -> str:
    visual = prompt.visual
    tokens = xxhash.xxh3_128_hexdigest(visual.tokens.detach().cpu().float().numpy().tobytes())
    text = vlm.prompt_text(prompt.question)
    return digest(vlm_identity(vlm), vlm.max_new_tokens, text, tokens, visual.positions.tolist(), visual.span)


def _unpacked(entry: Entry) -> Answer:
    return Answer(bytes(entry["text"].tolist()).decode(), entry["seconds"].item())


@dataclass(frozen=True)
class Answerer:
    """Answers are keyed on the stored weights. `variant` names whatever else changes them, such as an adapter."""

    vlm: Vlm
    store: Store
    batch_size: int = 32
    variant: str = ""

    def __call__(self, prompts: Sequence[Prompt]) -> list[Answer]:
        keys = [digest(f"answer{self.variant}", prompt_key(self.vlm, prompt)) for prompt in prompts]
        found = {key: entry for key in keys if (entry := self.store.get("answers", key))}
        missing = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in found}
        for batch in batches(
            sorted(missing, key=lambda key: len(missing[key].visual.tokens)), self.batch_size
        ):
            self.vlm.model  # noqa: B018  (loading is no part of the latency)
            start = time.perf_counter()
            texts = self.vlm.generate([missing[key] for key in batch])
            seconds = (time.perf_counter() - start) / len(batch)
            for key, text in zip(batch, texts, strict=True):
                entry = {
                    "text": torch.tensor(list(text.encode()), dtype=torch.uint8),
                    "seconds": torch.tensor([seconds]),
                }
                found[key] = self.store.put("answers", key, entry)
        return [_unpacked(found[key]) for key in keys]
