"""VQA-RAD, SLAKE and PathVQA: exact match for closed questions, word recall for open ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bodhi_exp.core.errors import require
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.records import Record
from bodhi_exp.data.vqa.releases import Benchmark, photo_at
from bodhi_exp.data.vqa.source import Subsets
from bodhi_exp.data.vqa.table_files import read_records


def _given(record: Record, *names: str) -> str:
    """These data sets write "NULL" for a missing value."""
    text = record.label(*names)
    return "" if text == "null" else text


@dataclass(frozen=True, kw_only=True)
class Medical(Benchmark):
    """A medical benchmark, whose questions are closed or open and may name the organ that is shown."""

    subsets_share_images = True

    def question(self, record: Record, photo: Photo, number: str) -> Question:
        # A few of the authors' records have no answer. They are left out, and counted.
        answers = tuple(answer.lower() for answer in record.answers() if answer != "NULL")
        # The Parquet releases drop the answer type, and count only yes/no questions as closed.
        kind = _given(record, "answer_type") or ("closed" if answers in [("yes",), ("no",)] else "open")
        require((kind in ("open", "closed"), f"{record.place}: answer_type is '{kind}', not OPEN or CLOSED."))
        organ = _given(record, "image_organ", "location")
        return Question(
            _given(record, "qid") or number,
            photo,
            record.text("question"),
            answers,
            "exact" if kind == "closed" else "recall",
            kind,
            {"organ": organ} if organ else {},
        )

    def _questions(self, records: Iterable[Record], images: Path, suffix: str = "") -> Iterator[Question]:
        for number, record in enumerate(records):
            name = record.text("image_name", "img_name", "image").removesuffix(suffix) + suffix
            yield self.question(record, photo_at(name, images, self.max_pixels), f"{images.name}-{number}")


@dataclass(frozen=True, kw_only=True)
class VqaRad(Medical):
    """VQA-RAD, questions on radiology images. Its subsets "train" and "test" share most of their images."""

    def expected(self) -> str:
        return "VQA_RAD Dataset Public.json"

    def official(self) -> Subsets:
        file = next(self.folder.glob("VQA_RAD?Dataset?Public.json"), None)
        images = next(self.folder.glob("VQA_RAD?Image?Folder"), self.folder / "images")
        return {name: self.reader(self._read, file, images, name) for name in ("train", "test") if file}

    def _read(self, file: Path, images: Path, subset: str) -> Iterator[Question]:
        records = read_records(file, self.encoding)
        chosen = [r for r in records if _given(r, "phrase_type").startswith("test") == (subset == "test")]
        return self._questions(chosen, images)


@dataclass(frozen=True, kw_only=True)
class Slake(Medical):
    """The English questions of SLAKE, on radiology images."""

    def expected(self) -> str:
        return "train.json, validate.json or test.json"

    def official(self) -> Subsets:
        files = [self.folder / f"{name}.json" for name in ("train", "validate", "validation", "test")]
        return {
            file.stem: self.reader(self._read, file, self.folder / "imgs") for file in files if file.is_file()
        }

    def _read(self, file: Path, images: Path) -> Iterator[Question]:
        english = [r for r in read_records(file, self.encoding) if _given(r, "q_lang") in ("en", "")]
        return self._questions(english, images)


@dataclass(frozen=True, kw_only=True)
class PathVqa(Medical):
    """PathVQA, questions on pathology images, with its pickles saved as JSON: a pickle can run code."""

    def expected(self) -> str:
        return "qas/SUBSET/SUBSET_qa.json (we read no pickle: save each *_qa.pkl as JSON)"

    def official(self) -> Subsets:
        return {
            file.parent.name: self.reader(self._read, file, self.folder / "images" / file.parent.name)
            for file in sorted(self.folder.glob("qas/*/*_qa.json"))
        }

    def _read(self, file: Path, images: Path) -> Iterator[Question]:
        return self._questions(read_records(file, self.encoding), images, ".jpg")
