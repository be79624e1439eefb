"""Tune LoRA adapters behind a frozen pruner, in one of four paradigms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.client.stages import Place, Stages
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import at_least, positive, require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.core.intervals import clustered_change, clustered_difference, clustered_mean, clustered_rate
from bodhi_exp.core.progress import batches, track
from bodhi_exp.core.torchrun import torchrun_rank
from bodhi_exp.data.plants import Plant, planted
from bodhi_exp.data.vqa.base import QuestionSource
from bodhi_exp.data.vqa.selection import data_counts, questions_of
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.pruning.pruner import prune
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.redaction.shares import REDACTION_HEADLINE, redaction_shares
from bodhi_exp.reporting.finetune import adapter_sentences, finetune_page, regulariser_sentence, with_budget
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.base import Context, Metric, Outcome, ready
from bodhi_exp.tasks.unused import Unused, because, of_stages
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.budget import Budget
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.training.regularisers import Regulariser
from bodhi_exp.training.run import Run, Transport
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.training.shards import hold_out
from bodhi_exp.training.tuning import pretrained
from bodhi_exp.vlm.adapters import Adapter
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.questions import check_questions

WRITES = ("questions.csv",)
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


def unused(paradigm: Paradigm, channel: Transport, **arguments: Any) -> dict[str, Unused]:
    """Return the settings that these arguments leave unused."""
    alone = channel == "in_process" or not paradigm.has_server
    stages, regulariser = of_stages(**arguments), arguments["regulariser"]
    if regulariser and regulariser.pretrains:
        stages.pop("public_images", None)
    return stages | {
        **because("nothing is redacted", "concepts", when=arguments["redaction"] is None),
        **because("no party has a process of its own", "task.timeout", when=alone),
        **because(
            "no adapter is sent",
            "paradigm.adapter_bits",
            "paradigm.average_every",
            when=not paradigm.averages,
        ),
        **because("centralized training runs in one process", "task.channel", when=not paradigm.has_server),
        **because(
            "centralized training has no clients",
            "paradigm.clients",
            "paradigm.dirichlet",
            when=not paradigm.has_server,
        ),
    }


def finetune(
    context: Context,
    vlm: Vlm,
    dataset: QuestionSource,
    pruning: Policy,
    mechanism: Any,
    paradigm: Paradigm,
    schedule: Schedule,
    lora: Lora,
    force: bool = False,
    *,
    plant: Plant | None = None,
    redaction: Redaction | None = None,
    noise_regions: Redaction | None = None,
    denoise: bool = False,
    regulariser: Regulariser | None = None,
    concepts: str | Sequence[str] = ("person",),
    codec: Codec | None = None,
    public_images: str | None = None,
    channel: Transport = "processes",
    noise_at: Place = "tokens",
    record: bool = False,
    resume: str | None = None,
    shuffle_images: bool = False,
    round_questions: int = 32,
    test_loss: bool = True,
    batch_size: int = 32,
    timeout: float = 3600,
) -> Outcome:
    """Train, then score the model before and after on images that no party had.

    `conf/task/finetune.yaml` explains the options.
    """
    require(
        at_least("task.round_questions", round_questions, 0),
        at_least("task.batch_size", batch_size, 1),
        positive("task.timeout", timeout),
    )
    train, test = questions_of(dataset, "train"), questions_of(dataset, "test")
    if {question.content for question in train} & {question.content for question in test}:
        train, test = hold_out(train)  # the user named one split or subset, so it has to serve for both
    check_questions(vlm, [*train, *test])
    train, test = (planted(side, plant, context.seed) for side in (train, test))
    stages, cache = (
        Stages.of(mechanism, codec, public_images, noise_at, noise_regions, denoise),
        context.cache.with_memory(),
    )
    client = Pipeline(vlm.to(context.device), pruning, stages, cache, context.seed, redaction=redaction)
    client.check_photos(photos := [question.photo for question in (*train, *test)])
    run = Run.of(
        train, client, context.folder, paradigm=paradigm, schedule=schedule, lora=lora,
        record=record, control=shuffle_images, regulariser=regulariser,
    )  # fmt: skip
    pipeline = run.plan.pipeline
    metrics: dict[str, Metric] = {
        **data_counts(dataset, "test", test),
        "training_questions": len(train),
        "clients": len(run.shards),
        "questions_on_pruner_images": sum(
            isinstance(pruning, Trained) and pruning.trained.has_seen(question.origin) for question in test
        ),
    }
    earlier = existing_folder(resume, "task.resume") if resume else None
    if context.dry_run:
        run.check(channel, resume=earlier, fresh=force)
        budget = Budget(run, channel, batch_size)
        outcome = ready(metrics, round(max(budget.peaks.values()) / 1e9, 1))
        return replace(outcome, page=with_budget(outcome.page, budget))

    run.prepare(channel, resume=earlier, fresh=force)
    if torchrun_rank() is None:  # so that no client loads an encoder of its own
        for requests in batches(map(Request.of, track(run.trained_on(), "Encoding and pruning")), _AHEAD):
            pipeline.encode_ahead(requests)
            for request in requests:
                prune(pruning, pipeline.view(request.picture, request.question))
    pretrained(run).train(channel, timeout, context.log)
    if torchrun_rank():
        return Outcome({}, Page("This client has finished", ["Rank 0 scores the run."]))

    adapters = run.save(train)
    evaluator, first_few = Evaluator(test, batch_size), Evaluator(test[:round_questions], batch_size)
    before = _records(evaluator, pipeline, {"": None}, losses=test_loss)
    after = _records(evaluator, pipeline, adapters, losses=test_loss)
    rounds = pd.DataFrame(run.history())
    if round_questions:
        rounds["accuracy"] = [
            _records(first_few, pipeline, own, losses=False)["score"].mean() if own else math.nan
            for own in map(run.adapters, range(1, schedule.rounds + 1))
        ]
    metrics |= _results(before, after, rounds) | {"adapter": str(context.folder / "adapter")}
    series = {f"round/{name}": list(rounds[name]) for name in rounds}
    records = after.join(before[["prediction", "score", "loss"]].add_suffix("_before"))
    rounds.insert(0, "round", rounds.index + 1)
    metrics["stage_parameters"] = sum(values.numel() for values in pipeline.links.trainable().values())
    setting = [f"The model is {vlm.title}.", *pipeline.sentences()]
    setting += adapter_sentences(paradigm)
    metrics |= redaction_shares(redaction, photos, concept_list(concepts), cache)
    if regulariser:
        metrics |= {name: rounds[name].iloc[-1] for name in ("regulariser_value", "regulariser_baseline")}
        setting.append(regulariser_sentence(regulariser, metrics))
    page = finetune_page(paradigm.name, metrics, rounds, records, setting, control=shuffle_images)
    return Outcome(metrics, page, [*_HEADLINE, *REDACTION_HEADLINE, "adapter"], series)


def _records(
    evaluator: Evaluator, pipeline: Pipeline, adapters: Mapping[str, Adapter | None], *, losses: bool
) -> pd.DataFrame:
    """Where each client has its own adapter, a question's score and loss are their means."""
    runs = [
        evaluator.records(replace(pipeline, adapter=adapter), losses=losses).reindex(columns=_RECORD)
        for adapter in adapters.values()
    ]
    means = {name: sum(run[name] for run in runs) / len(runs) for name in ("score", "loss")}
    return runs[0].assign(
        **means, prediction=[" | ".join(row) for row in zip(*(r["prediction"] for r in runs), strict=True)]
    )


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
