"""A model's answers and losses, computed in batches and at most once for the same input."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import batches
from bodhi_exp.core.tensorfile import tensor_digest
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import Prompt

# Prompts are sorted by length within this many batches, to save padding.
WINDOW = 8


@dataclass(frozen=True)
class Answer:
    """A generated answer, with its share of its batch's time in the run that first generated it."""

    text: str
    seconds: float


def answers_at_once(vlm: Vlm) -> int:
    """Return how many prompts a model answers in one batch, unless a task has its own setting."""
    return 4 * vlm.batch_size


def prompt_key(vlm: Vlm, prompt: Prompt, method: str) -> str:
    """Return a cache key for the result of the model's `method`, such as "generate", on a prompt."""
    visual, text = prompt.visual, vlm.prompt_text(prompt.question)
    tokens = tensor_digest(tokens=visual.tokens, positions=visual.positions)
    layout = visual.span, visual.grid, repr(prompt.thinning)
    return digest(vlm.identity(method), vlm.max_new_tokens, text, tokens, layout)


def _unpacked(entry: Entry) -> Answer:
    return Answer(bytes(entry["text"].tolist()).decode(), entry["seconds"].item())


@dataclass(frozen=True)
class Answerer:
    """Answers prompts in batches, through the cache.

    Cache keys cover the model's stored weights. `variant` must name whatever else changes the answers, such
    as an adapter.
    """

    vlm: Vlm
    cache: Cache
    batch_size: int | None = None
    variant: str = ""

    @property
    def _at_once(self) -> int:
        return self.batch_size or answers_at_once(self.vlm)

    def __call__(self, prompts: Sequence[Prompt]) -> list[Answer]:
        keys = [digest(self.variant, prompt_key(self.vlm, prompt, "generate")) for prompt in prompts]
        found = {key: entry for key in keys if (entry := self.cache.get("answers", key))}
        missing = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in found}
        for batch in batches(sorted(missing, key=lambda key: len(missing[key].visual.tokens)), self._at_once):
            self.vlm.load()  # which is no part of the latency
            start = time.perf_counter()
            texts = self.vlm.generate([missing[key] for key in batch])
            seconds = torch.tensor([(time.perf_counter() - start) / len(batch)])
            for key, text in zip(batch, texts, strict=True):
                encoded = torch.tensor(list(text.encode()), dtype=torch.uint8)
                found[key] = self.cache.put("answers", key, {"text": encoded, "seconds": seconds})
        return [_unpacked(found[key]) for key in keys]

    @torch.no_grad()
    def losses(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[float]:
        """Return the cross-entropy of each given answer, after putting it in the model's own style."""
        vlm, targets = self.vlm, [self.vlm.styled(answer) for answer in answers]
        keys = [
            digest(self.variant, prompt_key(vlm, p, "loss"), t) for p, t in zip(prompts, targets, strict=True)
        ]
        found = {key: entry for key in keys if (entry := self.cache.get("losses", key))}
        missing = [row for row, key in enumerate(keys) if key not in found]
        missing.sort(
            key=lambda row: (len(prompts[row].visual.tokens), len(prompts[row].question + targets[row]))
        )
        for rows in batches(missing, max(1, self._at_once // 4)):
            values = vlm.loss([prompts[row] for row in rows], [targets[row] for row in rows])
            for row, value in zip(rows, values, strict=True):
                found[keys[row]] = self.cache.put("losses", keys[row], {"loss": value[None]})
        return [float(found[key]["loss"]) for key in keys]
