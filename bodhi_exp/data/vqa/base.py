"""Questions, and the options that every source of them shares."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, Protocol, runtime_checkable

from bodhi_exp.core.errors import at_least, one_of, require
from bodhi_exp.core.identity import digest
from bodhi_exp.data.images import MAX_PIXELS, UnreadableImageError
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.content import content_of, split_of

Score = Literal["soft", "exact", "recall"]
Split = Literal["train", "test", "all"]

NEUTRAL = "What is in the picture?"  # for a photograph that comes with no question


@dataclass(frozen=True)
class Question:
    """A question about a photograph.

    Args:
        score: The official score for this question; a key of `vlm.scoring.SCORES`.
        kind: The group that it is reported in, such as "yes/no" or "open".
        attributes: Facts about the image that the data set gives, such as its "organ".
    """

    id: str
    photo: Photo
    text: str
    answers: tuple[str, ...]
    score: Score = "exact"
    kind: str = "all"
    attributes: Mapping[str, str] = field(default_factory=dict)

    @property
    def answer(self) -> str:
        """The most frequent answer."""
        return max(self.answers, key=self.answers.count, default="")

    @property
    def content(self) -> str:
        """Equal for all questions about the same pixels."""
        return content_of(self.photo)

    @property
    def origin(self) -> str:
        """The same before anything was planted in the image."""
        return content_of(self.photo.original)

    @property
    def key(self) -> str:
        """Equal for the same words about the same pixels. It names the random draws of a held-out question."""
        return f"{self.content} {self.text}"


Subsets = Mapping[str, Callable[[], Iterable[Question]]]


@runtime_checkable
class QuestionSource(Protocol):
    def questions(self, purpose: Split = "all") -> list[Question]:
        """Return the questions, image by image. `purpose` is the split to take if the user chose none."""

    def counts(self, purpose: Split = "all") -> dict[str, int]:
        """Return what was skipped, and any overlap between official subsets."""


def by_image(questions: Iterable[Question]) -> list[list[Question]]:
    groups = defaultdict(list)
    for question in questions:
        groups[question.content].append(question)
    return list(groups.values())


@dataclass(frozen=True, kw_only=True)
class VqaSource(ABC):
    """A VQA data set. A subclass lists its subsets; this class selects and checks their images.

    Args:
        subset: An official part, such as "val2014". By default, all those that have answers.
        split: Our own division by image content, 80% to 20%. "auto" trains on the one and tests on the
            other, or takes all of a `subset` that was named.
        limit: Use at most this many images.
        skip_unreadable: Skip and count missing or damaged images in place of stopping.
    """

    subset: str | None = None
    split: Literal["auto", "train", "test", "all"] = "auto"
    limit: int | None = None
    skip_unreadable: bool = False
    max_pixels: int = MAX_PIXELS

    subsets_share_images: ClassVar[bool] = False

    def __post_init__(self) -> None:
        known, problem = one_of("dataset.split", self.split, ["auto", "train", "test", "all"])
        require(
            (known, f"{problem} An official part is chosen with dataset.subset={self.split}."),
            at_least("dataset.limit", 1 if self.limit is None else self.limit, 1),
            at_least("dataset.max_pixels", self.max_pixels, 1),
        )

    @abstractmethod
    def subsets(self) -> Subsets:
        """Return a reader for each official part that is present."""

    def questions(self, purpose: Split = "all") -> list[Question]:
        return self._selection(purpose)[0]

    def counts(self, purpose: Split = "all") -> dict[str, int]:
        questions, skipped = self._selection(purpose)
        counts = {"images_skipped": skipped}
        if unanswered := sum(not question.answers for question in self._listing):
            counts["questions_without_answer"] = unanswered
        if self.subset is not None and self.subsets_share_images:
            others = (q for name, read in self.subsets().items() if name != self.subset for q in read())
            elsewhere = {group[0].content for group in self._readable(others) if group}
            counts["images_in_other_subsets"] = len({q.content for q in questions} & elsewhere)
        return counts

    def fingerprint(self) -> str:
        # "auto" may come to mean either side, and with a limit neither is a part of "all".
        sides: Sequence[Split] = ("all",) if self.limit is None else ("train", "test")
        chosen = [question for side in sides for question in self._select(side)[0]]
        return digest(
            [
                (
                    q.content,
                    q.text,
                    q.answers,
                    q.score,
                    repr(q.photo.annotation and q.photo.annotation.regions),
                )
                for q in chosen
            ]
        )

    @cached_property
    def _listing(self) -> list[Question]:
        subsets = self.subsets()
        if self.subset is not None:
            require(one_of("dataset.subset", self.subset, subsets))
        return [q for name, read in subsets.items() if self.subset in (None, name) for q in read()]

    def _readable(self, questions: Iterable[Question]) -> Iterator[list[Question]]:
        """Yield the questions about each file, or an empty list for a file that is skipped."""
        files = defaultdict(list)
        for question in questions:
            files[question.photo.name].append(question)
        for group in files.values():
            try:
                group[0].photo.check_header()
                content_of(group[0].photo)
            except UnreadableImageError:
                if not self.skip_unreadable:
                    raise
                group.clear()
            yield group

    @cached_property
    def _selections(self) -> dict[str, tuple[list[Question], int]]:
        return {}

    def _select(self, purpose: Split) -> tuple[list[Question], int]:
        automatic = purpose if self.subset is None else "all"
        split = automatic if self.split == "auto" else self.split
        if split not in self._selections:
            images: dict[str, list[Question]] = defaultdict(list)
            skipped = 0
            for group in self._readable(question for question in self._listing if question.answers):
                skipped += not group
                if group and split in ("all", split_of(group[0].content)):
                    images[group[0].content] += group
                if len(images) == self.limit:
                    break
            self._selections[split] = [q for group in images.values() for q in group], skipped
        return self._selections[split]

    def _selection(self, purpose: Split) -> tuple[list[Question], int]:
        require(
            (
                self._listing,
                "The data set has no question with an answer: check dataset.root and dataset.subset.",
            )
        )
        selection = self._select(purpose)
        require(
            (selection[0], "No readable image falls in this split: add images, or set dataset.split=all.")
        )
        return selection
