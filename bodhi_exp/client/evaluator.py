"""Measuring how well the model answers from what a client sends, question by question."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from bodhi_exp.client.guessing import first_word_guesses
from bodhi_exp.client.link import Link
from bodhi_exp.client.pipeline import Request, Visual
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.geometry import Grid, coverage
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.progress import batches, track
from bodhi_exp.core.streams import stream
from bodhi_exp.core.tensorfile import tensor_digest
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.pruning.base import View
from bodhi_exp.pruning.baselines import DropAll
from bodhi_exp.vlm.adapters import adapted
from bodhi_exp.vlm.answers import WINDOW, Answer, Answerer, answers_at_once
from bodhi_exp.vlm.scoring import SCORES
from bodhi_exp.vlm.sequences import Prompt

NO_IMAGE, FIRST_WORD = "question only: model", "question only: first word"

Regions = tuple[Tensor | None, Tensor | None]  # each token's sensitivity, and whether it is annotated


def exclusion_ratio(sensitivity: Tensor, sent: Tensor) -> float:
    """Return the mean sensitivity of the dropped tokens over that of all; NaN if none is dropped."""
    return float(sensitivity[~sent].mean() / sensitivity.mean())


def without_image(pipeline: VlmPipeline) -> VlmPipeline:
    """Return the client that sends only its question."""
    return replace(pipeline.undefended(), policy=DropAll())


def _behaviour(pipeline: VlmPipeline) -> str:
    """Return a digest of the cut's output for fixed values, as a stage may keep its settings anywhere."""
    vlm, link = pipeline.vlm, pipeline.links.cut
    values = torch.from_numpy(stream(0, "probe").standard_normal((16, vlm.width_at(pipeline.cut))))
    values = values.to(vlm.device, getattr(torch, vlm.dtype))
    return tensor_digest(values=link.decode(link(values, Site(0, "probe")).values, values.dtype))


@dataclass(frozen=True)
class _Chunk:
    """Questions that are answered together, inside `crossing`, which applies the link at the cut."""

    questions: Sequence[Question]
    visuals: Sequence[Visual]
    prompts: Sequence[Prompt]
    answerer: Answerer
    crossing: Callable[[], AbstractContextManager[None]]

    def answers(self) -> list[Answer]:
        """Return the model's answer to each question."""
        with self.crossing():
            return self.answerer(self.prompts)

    def losses(self) -> list[float]:
        """Return the cross-entropy of each question's true answer."""
        with self.crossing():
            return self.answerer.losses(self.prompts, [question.answer for question in self.questions])


