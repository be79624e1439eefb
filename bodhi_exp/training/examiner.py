"""Scoring a model on held-out questions, behind the pruning and the noise that it was tuned with."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch

from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.progress import batches, track
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.answers import WINDOW, Answerer, prompt_key
from bodhi_exp.pruning.evaluation import scored
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.training.adapters import Adapter, adapted
from bodhi_exp.training.noising import Noising
from bodhi_exp.training.paradigms import Layout
from bodhi_exp.vlm.sequences import Prompt


def occasion_of(question: Question) -> str:
    return f"{question.content} {question.text}"


@dataclass(frozen=True)
class Examiner:
    """Answers and losses are cached, under the adapter and the noise."""

    pruner: Pruner
    noising: Noising
    layout: Layout
    batch_size: int = 32

    def records(
        self, questions: Sequence[Question], adapter: Adapter | None, *, losses: bool = True
    ) -> pd.DataFrame:
        """Return one row per question, in their order."""
        vlm, rows = self.pruner.vlm, list[dict[str, object]]()
        with adapted(vlm, adapter):
            for chunk, prompts, variant, surroundings in self._chunks(questions, adapter):
                with surroundings():
                    answers = Answerer(vlm, self.pruner.store, self.batch_size, variant)(prompts)
                with surroundings():
                    values = self._losses(chunk, prompts, variant) if losses else [torch.nan] * len(chunk)
                rows += [
                    {
                        **scored(question, answer),
                        "loss": loss,
                        "tokens": len(prompt.visual.tokens),
                        "bytes": prompt.visual.nbytes,
                    }
                    for question, prompt, answer, loss in zip(chunk, prompts, answers, values, strict=True)
                ]
        return pd.DataFrame(rows)

    def losses(self, questions: Sequence[Question], adapter: Adapter | None) -> list[float]:
        found = []
        with adapted(self.pruner.vlm, adapter):
            for chunk, prompts, variant, surroundings in self._chunks(questions, adapter):
                with surroundings():
                    found += self._losses(chunk, prompts, variant)
        return found

    def _chunks(
        self, questions: Sequence[Question], adapter: Adapter | None
    ) -> Iterator[tuple[list[Question], list[Prompt], str, Callable[[], AbstractContextManager[None]]]]:
        noising, variant = self.noising, adapter.fingerprint() if adapter else ""
        # Noise inside the decoder is drawn one question at a time, so that no draw depends on a batch.
        inside = noising.is_on and noising.place == "cut"
        size = 1 if inside else WINDOW * self.batch_size
        for chunk in batches(track(questions, "Answering", len(questions)), size):
            prompts = [noising.prompt(self.pruner(q.photo, q.text).prompt, occasion_of(q)) for q in chunk]
            if inside:
                surroundings = partial(noising.inside, self.pruner.vlm, self.layout, occasion_of(chunk[0]))
                yield chunk, prompts, digest(variant, describe(noising), self.layout.cuts[0]), surroundings
            else:
                yield chunk, prompts, variant, nullcontext

    @torch.no_grad()
    def _losses(self, questions: Sequence[Question], prompts: Sequence[Prompt], variant: str) -> list[float]:
        vlm, store = self.pruner.vlm, self.pruner.store
        targets = [vlm.styled(question.answer) for question in questions]
        keys = [digest("loss", prompt_key(vlm, p), t, variant) for p, t in zip(prompts, targets, strict=True)]
        found = {key: entry for key in keys if (entry := store.get("losses", key))}
        missing = [row for row, key in enumerate(keys) if key not in found]
        missing.sort(
            key=lambda row: (len(prompts[row].visual.tokens), len(prompts[row].question + targets[row]))
        )
        for rows in batches(missing, max(1, self.batch_size // 4)):
            values = vlm.loss([prompts[row] for row in rows], [targets[row] for row in rows]).cpu()
            found |= {
                keys[r]: store.put("losses", keys[r], {"loss": v[None]})
                for r, v in zip(rows, values, strict=True)
            }
        return [float(found[key]["loss"]) for key in keys]
