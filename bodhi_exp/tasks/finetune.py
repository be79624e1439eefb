"""Tune LoRA adapters behind a frozen pruner, in one of four paradigms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.client.stages import Place
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.constraints import Count, CountOrZero, Positive
from bodhi_exp.core.files import existing_folder
from bodhi_exp.core.intervals import clustered_change, clustered_difference, clustered_mean, clustered_rate
from bodhi_exp.core.progress import batches, track
from bodhi_exp.core.torchrun import torchrun_rank
from bodhi_exp.data.plants import planted
from bodhi_exp.data.vqa.base import Question, QuestionSource
from bodhi_exp.data.vqa.selection import data_counts, questions_of
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.pruning.pruner import prune
from bodhi_exp.redaction.shares import REDACTION_HEADLINE, redaction_shares
from bodhi_exp.reporting.finetune import adapter_sentences, finetune_page, regulariser_sentence, with_budget
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.base import Context, Metric, Outcome, ready
from bodhi_exp.tasks.client_task import ClientTask
from bodhi_exp.tasks.unused import Unused, because, of_client, of_concepts
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.budget import MemoryBudget
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.training.regularisers import Regulariser
from bodhi_exp.training.run import Run, Transport
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.training.shards import hold_out
from bodhi_exp.training.tuning import pretrained
from bodhi_exp.vlm.adapters import Adapter
from bodhi_exp.vlm.questions import check_questions

_HEADLINE = ["accuracy", "accuracy_before", "final_loss", "tokens", "bytes_up", "bytes_down", "seconds"]
_AHEAD = 64  # images that are encoded before they are pruned
_RECORD = (
    "question_id",
    "image",
    "image_digest",
    "question",
    "kind",
    "expected",
    "prediction",
    "score",
    "loss",
    "tokens",
    "bytes",
)


@dataclass(frozen=True, kw_only=True)
class finetune(ClientTask):
    """Trains, and then scores the model before and after on images that no party had.

    `conf/task/finetune.yaml` explains the options.
    """

    dataset: QuestionSource
    paradigm: Paradigm
    schedule: Schedule
    lora: Lora
    regulariser: Regulariser | None = None
    channel: Transport = "processes"
    noise_at: Place = "tokens"
    record: bool = False
    resume: str | None = None
    force: bool = field(default=False, compare=False)
    shuffle_images: bool = False
    round_questions: CountOrZero = 32
    test_loss: bool = True
    batch_size: Count = 32
    timeout: Positive = 3600

    writes = ("questions.csv",)

    @cached_property
    def _client(self) -> ClientSpec:
        return self.client_of(self.vlm, noise_at=self.noise_at)

    @property
    def _earlier_run(self) -> Path | None:
        return existing_folder(self.resume, "task.resume") if self.resume else None

    def unused(self) -> dict[str, Unused]:
        is_central = not self.paradigm.has_server
        unused = of_client(self._client, fits_more=bool(self.regulariser and self.regulariser.pretrains))
        if self.plant is None:
            unused |= of_concepts([question.photo for question in questions_of(self.dataset, "test")])
        averaging = "paradigm.adapter_bits", "paradigm.average_every"
        return unused | {
            **because("nothing is redacted", "concepts", when=self.redaction is None),
            **because(
                "no party has a process of its own",
                "timeout",
                when=is_central or self.channel == "in_process",
            ),
            **because("no adapter is sent", *averaging, when=not self.paradigm.averages),
            **because("centralized training runs in one process", "channel", when=is_central),
            **because(
                "centralized training has no clients",
                "paradigm.clients",
                "paradigm.dirichlet",
                when=is_central,
            ),
        }

    def _set_up(self, context: Context) -> tuple[Run, list[Question], list[Question]]:
        """Return the run, with the questions for training and those for testing."""
        train, test = questions_of(self.dataset, "train"), questions_of(self.dataset, "test")
        if {question.content for question in train} & {question.content for question in test}:
            train, test = hold_out(train)  # the user named one split or subset, so it has to serve for both
        check_questions(self.vlm, [*train, *test])
        train, test = (planted(side, self.plant, context.seed) for side in (train, test))
        pipeline = self._client.vlm_pipeline(context.cache, context.device, context.seed)
        pipeline.check_photos([question.photo for question in (*train, *test)])
        run = Run.of(
            train,
            pipeline,
            context.folder,
            paradigm=self.paradigm,
            schedule=self.schedule,
            lora=self.lora,
            record=self.record,
            shuffle_images=self.shuffle_images,
            regulariser=self.regulariser,
        )
        return run, train, test

    def _counts(self, run: Run, train: Sequence[Question], test: Sequence[Question]) -> dict[str, Metric]:
        seen = 0
        if isinstance(self.pruning, Trained):
            seen = sum(self.pruning.trained.has_seen(question.origin) for question in test)
        return {
            **data_counts(self.dataset, "test", test),
            "training_questions": len(train),
            "clients": len(run.shards),
            "questions_on_pruner_images": seen,
        }

    def dry_run(self, context: Context) -> Outcome:
        run, train, test = self._set_up(context)
        run.check(self.channel, resume=self._earlier_run, fresh=self.force)
        budget = MemoryBudget(run, self.channel, self.batch_size)
        outcome = ready(self._counts(run, train, test), round(max(budget.peaks.values()) / 1e9, 1))
        return replace(outcome, page=with_budget(outcome.page, budget))

    def run(self, context: Context) -> Outcome:
        run, train, test = self._set_up(context)
        pipeline = run.plan.pipeline
        run.prepare(self.channel, resume=self._earlier_run, fresh=self.force)
        if torchrun_rank() is None:
            _encode_and_prune(pipeline, run.trained_on())
        pretrained(run).train(self.channel, self.timeout, context.log)
        if torchrun_rank():
            return Outcome({}, Page("This client has finished", ["Rank 0 scores the run."]))
        adapters = run.save(train)

        evaluator = Evaluator(test, self.batch_size)
        before = _records(evaluator, pipeline, {"": None}, losses=self.test_loss)
        after = _records(evaluator, pipeline, adapters, losses=self.test_loss)
        rounds = pd.DataFrame(run.history())
        if self.round_questions:
            rounds["accuracy"] = self._accuracy_by_round(run, test)
        photos = [question.photo for question in (*train, *test)]
        metrics = self._counts(run, train, test) | _results(before, after, rounds)
        metrics["adapter"] = str(context.folder / "adapter")
        metrics["stage_parameters"] = sum(values.numel() for values in pipeline.links.trainable().values())
        metrics |= redaction_shares(self.redaction, photos, concept_list(self.concepts), pipeline.cache)

        series = {f"round/{name}": list(rounds[name]) for name in rounds}
        records = after.join(before[["prediction", "score", "loss"]].add_suffix("_before"))
        rounds.insert(0, "round", rounds.index + 1)
        setting = [
            f"The model is {self.vlm.title}.",
            *pipeline.sentences(),
            *adapter_sentences(self.paradigm),
        ]
        if self.regulariser:
            metrics |= {name: rounds[name].iloc[-1] for name in ("regulariser_value", "regulariser_baseline")}
            setting.append(regulariser_sentence(self.regulariser, metrics))
        page = finetune_page(
            self.paradigm.name, metrics, rounds, records, setting, control=self.shuffle_images
        )
        return Outcome(metrics, page, [*_HEADLINE, *REDACTION_HEADLINE, "adapter"], series)

    def _accuracy_by_round(self, run: Run, test: Sequence[Question]) -> list[float]:
        """Score the first few questions with each round's adapters, where those were kept."""
        evaluator, accuracies = Evaluator(test[: self.round_questions], self.batch_size), []
        for adapters in map(run.adapters, range(1, self.schedule.rounds + 1)):
            records = _records(evaluator, run.plan.pipeline, adapters, losses=False) if adapters else None
            accuracies.append(math.nan if records is None else records["score"].mean())
        return accuracies


