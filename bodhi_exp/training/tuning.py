"""Fine-tuning runs that keep no files: those inside another task, and ResSFL's on public images."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.data.vqa.base import NEUTRAL, Question
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.training.checkpoints import Checkpoints
from bodhi_exp.training.regularisers import ResSfl
from bodhi_exp.training.run import Run
from bodhi_exp.vlm.adapters import Adapter
from bodhi_exp.vlm.answers import Answerer

_PUBLIC_QUESTIONS = (NEUTRAL, "What is the main color?", "How many people are there?", "Is this indoors?")


def _trained(run: Run) -> tuple[Adapter, Tensors]:
    """Return the one adapter, or the first client's, and that client's state."""
    with TemporaryDirectory() as folder:
        run = pretrained(replace(run, plan=replace(run.plan, folder=Path(folder))))
        run.prepare("in_process")
        run.train("in_process")
        rounds, rank = run.plan.schedule.rounds, run.plan.paradigm.client_ranks[0]
        state, _ = Checkpoints(run.plan.folder, rank).state(rounds)
        return next(iter(run.adapters(rounds).values())), state


def tuned_adapter(run: Run) -> Adapter:
    """Train in this process. Return the one adapter, or the first client's."""
    return _trained(run)[0]


def _public_questions(pipeline: VlmPipeline) -> list[Question]:
    """Public images have no answers, so the undefended model gives its own."""
    photos, plain = pipeline.stages.public.photos, pipeline.undefended()
    asked = [Question(f"{p.name} {text}", p, text) for p in photos for text in _PUBLIC_QUESTIONS]
    answers = Answerer(plain.vlm, plain.cache)([plain.prompt(plain.visual(Request.of(q))) for q in asked])
    return [
        replace(question, answers=(answer.text,)) for question, answer in zip(asked, answers, strict=True)
    ]


def pretrained(run: Run) -> Run:
    """Return the run with starting weights trained on public images, if its regulariser asks for them."""
    plan, settings = run.plan, run.plan.regulariser
    if not isinstance(settings, ResSfl) or not settings.pretrains:
        return run
    first = Run.of(
        _public_questions(plan.pipeline),
        replace(plan.pipeline, policy=KeepAll(), redaction=None),  # which may need annotations
        plan.folder,
        paradigm=replace(plan.paradigm, clients=1, dirichlet=None),
        schedule=replace(plan.schedule, rounds=1, steps=settings.pretraining_steps, accumulation=1),
        lora=plan.lora,
        regulariser=replace(
            settings, weight=settings.pretraining_weight, every=1, rate=1.0, pretraining_steps=0
        ),
    )
    adapter, state = _trained(first)
    return replace(run, plan=replace(plan, start=adapter, penalty_start=state))


def cached_adapter(run: Run) -> Adapter:
    """Return the adapter that a run gives, training it unless it is cached."""
    plan, pipeline = run.plan, run.plan.pipeline
    client = pipeline.key(), describe(plan.regulariser)
    regions = [q.photo.annotation and repr(q.photo.annotation.regions) for shard in run.shards for q in shard]
    key = digest(plan.settings, client, regions, code_digest(tuned_adapter), pipeline.vlm.device.type)

    def train() -> Tensors:
        adapter = tuned_adapter(run)
        return adapter.weights | adapter.stages

    return run.adapter_of(pipeline.cache.fetch("adapters", key, train))
