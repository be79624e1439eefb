"""A user's own questions, in one table."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from bodhi_exp.core.errors import one_of, require
from bodhi_exp.core.files import existing_folder, walk_files
from bodhi_exp.data.vqa.base import Question, Score, Subsets, VqaSource
from bodhi_exp.data.vqa.records import Record, as_text, read_records
from bodhi_exp.data.vqa.releases import answers_of, photo_at

_IMAGE = ("image", "image_path", "image_name", "image_file", "file_name", "img")
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")


@dataclass(frozen=True, kw_only=True)
class VqaTable(VqaSource):
    """A CSV, JSON, JSON Lines or Parquet file with the columns image, question and answer.

    Args:
        root: The file, or a folder that holds just one.
        images: The folder that image names are relative to; by default the table's.
        score: "auto" takes soft accuracy for four or more answers, word recall where answer_type is
            "open", and exact match otherwise.
    """

    root: str
    images: str | None = None
    score: Literal["auto", "soft", "exact", "recall"] = "auto"
    max_file_gb: float = 2.0

    subsets_share_images = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(one_of("dataset.score", self.score, ["auto", "soft", "exact", "recall"]))

    def subsets(self) -> Subsets:
        return {name: questions.copy for name, questions in self._parts.items()}

    @cached_property
    def _parts(self) -> dict[str, list[Question]]:
        file = Path(self.root).expanduser()
        if file.is_dir():
            tables = [
                path for path in walk_files(file) if path.parent == file and path.suffix.lower() in _SUFFIXES
            ]
            require(
                (
                    len(tables) == 1,
                    f"dataset.root={self.root} holds {len(tables)} tables: give the path of one.",
                )
            )
            file = tables[0]
        images = file.parent if self.images is None else existing_folder(self.images, "dataset.images")
        parts = defaultdict(list)
        filled = (r for r in read_records(file, self.max_file_gb) if any(map(as_text, r.values.values())))
        for number, record in enumerate(filled, start=1):
            parts[record.label("subset", "split") or "all"].append(self._question(record, images, number))
        return parts

    def _question(self, record: Record, images: Path, number: int) -> Question:
        require(
            (record.raw(*_IMAGE), f"{record.place} has no image: name its file in a column called image.")
        )
        answers, kind = answers_of(record), record.label("answer_type") or "all"
        usual: Score = "soft" if len(answers) >= 4 else "recall" if kind.startswith("open") else "exact"
        return Question(
            record.optional("question_id", "qid", "id") or str(number),
            photo_at(record.raw(*_IMAGE), images, self.max_pixels),
            record.text("question"),
            answers,
            usual if self.score == "auto" else self.score,
            kind,
        )
