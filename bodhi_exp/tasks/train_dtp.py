"""Train the Dynamic Threshold Predictor (DTP), which chooses the visual tokens to drop for each question."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from pydantic import Field

from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.constraints import Count, CountOrZero, Fraction, Positive, Share, ShareBelowOne
from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import track, unwatched
from bodhi_exp.data.vqa.base import Question, QuestionSource
from bodhi_exp.data.vqa.content import content_of, fold_of
from bodhi_exp.data.vqa.selection import at_most, data_counts, questions_of
from bodhi_exp.pruning.checkpoint import Checkpoint, Description, ModelStamp, make_room
from bodhi_exp.pruning.network import Widths
from bodhi_exp.pruning.side_encoders import SideEncoders
from bodhi_exp.pruning.training.distillation import StudentSchedule
from bodhi_exp.pruning.training.teacher import Teacher
from bodhi_exp.pruning.training.trainer import Trainer, validation_auroc
from bodhi_exp.reporting.pruning_training import training_page
from bodhi_exp.sensitivity.head_data import Labelled, SensitivityData
from bodhi_exp.tasks.base import Context, Metric, Outcome, Task, ready
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.memory import memory_gb
from bodhi_exp.vlm.questions import check_questions


@dataclass(frozen=True, kw_only=True)
class train_dtp(Task):
    """Trains a pruner and saves its checkpoint: one network on all images and, with `folds`, one for each fold.

    The VLM ranks each question's tokens (the teacher) and shows how many can go (the oracle). A sensitivity
    head is trained on labelled images, and a small student learns to imitate the teacher and the oracle.
    `conf/task/train_dtp.yaml` explains the options.
    """

    vlm: Vlm
    dataset: QuestionSource
    sensitivity_data: SensitivityData
    concepts: str | Sequence[str] = ("person",)
    folds: Count = 1
    teacher: Teacher = "attention"
    text_encoder: str = "google/siglip-base-patch16-224"
    patch_encoder: str = "facebook/dinov2-small"
    max_questions: Count | None = 3000
    oracle_questions: Count | None = 500
    oracle_ratios: Annotated[Sequence[Fraction], Field(min_length=1)] = (0.1, 0.2, 0.3, 0.5, 0.7)
    head_masks: bool = True
    head_pooling: Share = 0.2
    head_epochs: Count = 15
    epochs: Count = 8
    batch_size: Count = 32
    learning_rate: Positive = 3e-4
    validation: ShareBelowOne = 0.15
    borrowed_questions: CountOrZero = 8
    off_topic: bool = True

    @property
    def _left_out(self) -> list[int | None]:
        """The fold that each network leaves out, which for the first is none."""
        return [None, *range(self.folds)] if self.folds > 1 else [None]

    def _is_outside(self, fold: int | None, content: str) -> bool:
        return fold_of(content, self.folds) != fold

    @property
    def _schedule(self) -> StudentSchedule:
        return StudentSchedule(self.epochs, self.batch_size, self.learning_rate, self.validation)

    def _require_enough(self, questions: Sequence[Question], labelled: Sequence[Labelled]) -> None:
        """Refuse now what would fail after hours of encoding."""
        for fold in self._left_out:
            where, fewer = ("", "") if fold is None else (f" outside fold {fold}", ", or lower task.folds")
            usable = [image for image in labelled if self._is_outside(fold, content_of(image.photo))]
            has_questions = any(self._is_outside(fold, question.content) for question in questions)
            has_sensitive = any(image.sensitive for image in usable)
            has_others = any(
                not one.sensitive or (self.head_masks and one.photo.annotation) for one in usable
            )
            advice = f"to sensitivity_data{fewer}"
            require(
                (has_questions, f"No question is{where}: add some{fewer}."),
                (has_sensitive, f"No labelled image{where} is sensitive: add some {advice}."),
                (has_others or not usable, f"Every labelled image{where} is sensitive: add others {advice}."),
            )

    def _read(self) -> tuple[list[Question], list[Labelled], list[Labelled], dict[str, Metric]]:
        """Return the questions, the labelled images for training and for validation, and their counts."""
        available = questions_of(self.dataset, "train")
        questions = [available[index] for index in at_most(available, self.max_questions, "training")]
        check_questions(self.vlm, questions)
        labelled, held_out, unreadable = self.sensitivity_data.read(concept_list(self.concepts))
        self._require_enough(questions, labelled)
        counts: dict[str, Metric] = {
            **data_counts(self.dataset, "train", questions),
            "sensitivity_images": len(labelled),
            "sensitivity_images_skipped": unreadable,
        }
        return questions, labelled, held_out, counts

    def dry_run(self, context: Context) -> Outcome:
        questions, *_, counts = self._read()
        side_models = [self.text_encoder, self.patch_encoder]
        return ready(counts, memory_gb(self.vlm, side_models, questions=questions, teacher=self.teacher))

    def run(self, context: Context) -> Outcome:
        questions, labelled, held_out, metrics = self._read()
        make_room(context.folder)
        vlm, cache = self.vlm.to(context.device), context.cache.with_memory()
        encoders = SideEncoders(self.text_encoder, self.patch_encoder, str(context.device))
        trainer = Trainer(vlm, encoders, cache, concept_list(self.concepts), context.seed)

        widths = trainer.encode(questions)
        examples = trainer.head_examples(labelled, masks=self.head_masks)
        targets = trainer.targets(questions, self.teacher, self.oracle_ratios, self.oracle_questions)
        if self.borrowed_questions:
            targets = trainer.with_borrowed(targets, self.borrowed_questions)

        members, curves = [], []
        for fold in track(self._left_out, "Training", len(self._left_out)):
            learns_from, watch = partial(self._is_outside, fold), context.log if fold is None else unwatched
            own = {content: example for content, example in examples.items() if learns_from(content)}
            head, head_curves = trainer.head(own, widths.patch, self.head_epochs, self.head_pooling, watch)
            member, student_curves = trainer.student(
                targets.about(learns_from), head, widths, self._schedule, watch, off_topic=self.off_topic
            )
            members.append(member)
            curves.append(head_curves | student_curves)

        description, folder = (
            self._description(widths, len(questions), context.seed),
            context.folder / "checkpoint",
        )
        trained_on = frozenset(examples) | {question.content for question in questions}
        checkpoint = Checkpoint(description, members, trained_on)
        checkpoint.save(folder)

        held_out = [image for image in held_out if content_of(image.photo) not in examples]
        unseen = trainer.head_examples(held_out, masks=True)
        metrics |= {
            "checkpoint": str(folder.resolve()),
            "parameters": checkpoint.parameter_count,
            "head_auroc": validation_auroc(members[0].network.head, unseen.values()),
            "head_validation_images": len(unseen),
            "oracle_ratio": float(targets.oracle.nanmean()),
        }
        page = training_page(metrics, curves[0], targets.oracle, description)
        headline = ["checkpoint", "parameters", "questions", "head_auroc", "oracle_ratio"]
        return Outcome(metrics, page, headline, curves[0])

    def _description(self, widths: Widths, questions: int, seed: int) -> Description:
        return Description(
            vlm=ModelStamp.of(self.vlm.name),
            vlm_type=self.vlm.model_type,
            text_encoder=ModelStamp.of(self.text_encoder),
            patch_encoder=ModelStamp.of(self.patch_encoder),
            widths=widths,
            concepts=concept_list(self.concepts),
            folds=self.folds,
            training={
                "questions": questions,
                "teacher": self.teacher,
                "head_masks": self.head_masks,
                "borrowed_questions": self.borrowed_questions,
                "off_topic": self.off_topic,
                "seed": seed,
                **self.vlm.input_settings,
                **vars(self._schedule),
            },
        )
