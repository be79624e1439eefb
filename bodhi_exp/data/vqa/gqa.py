"""GQA, scored by exact match."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import read_json
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.records import Record
from bodhi_exp.data.vqa.releases import Benchmark, answers_of, photo_at
from bodhi_exp.data.vqa.source import Subsets
from bodhi_exp.data.vqa.table_files import read_records


@dataclass(frozen=True, kw_only=True)
class Gqa(Benchmark):
    """Reads `SUBSET_questions.json` and `images/`, or `SUBSET_instructions/` and `SUBSET_images/`."""

    train_names = ("train_balanced", "train")
    test_names = ("testdev_balanced", "testdev")
    # The "all" subsets are not pooled, and the others have no answers.
    unwanted = ("*_all_*", "challenge_*", "submission_*", "test_*")

    def expected(self) -> str:
        return "SUBSET_balanced_questions.json"

    def _wanted(self, subset: str) -> bool:
        """The "all" subsets repeat the balanced ones, so they are read only by name."""
        return subset.endswith("balanced") or subset == self.subset

    def official(self) -> Subsets:
        files = sorted(
            [*self.folder.glob("*_questions.json"), *self.folder.glob("questions*/*_questions.json")]
        )
        named = {file.stem.removesuffix("_questions"): file for file in files}
        images = self.folder / "images"
        return {
            name: self.reader(self._read, file, images) for name, file in named.items() if self._wanted(name)
        }

    def _read(self, file: Path, images: Path) -> Iterator[Question]:
        document = read_json(file, self.encoding)
        require((isinstance(document, dict), f"{file} does not map ids to questions, as GQA's files do."))
        records = {number: Record.of(f"{file}, question {number}", item) for number, item in document.items()}
        if any(record.answers() for record in records.values()):
            for number, record in records.items():
                photo = photo_at(f"{record.text('imageId')}.jpg", images, self.max_pixels)
                yield self.question(record, photo, number)

    def released(self, files: Sequence[Path]) -> Subsets:
        parts: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for file in files:
            subset, _, role = file.parent.name.rpartition("_")
            parts[subset][role].append(file)
        joined = {
            subset: self.reader(self._join, roles["instructions"], roles["images"], self.folder)
            for subset, roles in parts.items()
            if roles["instructions"] and self._wanted(subset)
        }
        others = [file for file in files if not file.parent.name.endswith(("_instructions", "_images"))]
        return joined or super().released(others)

    def _join(self, instructions: Sequence[Path], images: Sequence[Path], folder: Path) -> Iterator[Question]:
        cells = {r.text("id"): r.raw("image") for file in images for r in read_records(file)}
        for record in self.answered(instructions):
            image_id = record.text("imageId")
            if image_id not in cells:
                raise InputError(
                    f"{record.place}: image {image_id} is in no *_images file. Download them all."
                )
            yield self.question(record, photo_at(cells[image_id], folder, self.max_pixels), "")

    def question(self, record: Record, photo: Photo, number: str) -> Question:
        kind = Record.of(record.place, record.raw("types") or {}).optional("structural") or "all"
        return Question(
            record.optional("id") or number, photo, record.text("question"), answers_of(record), "exact", kind
        )
