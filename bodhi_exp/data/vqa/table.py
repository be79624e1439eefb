"""A user's own questions, in one table.

An image may be named without its suffix, or by its COCO number. It must then match exactly one file in or below the
images' folder. Parquet can embed the images. Answers such as None, NA and 007 stay text. Several go in a list, a
tuple or a set, under `answer` or `answers`, but under `answer` a list of numbers in a text cell is one answer.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Literal

from bodhi_exp.core.errors import InputError, nearest, one_of, require
from bodhi_exp.core.files import existing_folder, walk_files
from bodhi_exp.data.images import find_images
from bodhi_exp.data.vqa.base import Question, ScoreName
from bodhi_exp.data.vqa.layouts import DIALOGUES, NESTED, flattened
from bodhi_exp.data.vqa.records import Record, as_text, column_name
from bodhi_exp.data.vqa.releases import answers_of, photo_at
from bodhi_exp.data.vqa.source import Listed, Listing, Subsets
from bodhi_exp.data.vqa.stored import StoredSource
from bodhi_exp.data.vqa.table_files import read_records

# The usual names of each column. The first that a record has is taken.
_USUAL = {
    "image": (
        "image", "image_path", "image_name", "image_file", "file_name", "img",
        "image_filename", "img_name", "img_path", "images", "image_id",
    ),
    "question": ("question", "query"),
    "answer": (),
    "id": ("question_id", "qid", "id", "qa_id"),
    "split": ("subset", "split"),
    "answer_type": ("answer_type",),
}  # fmt: skip
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12})")


def _choices(record: Record) -> list[str]:
    """Return a multiple-choice question's options: a list, or the columns A, B and so on."""
    given = record.raw("choices", "options")
    if isinstance(given, str):
        return re.findall(r"[^\[\]'\",;|\s][^\[\]'\",;|]*", given)  # as a text cell spells a list
    if given is None and record.raw("a") and record.raw("b"):
        given = [record.raw(letter) for letter in "abcdefgh"]
    given = list(given.values()) if isinstance(given, dict) else given
    return list(filter(None, map(as_text, given))) if isinstance(given, list) else []


