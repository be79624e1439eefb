"""Measure a pruning policy against its baselines and peers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from bodhi_exp.client import probes, summary
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.timing import step_milliseconds
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import Plant, planted
from bodhi_exp.data.vqa.base import QuestionSource
from bodhi_exp.data.vqa.selection import data_counts, questions_of
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.baselines import KeepAll, Random
from bodhi_exp.pruning.dtp import Fixed, Trained
from bodhi_exp.pruning.inside import InsideDecoder
from bodhi_exp.pruning.shuffled import ShuffledQuestion, other_questions
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.redaction.shares import REDACTION_HEADLINE, redaction_shares
from bodhi_exp.reporting import pruning as report
from bodhi_exp.reporting.page import Block, Page
from bodhi_exp.reporting.pruning_pictures import mask_gallery
from bodhi_exp.tasks.base import Context, Metric, Outcome, ready
from bodhi_exp.tasks.unused import Unused, of_stages
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.memory import memory_gb
from bodhi_exp.vlm.questions import check_questions

WRITES = ("questions.csv",)
_HEADLINE = [
    "accuracy",
    "accuracy_unpruned",
    "accuracy_random",
    "accuracy_question_only",
    "kept_fraction",
    "bytes",
    *REDACTION_HEADLINE,
    "questions",
]


def unused(**arguments: Any) -> dict[str, Unused]:
    """Return the settings that these arguments leave unused."""
    return of_stages(**arguments)


def prune(
    context: Context,
    vlm: Vlm,
    dataset: QuestionSource,
    pruning: Policy,
    concepts: str | Sequence[str] = ("person",),
    *,
    plant: Plant | None = None,
    mechanism: Any = None,
    redaction: Redaction | None = None,
    noise_regions: Redaction | None = None,
    denoise: bool = False,
    codec: Codec | None = None,
    public_images: str | None = None,
    peers: Mapping[str, Policy] | None = None,
    budgets: Sequence[float] = (),
    sensitivity_checkpoint: str | None = None,
    sensitive_images: int = 0,
    off_topic: bool = False,
    shuffled_question: bool = True,
    batch_size: int = 32,
    timed_questions: int = 2,
    examples: int = 3,
) -> Outcome:
    """Answer every question with the policy, with its peers at the same token count, and with no pruning.

    `conf/task/prune.yaml` explains the options.
    """
    pruning, peers = pruning.on(vlm), {name: peer.on(vlm) for name, peer in (peers or {}).items()}
    scorer = Fixed(checkpoint=sensitivity_checkpoint) if sensitivity_checkpoint else None
    trained = [policy for policy in (scorer, pruning, *peers.values()) if isinstance(policy, Trained)]
    optional = {
        "sensitive_images": sensitive_images,
        "timed_questions": timed_questions,
        "examples": examples,
    }
    require(
        at_least("task.batch_size", batch_size, 1),
        *(at_least(f"task.{name}", value, 0) for name, value in optional.items()),
        (
            all(0 < share <= 1 for share in budgets),
            f"task.budgets={budgets} are shares to keep: give above 0 to 1.",
        ),
        (
            trained or not sensitive_images,
            "task.sensitive_images needs a trained head: set task.sensitivity_checkpoint.",
        ),
    )
    stages = Stages.of(mechanism, codec, public_images, "tokens", noise_regions, denoise)
    pipeline = Pipeline(vlm, pruning, stages, context.cache.with_memory(), context.seed, redaction=redaction)
    questions = planted(questions_of(dataset, "test"), plant, context.seed)
    check_questions(vlm, questions)
    photos = [question.photo for question in questions]
    for policy in (pruning, *peers.values(), *trained[:1]):
        policy.check(vlm.to(context.device))
        replace(pipeline, policy=policy).check_photos(photos)
    seen = sum(any(policy.trained.has_seen(question.origin) for policy in trained) for question in questions)
    metrics: dict[str, Metric] = {
        **data_counts(dataset, "test", questions),
        "questions_on_training_images": seen,
    }
    if context.dry_run:
        encoders = [policy.encoders(context.device) for policy in trained[:1]]
        names = [name for pair in encoders for name in (pair.text_name, pair.patch_name)]
        clips = [
            getattr(one, "text_encoder", None) for one in (pruning, *peers.values()) if one not in trained
        ]
        names += filter(None, clips)
        return ready(metrics, memory_gb(vlm, names, questions=questions, batch_size=batch_size))

    metrics |= redaction_shares(redaction, photos, concept_list(concepts), pipeline.cache)
    sensitivity = trained[0].sensitivity if trained else None
    evaluator = Evaluator(questions, batch_size, concept_list(concepts), sensitivity)
    references = [evaluator.records(pipeline.undefended(), "unpruned"), *evaluator.question_only(pipeline)]
    policies = [pruning, *map(pruning.keeping, budgets)]
    cells = references[0]["kept"].str.count(r"(?<!\S)\d").mean()  # an overview's tokens are negative
    groups = [
        _at_equal_tokens(evaluator, replace(pipeline, policy=policy), peers, cells) for policy in policies
    ]
    records, random = groups[0][:2]
    metrics |= summary.against_baselines(records, random, references[0], references[1:])
    shuffled = _with_other_questions(evaluator, pipeline, policies) if shuffled_question else []
    if shuffled:
        metrics |= summary.against_shuffled(records, shuffled[0])

    compared = [group + shuffled[at : at + 1] for at, group in enumerate(groups)]
    blocks: list[Block] = [*report.comparison_blocks(compared, references)]
    if sensitive_images:
        chosen = probes.most_sensitive(records, sensitive_images)
        metrics["accuracy_sensitive"] = float(records["score"][chosen].mean())
        blocks += report.subset_blocks(
            [run[chosen] for run in groups[0]], [run[chosen] for run in references]
        )
    if off_topic:
        figures, tables = _off_topic(evaluator, pipeline)
        metrics |= figures
        blocks += tables
    if timed_questions:
        steps = step_milliseconds(pipeline, questions[:timed_questions])
        metrics |= {f"{step}_ms": value for step, value in steps.items()}
        blocks.append(report.latency_block(steps, vlm.dtype, context.device.type))
    if examples:
        blocks.append(mask_gallery(pipeline, questions, records, examples))
    blocks += report.record_blocks(groups, references, shuffled)
    lead = report.lead(metrics, vlm.title, replace(pipeline, policy=KeepAll()).sentences())
    title = "Accuracy with no pruning" if type(pruning) is KeepAll else f"Pruning with {pruning.label}"
    return Outcome(metrics, Page(title, lead, blocks), _HEADLINE)


def _at_equal_tokens(
    evaluator: Evaluator, pipeline: Pipeline, peers: Mapping[str, Policy], cells: float
) -> list[pd.DataFrame]:
    """Run the pipeline's policy, then random pruning and the peers at its mean number of tokens in a layer."""
    policy, records = pipeline.policy, evaluator.records(pipeline)
    share = min(1.0, float(records["kept"].str.split().map(len).mean() / cells))
    share *= pipeline.thinning.mean_share(pipeline.vlm.depth) if pipeline.thinning else 1

    def matched(rival: Policy) -> Policy:
        floor = rival.min_tokens if isinstance(rival, InsideDecoder) else max(1, policy.min_tokens)
        return replace(rival, min_tokens=floor).keeping(share)

    random = Random(stage=policy.stage, keep_positions=policy.keep_positions)
    return [records] + [
        evaluator.records(
            replace(pipeline, policy=matched(rival)),
            name + rival.caveat + " (peer)" * (name + rival.caveat == policy.label),
        )
        for name, rival in [("random", random), *peers.items()]
    ]