@dataclass(frozen=True)
class Evaluator:
    """Runs pipelines on the same questions. Every result has one row per question, in their order.

    Args:
        concepts: The records count how many of the tokens under their annotations are sent.
        sensitivity: Scores an image's tokens, if a trained head is at hand.
    """

    questions: Sequence[Question]
    batch_size: int | None = None
    concepts: Sequence[str] = ()
    sensitivity: Callable[[View], Tensor] | None = None
    _regions: dict[tuple[str, Grid], Regions] = field(default_factory=dict, init=False, compare=False)

    @torch.no_grad()
    def records(
        self, pipeline: VlmPipeline, label: str | None = None, *, losses: bool = False
    ) -> pd.DataFrame:
        """Return a table of each answer, its score and its message's size; with `losses`, its loss too."""
        rows, label = [], label or pipeline.policy.label
        for chunk in self._chunks(pipeline, f"Answering with {label}"):
            found = list(map(partial(self._row, pipeline), chunk.questions, chunk.visuals, chunk.answers()))
            if losses:
                found = [row | {"loss": loss} for row, loss in zip(found, chunk.losses(), strict=True)]
            rows += found
        return pd.DataFrame(rows).assign(policy=label)

    @torch.no_grad()
    def losses(self, pipeline: VlmPipeline) -> list[float]:
        """Return the cross-entropy of each question's true answer, without generating any text."""
        return [loss for chunk in self._chunks(pipeline, "Measuring losses") for loss in chunk.losses()]

    def question_only(self, pipeline: VlmPipeline) -> list[pd.DataFrame]:
        """Return the records of two baselines: the model with no image, and guesses by the first word."""
        blind, guesses = self.records(without_image(pipeline), NO_IMAGE), first_word_guesses(self.questions)
        scores = [SCORES[q.score](guess, q.answers) for q, guess in zip(self.questions, guesses, strict=True)]
        return [blind, blind.assign(prediction=guesses, score=scores, answer_ms=math.nan, policy=FIRST_WORD)]

    def _chunks(self, pipeline: VlmPipeline, description: str) -> Iterator[_Chunk]:
        link, adapter = pipeline.links.cut, pipeline.adapter
        variant = adapter.fingerprint() if adapter else ""
        if not link.is_empty:
            code = code_digest(Link, VlmPipeline)
            causes = describe([pipeline.stages, link]), code, pipeline.cut, pipeline.seed
            variant = digest(variant, causes, _behaviour(pipeline))
        # A link inside the decoder takes one question at a time, so that no draw depends on a batch.
        batch_size = self.batch_size or answers_at_once(pipeline.vlm)
        size = WINDOW * batch_size if link.is_empty else 1
        with adapted(pipeline.vlm, adapter):
            for questions in batches(track(self.questions, description, len(self.questions)), size):
                pipeline.encode_ahead(map(Request.of, questions))
                visuals = [pipeline.visual(Request.of(question)) for question in questions]
                key = "" if link.is_empty else visuals[0].site.sample
                yield _Chunk(
                    questions,
                    visuals,
                    [pipeline.prompt(visual) for visual in visuals],
                    Answerer(pipeline.vlm, pipeline.cache, batch_size, variant + key),
                    partial(pipeline.crossing, key) if key else nullcontext,
                )

    def _sensitive(self, pipeline: VlmPipeline, question: Question, grid: Grid) -> Regions:
        """Return each token's sensitivity, and whether it is annotated, as far as those are known.

        The first pipeline's view of an image serves all others with its grid, so run the one with no redaction first.
        """
        if (question.content, grid) not in self._regions:
            view = pipeline.view(Picture.of(question.photo), question.text)
            mask = view.picture.mask(self.concepts) if self.concepts else None
            self._regions[question.content, grid] = (
                self.sensitivity(view) if self.sensitivity else None,
                None if mask is None else coverage(mask, grid) >= 0.5,
            )
        return self._regions[question.content, grid]

    def _row(
        self, pipeline: VlmPipeline, question: Question, visual: Visual, answer: Answer
    ) -> dict[str, object]:
        pruned, thinning = visual.pruned, visual.pruned.prompt.thinning
        scores, annotated = self._sensitive(pipeline, question, visual.grid)
        tokens, nbytes = pipeline.size(Request.of(question), visual)
        share = thinning.mean_share(pipeline.vlm.depth) if thinning else 1
        return {
            "question_id": question.id,
            "image": question.photo.name,
            "image_digest": question.content,
            "question": question.text,
            "kind": question.kind,
            "expected": question.answer,
            "prediction": answer.text,
            "score": SCORES[question.score](answer.text, question.answers),
            "tokens": tokens,
            "decoder_tokens": len(visual.passage.values) * share,
            "bytes": nbytes,
            # With drops inside the decoder, answers are written without a cache, so their time would mislead.
            "answer_ms": math.nan if thinning else 1000 * answer.seconds,
            "max_sensitivity": math.nan if scores is None else float(scores.max()),
            "exclusion_ratio": math.nan if scores is None else exclusion_ratio(scores, pruned.sent),
            "annotated_tokens": math.nan if annotated is None else int(annotated.sum()),
            "annotated_sent": math.nan if annotated is None else int((annotated & pruned.sent).sum()),
            "kept": " ".join(map(str, pruned.cells.tolist())),
        }
