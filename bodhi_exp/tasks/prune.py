"""Measure a pruning policy against its baselines and peers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from bodhi_exp.client import probes, summary
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.client.timing import step_milliseconds
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.constraints import Count, CountOrZero, PositiveShare
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import planted
from bodhi_exp.data.vqa.base import Question, QuestionSource
from bodhi_exp.data.vqa.selection import data_counts, questions_of
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.baselines import KeepAll, Random
from bodhi_exp.pruning.dtp import Fixed, Trained
from bodhi_exp.pruning.inside import InsideDecoder
from bodhi_exp.pruning.shuffled import ShuffledQuestion, other_questions
from bodhi_exp.redaction.shares import REDACTION_HEADLINE, redaction_shares
from bodhi_exp.reporting import pruning as report
from bodhi_exp.reporting.page import Block, Page
from bodhi_exp.reporting.pruning_pictures import mask_gallery
from bodhi_exp.tasks.base import Context, Metric, Outcome, ready
from bodhi_exp.tasks.client_task import ClientTask
from bodhi_exp.tasks.unused import Unused, of_client, of_concepts
from bodhi_exp.vlm.memory import memory_gb
from bodhi_exp.vlm.questions import check_questions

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


@dataclass(frozen=True, kw_only=True)
class prune(ClientTask):
    """Answers every question with the policy, with its peers at the same token count, and with no pruning.

    `conf/task/prune.yaml` explains the options.
    """

    dataset: QuestionSource
    peers: Mapping[str, Policy] = field(default_factory=dict)
    budgets: Sequence[PositiveShare] = ()
    sensitivity_checkpoint: str | None = None
    sensitive_images: CountOrZero = 0
    off_topic: bool = False
    shuffled_question: bool = True
    batch_size: Count = 32
    timed_questions: CountOrZero = 2
    examples: CountOrZero = 3

    writes = ("questions.csv",)

    def conditions(self) -> list[tuple[object, str]]:
        has_head = self.sensitivity_checkpoint or any(
            isinstance(policy, Trained) for policy in (self.pruning, *self.peers.values())
        )
        problem = "sensitive_images needs a trained head: set task.sensitivity_checkpoint."
        return [(has_head or not self.sensitive_images, problem)]

    @cached_property
    def _client(self) -> ClientSpec:
        return self.client_of(self.vlm)

    @cached_property
    def _peers(self) -> dict[str, Policy]:
        return {name: peer.on(self.vlm) for name, peer in self.peers.items()}

    @cached_property
    def _trained(self) -> list[Trained]:
        """The trained pruners among the policies. The first one's head scores each token's sensitivity."""
        scorers = [Fixed(checkpoint=self.sensitivity_checkpoint)] if self.sensitivity_checkpoint else []
        policies = *scorers, self.pruning.on(self.vlm), *self._peers.values()
        return [policy for policy in policies if isinstance(policy, Trained)]

    def unused(self) -> dict[str, Unused]:
        unused = of_client(self._client)
        if self.plant is None:
            unused |= of_concepts([question.photo for question in questions_of(self.dataset, "test")])
        return unused

    def _set_up(self, context: Context) -> tuple[VlmPipeline, list[Question], dict[str, Metric]]:
        """Return the client, the questions and their counts, once every policy is known to suit them."""
        pipeline = self._client.vlm_pipeline(context.cache, context.device, context.seed)
        questions = planted(questions_of(self.dataset, "test"), self.plant, context.seed)
        check_questions(self.vlm, questions)
        for policy in (pipeline.policy, *self._peers.values(), *self._trained[:1]):
            policy.check(pipeline.vlm)
            replace(pipeline, policy=policy).check_photos([question.photo for question in questions])
        checkpoints = [policy.trained for policy in self._trained]
        seen = sum(any(one.has_seen(question.origin) for one in checkpoints) for question in questions)
        counts = data_counts(self.dataset, "test", questions)
        return pipeline, questions, {**counts, "questions_on_training_images": seen}

    def dry_run(self, context: Context) -> Outcome:
        pipeline, questions, counts = self._set_up(context)
        side_models = []
        if self._trained:
            encoders = self._trained[0].encoders(context.device)
            side_models += [encoders.text_name, encoders.patch_name]
        for policy in (pipeline.policy, *self._peers.values()):
            if not isinstance(policy, Trained) and (name := getattr(policy, "text_encoder", None)):
                side_models.append(name)
        memory = memory_gb(self.vlm, side_models, questions=questions, batch_size=self.batch_size)
        return ready(counts, memory, f"The defence is {self._client.label}.")

    def run(self, context: Context) -> Outcome:
        pipeline, questions, metrics = self._set_up(context)
        pruning, concepts = pipeline.policy, concept_list(self.concepts)
        sensitivity = self._trained[0].sensitivity if self._trained else None
        evaluator = Evaluator(questions, self.batch_size, concepts, sensitivity)
        photos = [question.photo for question in questions]
        metrics |= redaction_shares(self.redaction, photos, concepts, pipeline.cache)

        # The references: the whole image, and none of it.
        unpruned = evaluator.records(pipeline.undefended(), "unpruned")
        blind = evaluator.question_only(pipeline)
        references = [unpruned, *blind]

        # The policy at each budget, against random pruning and its peers at the same number of tokens.
        policies = [pruning, *map(pruning.keeping, self.budgets)]
        cells = unpruned["kept"].str.count(r"(?<!\S)\d").mean()  # an overview's tokens are negative
        groups = [
            _at_equal_tokens(evaluator, replace(pipeline, policy=p), self._peers, cells) for p in policies
        ]
        records, random = groups[0][:2]
        metrics |= summary.against_baselines(records, random, unpruned, blind)

        # The control: does the policy gain from seeing the true question?
        shuffled = _with_other_questions(evaluator, pipeline, policies) if self.shuffled_question else []
        if shuffled:
            metrics |= summary.against_shuffled(records, shuffled[0])
        compared = [group + shuffled[at : at + 1] for at, group in enumerate(groups)]
        blocks = report.comparison_blocks(compared, references)

        # The paper's probes, and the cost.
        if self.sensitive_images:
            chosen = probes.most_sensitive(records, self.sensitive_images)
            metrics["accuracy_sensitive"] = float(records["score"][chosen].mean())
            blocks += report.subset_blocks(
                [run[chosen] for run in groups[0]], [run[chosen] for run in references]
            )
        if self.off_topic:
            figures, tables = _off_topic(evaluator, pipeline)
            metrics |= figures
            blocks += tables
        if self.timed_questions:
            steps = step_milliseconds(pipeline, questions[: self.timed_questions])
            metrics |= {f"{step}_ms": value for step, value in steps.items()}
            blocks.append(report.latency_block(steps, self.vlm.dtype, context.device.type))

        if self.examples:
            blocks.append(mask_gallery(pipeline, questions, records, self.examples))
        blocks += report.record_blocks(groups, references, shuffled)
        lead = report.lead(metrics, self.vlm.title, replace(pipeline, policy=KeepAll()).sentences())
        title = "Accuracy with no pruning" if type(pruning) is KeepAll else f"Pruning with {pruning.label}"
        return Outcome(metrics, Page(title, lead, blocks), _HEADLINE)


def _at_equal_tokens(
    evaluator: Evaluator, pipeline: VlmPipeline, peers: Mapping[str, Policy], cells: float
) -> list[pd.DataFrame]:
    """Run the pipeline's policy, then random pruning and the peers at its mean number of tokens in a layer."""
    policy, records = pipeline.policy, evaluator.records(pipeline)
    share = min(1.0, float(records["kept"].str.split().map(len).mean() / cells))
    share *= pipeline.thinning.mean_share(pipeline.vlm.depth) if pipeline.thinning else 1

    def matched(rival: Policy) -> Policy:
        floor = rival.min_tokens if isinstance(rival, InsideDecoder) else max(1, policy.min_tokens)
        return replace(rival, min_tokens=floor).keeping(share)

    rivals = [("random", Random(stage=policy.stage, keep_positions=policy.keep_positions)), *peers.items()]
    runs = [records]
    for name, rival in rivals:
        label = name + rival.caveat
        if label == policy.label:
            label += " (peer)"
        runs.append(evaluator.records(replace(pipeline, policy=matched(rival)), label))
    return runs


def _with_other_questions(
    evaluator: Evaluator, pipeline: VlmPipeline, policies: Sequence[Policy]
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


def _off_topic(evaluator: Evaluator, pipeline: VlmPipeline) -> tuple[dict[str, float], list[Block]]:
    probe = replace(evaluator, questions=probes.off_topic_questions(evaluator.questions, pipeline.seed))
    replies = pd.concat([probe.records(pipeline), probe.records(pipeline.undefended(), "unpruned")])
    rates = probes.off_topic_rates(replies)
    overall = rates[rates["kind"] == "all"].iloc[0]
    figures = {f"off_topic_{name}": float(overall[name]) for name in ("hallucination", "refusal", "tokens")}
    return figures, report.off_topic_blocks(rates, replies)
