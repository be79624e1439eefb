"""Tune LoRA adapters behind a frozen pruner, in one of four paradigms."""

from collections.abc import Mapping, Sequence

import pandas as pd

from bodhi_exp.core.errors import at_least, positive, require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.core.progress import track
from bodhi_exp.core.torchrun import torchrun_rank
from bodhi_exp.data.vqa.base import Question, QuestionSource
from bodhi_exp.mechanisms.base import Mechanism
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.pruning.encoders import Store
from bodhi_exp.pruning.intervals import clustered_mean
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.reporting.finetune import finetune_page
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.base import Context, Metric, Outcome
from bodhi_exp.tasks.vqa import data_counts, dry_run, questions_of
from bodhi_exp.training.adapters import Adapter, Lora
from bodhi_exp.training.examiner import Examiner
from bodhi_exp.training.noising import Noising, Place
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.training.run import Run, Transport
from bodhi_exp.training.schedule import Schedule, hold_out
from bodhi_exp.vlm.base import Vlm

_HEADLINE = ["accuracy", "accuracy_before", "final_loss", "tokens", "bytes_up", "bytes_down", "seconds"]
_PARTY_OVERHEAD_GB = 1.0


def finetune(
    context: Context,
    vlm: Vlm,
    dataset: QuestionSource,
    pruning: Policy,
    mechanism: Mechanism,
    paradigm: Paradigm,
    schedule: Schedule,
    lora: Lora,
    force: bool = False,
    *,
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
    pruner = Pruner(pruning, vlm.to(context.device), Store(context.cache), context.seed)
    noising = Noising(mechanism, noise_at, context.seed)
    run = Run.of(
        train, pruner, context.cache, context.folder,
        paradigm=paradigm, schedule=schedule, lora=lora, noising=noising, record=record, control=shuffle_images,
    )  # fmt: skip
    metrics: dict[str, Metric] = {
        **data_counts(dataset, "test", test),
        "training_questions": len(train),
        "clients": len(run.shards),
        "questions_on_pruner_images": sum(
            isinstance(pruning, Trained) and pruning.trained.has_seen(question.content) for question in test
        ),
    }
    if context.dry_run:
        processes = len(run.ranks) if channel == "processes" else 0
        return dry_run(metrics, vlm, [], copies=1 + len(run.ranks), extra_gb=processes * _PARTY_OVERHEAD_GB)

    run.prepare(channel, resume=existing_folder(resume, "task.resume") if resume else None, fresh=force)
    if torchrun_rank() is None:  # so that no client loads an encoder of its own
        for question in track(run.trained_on(), "Encoding and pruning"):
            pruner(question.photo, question.text)
    run.train(channel, timeout)
    if torchrun_rank():
        return Outcome({}, Page("This client has finished", ["Rank 0 scores the run."]))

    adapters = run.save(train)
    examiner = Examiner(pruner, noising, run.plan.layout, batch_size)
    before = examiner.records(test, None, losses=test_loss)
    after = _records(examiner, test, adapters, losses=test_loss)
    rounds = pd.DataFrame(run.history())
    if round_questions:
        rounds["accuracy"] = [
            _records(examiner, test[:round_questions], run.adapters(number), losses=False)["score"].mean()
            for number in range(1, schedule.rounds + 1)
        ]
    metrics |= _results(before, after, rounds) | {"adapter": str(context.folder / "adapter")}
    series = {f"round/{name}": list(rounds[name]) for name in rounds}
    records = after.join(before[["prediction", "score", "loss"]].add_suffix("_before"))
    rounds.insert(0, "round", rounds.index + 1)
    page = finetune_page(paradigm.name, metrics, rounds, records, control=shuffle_images)
    return Outcome(metrics, page, [*_HEADLINE, "adapter"], series)


def _records(
    examiner: Examiner, questions: Sequence[Question], adapters: Mapping[str, Adapter], *, losses: bool
) -> pd.DataFrame:
    """Where each client has its own adapter, a question's score and loss are their means."""
    runs = [examiner.records(questions, adapter, losses=losses) for adapter in adapters.values()]
    means = {name: sum(run[name] for run in runs) / len(runs) for name in ("score", "loss")}
    return runs[0].assign(
        **means, prediction=[" | ".join(row) for row in zip(*(r["prediction"] for r in runs), strict=True)]
    )


def _results(before: pd.DataFrame, after: pd.DataFrame, rounds: pd.DataFrame) -> dict[str, Metric]:
    columns = {
        "accuracy_before": (before["score"], 0, 1),
        "accuracy": (after["score"], 0, 1),
        "gain": (after["score"] - before["score"], -1, 1),
        "test_loss_before": (before["loss"], 0, None),
        "test_loss": (after["loss"], 0, None),
        "test_loss_change": (after["loss"] - before["loss"], None, None),
    }
    results: dict[str, Metric] = {}
    for name, (values, *bounds) in columns.items():
        results |= clustered_mean(values, after["image_digest"]).within(*bounds).named(name)
    return results | {
        "final_loss": rounds["loss"].iloc[-1],
        "tokens": rounds["tokens"].mean(),
        "positions": rounds["positions"].mean(),
        "seconds": rounds["seconds"].sum(),
        **{name: int(rounds[name].sum()) for name in rounds if "bytes" in name or name == "examples"},
    }