def _with_other_questions(
    evaluator: Evaluator, pipeline: Pipeline, policies: Sequence[Policy]
) -> list[pd.DataFrame]:
    """Run each policy on other images' questions; none, if they ignore questions or there are no others."""
    questions, swaps = evaluator.questions, other_questions(evaluator.questions, pipeline.seed)
    controls = [ShuffledQuestion.of(policy, swaps) for policy in policies]
    views = (pipeline.view(Picture.of(question.photo), question.text) for question in questions)
    if not swaps or not (isinstance(pipeline.policy, Trained) or any(map(controls[0].changes, views))):
        return []
    shown = [swaps[question.origin, question.text] for question in questions]
    return [
        evaluator.records(replace(pipeline, policy=control)).assign(question_shown=shown)
        for control in controls
    ]


def _off_topic(evaluator: Evaluator, pipeline: Pipeline) -> tuple[dict[str, float], list[Block]]:
    probe = replace(evaluator, questions=probes.off_topic_questions(evaluator.questions, pipeline.seed))
    replies = pd.concat([probe.records(pipeline), probe.records(pipeline.undefended(), "unpruned")])
    rates = probes.off_topic_rates(replies)
    overall = rates[rates["kind"] == "all"].iloc[0]
    figures = {f"off_topic_{name}": float(overall[name]) for name in ("hallucination", "refusal", "tokens")}
    return figures, report.off_topic_blocks(rates, replies)