def _encode_and_prune(pipeline: VlmPipeline, questions: Sequence[Question]) -> None:
    """Fill the cache, so that no client loads an encoder of its own."""
    for requests in batches(map(Request.of, track(questions, "Encoding and pruning")), _AHEAD):
        pipeline.encode_ahead(requests)
        for request in requests:
            prune(pipeline.policy, pipeline.view(request.picture, request.question))


def _records(
    evaluator: Evaluator, pipeline: VlmPipeline, adapters: Mapping[str, Adapter | None], *, losses: bool
) -> pd.DataFrame:
    """Where each client has its own adapter, a question's score and loss are their means."""
    runs = [
        evaluator.records(replace(pipeline, adapter=adapter), losses=losses).reindex(columns=_RECORD)
        for adapter in adapters.values()
    ]
    means = {name: sum(run[name] for run in runs) / len(runs) for name in ("score", "loss")}
    predictions = zip(*(run["prediction"] for run in runs), strict=True)
    return runs[0].assign(**means, prediction=[" | ".join(row) for row in predictions])


def _results(before: pd.DataFrame, after: pd.DataFrame, rounds: pd.DataFrame) -> dict[str, Metric]:
    images = after["image_digest"]
    estimates = {
        "accuracy_before": clustered_rate(before["score"], images),
        "accuracy": clustered_rate(after["score"], images),
        "gain": clustered_change(after["score"], before["score"], images),
        "test_loss_before": clustered_mean(before["loss"], images).within(0, None),
        "test_loss": clustered_mean(after["loss"], images).within(0, None),
        "test_loss_change": clustered_difference(after["loss"], before["loss"], images),
    }
    results: dict[str, Metric] = {}
    for name, estimate in estimates.items():
        results |= estimate.named(name)
    return results | {
        "final_loss": rounds["loss"].iloc[-1],
        "tokens": rounds["tokens"].mean(),
        "bytes": after["bytes"].mean(),
        "positions": rounds["positions"].mean(),
        "seconds": rounds["seconds"].sum(),
        **{name: int(rounds[name].sum()) for name in rounds if "bytes" in name or name == "examples"},
    }
