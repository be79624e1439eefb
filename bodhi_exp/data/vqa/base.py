"""A question about a photograph, and what the tasks need of a data set of questions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.content import content_of

ScoreName = Literal["soft", "exact", "recall"]
Purpose = Literal["train", "test", "all"]

NEUTRAL = "What is in the picture?"  # for a photograph that comes with no question


@dataclass(frozen=True)
class Question:
    """A photograph, and any question about it. A plain one has the neutral question, and no answers.

    Args:
        score: The official score for this question; a key of `vlm.scoring.SCORES`.
        kind: The group that it is reported in, such as "yes/no" or "open".
        attributes: Facts about the image that the data set gives, such as its "organ".
        image_id: The image's number in another data set, by which that one's annotations are joined.
    """

    id: str
    photo: Photo
    text: str = NEUTRAL
    answers: tuple[str, ...] = ()
    score: ScoreName = "exact"
    kind: str = "all"
    attributes: Mapping[str, str] = field(default_factory=dict)
    image_id: str = ""

    @property
    def answer(self) -> str:
        """The most frequent answer."""
        return max(self.answers, key=self.answers.count, default="")

    @property
    def content(self) -> str:
        """A digest of the image's pixels, which all questions about that image share."""
        return content_of(self.photo)

    @property
    def origin(self) -> str:
        """The digest of the image's pixels before any secret was planted in it."""
        return content_of(self.photo.original)

    @property
    def key(self) -> str:
        """The image's digest and the question's words, which seed the draws of a held-out question."""
        return f"{self.content} {self.text}"


@runtime_checkable
class QuestionSource(Protocol):
    """Any data set of questions about images, as the tasks use one."""

    def questions(self, purpose: Purpose = "all") -> list[Question]:
        """Return the questions, image by image. `purpose` is the split to take if the user chose none."""

    def counts(self, purpose: Purpose = "all") -> dict[str, int]:
        """Return what was skipped, and any overlap between official subsets."""


def by_image(questions: Iterable[Question]) -> list[list[Question]]:
    """Group questions by their image's pixels, in the order in which the images first appear."""
    groups = defaultdict(list)
    for question in questions:
        groups[question.content].append(question)
    return list(groups.values())
