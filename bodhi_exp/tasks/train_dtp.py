"""Train the Dynamic Threshold Predictor (DTP), which chooses the visual tokens to drop for each question."""

from collections.abc import Sequence
from typing import Any

from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import at_least, positive, require
from bodhi_exp.core.progress import track, unwatched
from bodhi_exp.data.vqa.base import QuestionSource
from bodhi_exp.data.vqa.content import content_of, fold_of
from bodhi_exp.data.vqa.selection import at_most, data_counts, questions_of
from bodhi_exp.pruning.checkpoint import Checkpoint, Description, ModelStamp, make_room
from bodhi_exp.pruning.side_encoders import SideEncoders
from bodhi_exp.pruning.training.distillation import StudentSchedule
from bodhi_exp.pruning.training.teacher import Teacher
from bodhi_exp.pruning.training.trainer import Trainer, validation_auroc
from bodhi_exp.reporting.pruning_training import training_page
from bodhi_exp.sensitivity.head_data import Labelled, SensitivityData
from bodhi_exp.tasks.base import Context, Metric, Outcome, ready
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.memory import memory_gb
from bodhi_exp.vlm.questions import check_questions

STUDENT: dict[str, Any] = {"borrowed_questions": 8, "off_topic": True, "epochs": 8}


def train_dtp(
    context: Context,
    vlm: Vlm,
    dataset: QuestionSource,
    sensitivity_data: SensitivityData,
    concepts: str | Sequence[str] = ("person",),
    *,
    folds: int = 1,
    teacher: Teacher = "attention",
    text_encoder: str = "google/siglip-base-patch16-224",
    patch_encoder: str = "facebook/dinov2-small",
    max_questions: int | None = 3000,
    oracle_questions: int | None = 500,
    oracle_ratios: Sequence[float] = (0.1, 0.2, 0.3, 0.5, 0.7),
    head_masks: bool = True,
    head_pooling: float = 0.2,
    head_epochs: int = 15,
    epochs: int = 20,
    batch_size: int = 32,
    learning_rate: float = 3e-4,
    validation: float = 0.15,
    borrowed_questions: int = 0,
    off_topic: bool = False,
) -> Outcome:
    """Train a pruner and save its checkpoint: one network on all images and, with `folds`, one for each fold.

    The VLM ranks each question's tokens (the teacher) and shows how many can go (the oracle). A sensitivity
    head is trained on labelled images, and a small student learns to imitate the teacher and the oracle.
    `conf/task/train_dtp.yaml` explains the options. The defaults here are those of runs that were stored without
    `borrowed_questions` and `off_topic`; that file has `STUDENT`.
    """
    counts = {"folds": folds, "head_epochs": head_epochs, "epochs": epochs, "batch_size": batch_size}
    caps = {"max_questions": max_questions, "oracle_questions": oracle_questions}
    require(
        *(at_least(f"task.{name}", value, 1) for name, value in (counts | caps).items() if value is not None),
        at_least("task.borrowed_questions", borrowed_questions, 0),
        positive("task.learning_rate", learning_rate),
        (
            oracle_ratios and all(0 < r < 1 for r in oracle_ratios),
            f"task.oracle_ratios={oracle_ratios} must lie between 0 and 1.",
        ),
        (0 <= head_pooling <= 1, f"task.head_pooling={head_pooling} is a share of the patches: give 0 to 1."),
        (
            0 <= validation < 1,
            f"task.validation={validation} is a share of the images: give 0 or more, below 1.",
        ),
    )
    concepts = concept_list(concepts)
    available = questions_of(dataset, "train")
    questions = [available[index] for index in at_most(available, max_questions, "training")]
    check_questions(vlm, questions)
    labelled, held_out, unreadable = sensitivity_data.read(concepts)
    parts = [None, *range(folds)] if folds > 1 else [None]
    _require_enough({q.content for q in questions}, labelled, parts, folds, masks=head_masks)
    metrics: dict[str, Metric] = {
        **data_counts(dataset, "train", questions),
        "sensitivity_images": len(labelled),
    }
    metrics["sensitivity_images_skipped"] = unreadable
    if context.dry_run:
        return ready(
            metrics, memory_gb(vlm, [text_encoder, patch_encoder], questions=questions, teacher=teacher)
        )

    make_room(context.folder)
    encoders = SideEncoders(text_encoder, patch_encoder, str(context.device))
    trainer = Trainer(vlm.to(context.device), encoders, context.cache.with_memory(), concepts, context.seed)
    widths = trainer.encode(questions)
    examples = trainer.examples(labelled, masks=head_masks)
    guidance = trainer.guide(questions, teacher, oracle_ratios, oracle_questions)
    guidance = trainer.lend(guidance, borrowed_questions) if borrowed_questions else guidance
    schedule = StudentSchedule(epochs, batch_size, learning_rate, validation)
    members, curves = [], []
    for fold in track(parts, "Training", len(parts)):
        outside = {
            content: example for content, example in examples.items() if fold_of(content, folds) != fold
        }
        watch = context.log if fold is None else unwatched
        head, head_curves = trainer.head(outside, widths.patch, head_epochs, head_pooling, watch)
        rows = [row for row, question in enumerate(questions) if fold_of(question.content, folds) != fold]
        member, student_curves = trainer.student(
            guidance.rows(rows), head, widths, schedule, watch, off_topic=off_topic
        )
        members.append(member)
        curves.append(head_curves | student_curves)

    description = Description(
        vlm=ModelStamp.of(vlm.name),
        vlm_type=vlm.model_type,
        text_encoder=ModelStamp.of(text_encoder),
        patch_encoder=ModelStamp.of(patch_encoder),
        widths=widths,
        concepts=concepts,
        folds=folds,
        training={
            "questions": len(questions),
            "teacher": teacher,
            "head_masks": head_masks,
            "borrowed_questions": borrowed_questions,
            "off_topic": off_topic,
            "seed": context.seed,
            **vlm.input_settings,
            **vars(schedule),
        },
    )
    checkpoint = Checkpoint(
        description, members, frozenset(examples) | {question.content for question in questions}
    )
    checkpoint.save(folder := context.folder / "checkpoint")

    unseen = trainer.examples(
        [image for image in held_out if content_of(image.photo) not in examples], masks=True
    )
    metrics |= {
        "checkpoint": str(folder.resolve()),
        "parameters": checkpoint.parameter_count,
        "head_auroc": validation_auroc(members[0].network.head, unseen.values()),
        "head_validation_images": len(unseen),
        "oracle_ratio": float(guidance.oracle.nanmean()),
    }
    page = training_page(metrics, curves[0], guidance.oracle, description)
    return Outcome(
        metrics, page, ["checkpoint", "parameters", "questions", "head_auroc", "oracle_ratio"], curves[0]
    )


def _require_enough(
    images: set[str], labelled: Sequence[Labelled], parts: Sequence[int | None], folds: int, *, masks: bool
) -> None:
    """Refuse now what would fail after hours of encoding."""
    for fold in parts:
        where = "" if fold is None else f" outside fold {fold}"
        fewer = "" if fold is None else ", or lower task.folds"
        usable = [image for image in labelled if fold_of(content_of(image.photo), folds) != fold]
        has_background = any(not image.sensitive or (masks and image.photo.annotation) for image in usable)
        require(
            (
                any(fold_of(image, folds) != fold for image in images),
                f"No question is{where}: add some{fewer}.",
            ),
            (
                any(image.sensitive for image in usable),
                f"No labelled image{where} is sensitive: add some to sensitivity_data{fewer}.",
            ),
            (
                has_background or not usable,
                f"Every labelled image{where} is sensitive: add others to sensitivity_data{fewer}.",
            ),
        )
