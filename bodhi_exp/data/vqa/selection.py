"""Taking questions from a data set."""

from collections import defaultdict
from collections.abc import Sequence

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import stream
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.photos import PhotoSource, scale_metrics
from bodhi_exp.data.vqa.base import Purpose, Question, QuestionSource, by_image


def questions_of(dataset: QuestionSource | PhotoSource, purpose: Purpose) -> list[Question]:
    """Return a data set's questions for training or testing, or raise if it has only photographs."""
    remedy = "choose one such as dataset=vqav2, or dataset=vqa_table for your own"
    if not isinstance(dataset, QuestionSource):
        raise InputError(f"This task needs a data set of questions: {remedy}.")
    return dataset.questions(purpose)


def data_counts(
    dataset: QuestionSource, purpose: Purpose, questions: Sequence[Question]
) -> dict[str, int | str]:
    """Return the numbers of questions and images, what the data set skipped and its scale, as metrics."""
    return {
        "questions": len(questions),
        "images": len({q.content for q in questions}),
        **dataset.counts(purpose),
        **scale_metrics(question.photo for question in questions),
    }


def questions_or_photos(dataset: QuestionSource | PhotoSource) -> list[Question]:
    """Return all questions. A photograph gets a neutral one, and the subfolder that it lies in as an attribute."""
    if not isinstance(dataset, PhotoSource):
        return questions_of(dataset, "all")
    questions = []
    for photo in dataset.photos():
        folder, inside, _ = photo.name.partition("/")
        attributes = {"folder": folder} if inside and isinstance(dataset, Folder) else {}
        questions.append(Question(photo.name, photo, attributes=attributes))
    return questions


def per_image(questions: Sequence[Question], each: int | None, seed: int) -> list[Question]:
    """Return a seeded few of each image's questions."""
    return [
        group[index]
        for group in by_image(questions)
        for index in stream(seed, "questions", group[0].content).permutation(len(group))[:each]
    ]


def at_most(questions: Sequence[Question], count: int | None, role: str) -> list[int]:
    """Return the indices of at most `count` questions of each data set, drawn at random."""
    parts = defaultdict(list)
    for index, question in enumerate(questions):
        rank = digest(role, question.content, question.text)
        parts[question.attributes.get("dataset")].append((rank, index))
    return sorted(index for part in parts.values() for _, index in sorted(part)[:count])
