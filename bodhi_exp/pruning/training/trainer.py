"""The steps of training a pruner. Each keeps its results in the cache, so a stopped run resumes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.backbones.encoder import EncodedImage, encode_ahead, framed
from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.geometry import Grid, correspondence, coverage
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import Watch, batches, track
from bodhi_exp.core.tensorfile import tensor_digest
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.data.vqa.content import content_of
from bodhi_exp.data.vqa.selection import at_most
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.checkpoint import Member
from bodhi_exp.pruning.network import ThresholdPredictor, Widths, token_sensitivity
from bodhi_exp.pruning.side_encoders import SideEncoders
from bodhi_exp.pruning.training.distillation import Examples, StudentSchedule, distil
from bodhi_exp.pruning.training.examples import (
    BorrowedQuestion,
    borrowed_examples,
    off_topic_examples,
    own_examples,
    questions_to_borrow,
)
from bodhi_exp.pruning.training.oracle import AnsweredQuestion, oracle_ratios
from bodhi_exp.pruning.training.teacher import Teacher, attention_shares, importance
from bodhi_exp.sensitivity.head import HeadExample, SensitivityHead, patch_auroc, train_head
from bodhi_exp.sensitivity.head_data import Labelled
from bodhi_exp.vlm.answers import WINDOW, Answerer, answers_at_once
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix

Curves = dict[str, list[float]]


@dataclass(frozen=True)
class Targets:
    """The teacher's and the oracle's targets. A question's depend on no other, so folds can share them.

    Args:
        shares: The teacher's importance of each token, shape (questions, n).
        oracle: The oracle's ratio, or NaN where it was not asked, shape (questions,).
        grid: The commonest grid among the images, on which `shares` lie and the network is trained.
        borrowed: Questions that were asked of other images than their own.
    """

    questions: Sequence[Question]
    shares: Tensor
    oracle: Tensor
    grid: Grid
    borrowed: Sequence[BorrowedQuestion] = ()

    def about(self, keeps: Callable[[str], bool]) -> "Targets":
        """Return only the targets that involve no other images than those whose digests `keeps` accepts."""
        rows = [row for row, question in enumerate(self.questions) if keeps(question.content)]
        borrowed = [one for one in self.borrowed if keeps(one.image.content) and keeps(one.question.content)]
        questions = [self.questions[row] for row in rows]
        return Targets(questions, self.shares[rows], self.oracle[rows], self.grid, borrowed)


def _moved(shares: Tensor, source: Grid, grid: Grid) -> Tensor:
    if source == grid:
        return shares
    return functional.normalize(shares[correspondence(source, grid)], p=1, dim=0)


def _with_curves(state: dict[str, Tensor], curves: Curves) -> Entry:
    return state | {f"curve/{name}": torch.tensor(values) for name, values in curves.items()}


def _without_curves(entry: Entry) -> tuple[dict[str, Tensor], Curves]:
    curves = {
        name.removeprefix("curve/"): v.tolist() for name, v in entry.items() if name.startswith("curve/")
    }
    return {name: values for name, values in entry.items() if not name.startswith("curve/")}, curves


@dataclass(frozen=True)
class Trainer:
    """Runs the steps of a pruner's training, with the frozen models and the cache that they share."""

    vlm: Vlm
    encoders: SideEncoders
    cache: Cache
    concepts: Sequence[str]
    seed: int

    def _picture(self, photo: Photo) -> Picture:
        """Return a photograph as the pruner will get it."""
        return framed(self.vlm, Picture.of(photo))

    def encode(self, questions: Sequence[Question]) -> Widths:
        """Cache the image features, question embeddings and patches, and return their widths."""
        encode_ahead(self.vlm, (Picture.of(question.photo) for question in questions), self.cache)
        for question in track(questions, "Encoding", len(questions)):
            picture = self._picture(question.photo)
            widths = Widths(
                self.vlm.encoded(picture, self.cache).features.shape[-1],
                len(self.encoders.question(self.cache, question.text)),
                self.encoders.patches(self.cache, picture).shape[-1],
            )
        return widths

    def targets(
        self,
        questions: Sequence[Question],
        teacher: Teacher,
        ratios: Sequence[float],
        oracle_questions: int | None,
    ) -> Targets:
        """Answer each question unpruned, then ask the teacher and the oracle about that answer."""
        answerer, asked = Answerer(self.vlm, self.cache), set(at_most(questions, oracle_questions, "oracle"))
        shares, grids, oracle = list[Tensor](), list[Grid](), torch.full((len(questions),), math.nan)
        parts = list(batches(range(len(questions)), WINDOW * answers_at_once(self.vlm)))
        for rows in track(parts, "Teacher and oracle", len(parts)):
            images = [self.vlm.encoded(Picture.of(questions[row].photo), self.cache) for row in rows]
            prompts = [
                Prompt(VisualPrefix.of_cells(i), questions[r].text) for i, r in zip(images, rows, strict=True)
            ]
            answers = [answer.text for answer in answerer(prompts)]
            shares += importance(self.vlm, self.cache, prompts, answers, teacher)
            grids += [image.grid for image in images]
            trials = {
                row: AnsweredQuestion(questions[row], prompts[at], answers[at], shares[row])
                for at, row in enumerate(rows)
                if row in asked
            }
            oracle[list(trials)] = torch.tensor(
                oracle_ratios(list(trials.values()), answerer, ratios, Policy.min_tokens)
            )
        grid = Counter(grids).most_common(1)[0][0]
        moved = [_moved(own, source, grid) for own, source in zip(shares, grids, strict=True)]
        return Targets(questions, torch.stack(moved), oracle, grid)

    def with_borrowed(self, targets: Targets, count: int) -> Targets:
        """Add the teacher's targets for up to `count` other images' questions about each image."""

        def encoded(question: Question) -> EncodedImage:
            return self.vlm.encoded(Picture.of(question.photo), self.cache)

        images, borrowed = by_image(targets.questions), []
        features = torch.stack([encoded(own[0]).features.float().mean(dim=0) for own in images])
        pairs = zip(images, questions_to_borrow(images, features, count), strict=True)
        for (first, *_), others in track(pairs, "Borrowed questions", len(images)):
            if not others:
                continue
            image, texts = encoded(first), [other.text for other in others]
            shares = attention_shares(self.vlm, self.cache, VisualPrefix.of_cells(image), texts)
            for other, row in zip(others, shares, strict=True):
                borrowed.append(BorrowedQuestion(first, other, _moved(row, image.grid, targets.grid)))
        return replace(targets, borrowed=borrowed)

    def head_examples(self, images: Sequence[Labelled], *, masks: bool) -> dict[str, HeadExample]:
        """Return the sensitivity head's training examples, by image digest."""
        examples = {}
        for image in track(images, "Encoding labelled images", len(images)):
            picture = self._picture(image.photo)
            patches = self.encoders.patches(self.cache, picture)
            mask = picture.mask(self.concepts) if masks else None
            covered = None if mask is None else coverage(mask, (patches.shape[0], patches.shape[1]))
            examples[content_of(image.photo)] = HeadExample(patches.flatten(0, 1), image.sensitive, covered)
        return examples

    def head(
        self, examples: dict[str, HeadExample], width: int, epochs: int, pooled_share: float, watch: Watch
    ) -> tuple[SensitivityHead, Curves]:
        """Return the sensitivity head and its loss curve, training it unless it is cached."""

        def train() -> Entry:
            head, curve = train_head(
                list(examples.values()), epochs=epochs, pooled_share=pooled_share, seed=self.seed, watch=watch
            )
            return _with_curves(head.state_dict(), {"head_loss": curve})

        labels = [
            (c, e.sensitive, e.coverage is not None and tensor_digest(c=e.coverage))
            for c, e in examples.items()
        ]
        settings = code_digest(train_head), epochs, pooled_share, self.seed
        key = digest(self.encoders.patch_identity, labels, settings)
        state, curves = _without_curves(self.cache.fetch("heads", key, train))
        head = SensitivityHead(width)
        head.load_state_dict(state)
        return head.eval().requires_grad_(False), curves

    def student(
        self,
        targets: Targets,
        head: SensitivityHead,
        widths: Widths,
        schedule: StudentSchedule,
        watch: Watch,
        *,
        off_topic: bool,
    ) -> tuple[Member, Curves]:
        """Return the pruner's network and its loss curves, training it unless it is cached."""
        examples = own_examples(targets.questions, targets.shares, targets.oracle)
        examples += borrowed_examples(targets.borrowed)
        if off_topic:
            examples += off_topic_examples(targets.questions, targets.shares.shape[1], self.seed)
        pictures = [self._picture(example.image.photo) for example in examples]
        sensitivity = {
            content: token_sensitivity(head, self.encoders.patches(self.cache, picture), targets.grid)
            for content, picture in {picture.content: picture for picture in pictures}.items()
        }

        def features(row: int) -> Tensor:
            image = self.vlm.encoded(pictures[row], self.cache)
            return image.features[correspondence(image.grid, targets.grid)]

        stacked = Examples(
            [example.image.content for example in examples],
            features,
            torch.stack([self.encoders.question(self.cache, example.text) for example in examples]),
            torch.stack([sensitivity[picture.content] for picture in pictures]),
            torch.stack([example.utility for example in examples]),
            torch.tensor([example.ratio for example in examples]),
            torch.tensor([example.oracle for example in examples]),
        )
        network = ThresholdPredictor(widths)
        network.head = head

        def train() -> Entry:
            logits, curves = distil(network, stacked, schedule, self.seed, watch)
            return _with_curves(network.state_dict() | {"ratio_logits": logits}, curves)

        tensors = {name: value for name, value in vars(stacked).items() if isinstance(value, Tensor)}
        causes = self.vlm.identity("encode"), stacked.images, tensor_digest(**tensors, **head.state_dict())
        key = digest(causes, code_digest(distil), vars(schedule), self.seed)
        state, curves = _without_curves(self.cache.fetch("students", key, train))
        logits = state.pop("ratio_logits")[: len(targets.questions)]  # a budget is for real questions
        network.load_state_dict(state)
        return Member(network.eval().requires_grad_(False), logits), curves


def validation_auroc(head: SensitivityHead, examples: Iterable[HeadExample]) -> float:
    """Return the head's area under the ROC curve over the patches of the examples that have masks."""
    masked = [
        (head(example.patches), example.coverage) for example in examples if example.coverage is not None
    ]
    return patch_auroc([scores for scores, _ in masked], [covered for _, covered in masked])