@dataclass(frozen=True, kw_only=True)
class VqaTable(StoredSource):
    """A CSV, JSON, JSON Lines or Parquet file with the columns image, question and answer.

    Args:
        root: The file, or a folder that holds just one.
        images: The folder that image names are relative to; by default the table's.
        score: "auto" takes soft accuracy for four or more answers, word recall where answer_type is
            "open", and exact match otherwise.
        columns: The table's own names for image, question, answer, id, split and answer_type.
    """

    root: str
    images: str | None = None
    score: Literal["auto", "soft", "exact", "recall"] = "auto"
    columns: Mapping[str, str | None] = field(default_factory=dict, hash=False)

    subsets_share_images = True

    def conditions(self) -> list[tuple[object, str]]:
        return [one_of("columns", role, _USUAL) for role in self.columns]

    def subsets(self) -> Subsets:
        return {name: partial(Listing.of, listing) for name, listing in self._parts.items()}

    @cached_property
    def _file(self) -> Path:
        root = Path(self.root).expanduser()
        require((root.exists(), f"{root} does not exist: check dataset.root."))
        if not root.is_dir():
            return root
        tables = [
            path for path in walk_files(root) if path.parent == root and path.suffix.lower() in _SUFFIXES
        ]
        problem = f"dataset.root={self.root} holds {len(tables)} tables: give the path of one."
        require((len(tables) == 1, problem))
        return tables[0]

    @cached_property
    def _folder(self) -> Path:
        return self._file.parent if self.images is None else existing_folder(self.images, "dataset.images")

    @cached_property
    def _parts(self) -> dict[str, Listing]:
        return self.parts(self._parse, [self._file], self._folder)

    def _names(self, role: str) -> Sequence[str]:
        name = self.columns.get(role)
        return [name] if name else _USUAL[role]

    def _parse(self) -> dict[str, list[Listed]]:
        asking = self._names("question")
        rows = read_records(self._file, self.encoding, marks=[*asking, *DIALOGUES, *NESTED])
        filled = (row for row in rows if any(map(as_text, row.values.values())))
        records = [record for row in filled for record in ([row] if row.raw(*asking) else flattened(row))]
        if records:
            self._check_columns({name: None for record in records for name in record.values})
        parts = defaultdict(list)
        for number, record in enumerate(records, start=1):
            parts[record.label(*self._names("split")) or "all"].append(self._question(record, number))
        return parts

    def _check_columns(self, present: Mapping[str, None]) -> None:
        problems = []
        for role in _USUAL:
            if any(column_name(name) in present for name in self._names(role)):
                continue
            if name := self.columns.get(role):
                problem = f"dataset.columns.{role}={name} is not a column of {self._file}."
                problems.append(f"{problem} Nearest: {nearest(column_name(name), present)}.")
            elif role in ("image", "question"):
                problem = f"{self._file} has no {role} column among {', '.join(present):.200}"
                problems.append(f"{problem}: name it with dataset.columns.{role}=NAME.")
        if problems:
            raise InputError("\n".join(problems))

    def _answers(self, record: Record) -> tuple[str, ...]:
        named = self.columns.get("answer")
        if not named and not record.answers():  # as in A-OKVQA and ChartQA
            named = "label" if record.raw("query") else "direct_answers"
        advice = ", or name its column with dataset.columns.answer=NAME"
        answers = answers_of(record, named, advice)
        if named == "direct_answers" or len(answers) > 1 or not re.fullmatch(r"\d+|\(?[A-H]\)?", answers[0]):
            return answers
        # The model is shown only the question, so it could not know what a choice's number or letter stands for.
        choices, question = _choices(record), record.text(*self._names("question"))
        are_shown = not answers[0].isdecimal() and all(choice in question for choice in choices)
        if choices and answers[0] not in choices and not are_shown:
            raise InputError(
                f"{record.place} answers with the number or letter of a choice: give that choice's words."
            )
        return answers

    def _question(self, record: Record, number: int) -> Listed:
        image = record.raw(*self._names("image"))
        if isinstance(image, list):
            if len(image) > 1:
                return "questions_with_several_images"
            image = image[0] if image else None
        if not image and image != 0:
            problem = f"{record.place} has no image: name its file in a column called image."
            require((record.raw(*DIALOGUES), problem))  # LLaVA's mixture also holds plain text
            return "questions_without_image"
        answers, kind = self._answers(record), record.label(*self._names("answer_type")) or "all"
        usual: ScoreName = "soft" if len(answers) >= 4 else "recall" if kind.startswith("open") else "exact"
        return Question(
            record.optional(*self._names("id")) or str(number),
            photo_at(image, self._folder, self.max_pixels),
            record.text(*self._names("question")),
            answers,
            usual if self.score == "auto" else self.score,
            kind,
        )

    @cached_property
    def _by_id(self) -> dict[str, list[str]]:
        """The images that each name without a suffix may stand for."""
        found = defaultdict(list)
        for name in find_images(self._folder):
            path = PurePosixPath(name)
            coco = _COCO_NAME.fullmatch(path.stem)
            for key in {path.stem, str(path.with_suffix("")), str(int(coco[1])) if coco else path.stem}:
                found[key].append(name)
        return dict(found)

    def completed(self, questions: list[Question]) -> list[Question]:
        """Find the file of an image that the table names only by its id."""
        photo = questions[0].photo
        if not isinstance(photo.source, Path) or photo.source.is_file():
            return questions
        names = self._by_id.get(photo.name, [photo.name])
        problem = f"The image {photo.name} may be {' or '.join(names[:2])}"
        require((len(names) == 1, f"{problem}: set dataset.images to the folder of the right one."))
        photo = photo_at(names[0], self._folder, self.max_pixels)
        return [replace(question, photo=photo) for question in questions]
