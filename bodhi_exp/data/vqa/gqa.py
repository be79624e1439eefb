"""GQA, scored by exact match."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import read_json
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question, Subsets
from bodhi_exp.data.vqa.records import Record, checked, read_records
from bodhi_exp.data.vqa.releases import Benchmark, answers_of, photo_at


@dataclass(frozen=True, kw_only=True)
class Gqa(Benchmark):
    """Reads `SUBSET_questions.json` and `images/`, or `SUBSET_instructions/` and `SUBSET_images/`."""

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
        return {name: partial(self._read, file) for name, file in named.items() if self._wanted(name)}

    def _read(self, file: Path) -> Iterator[Question]:
        document = read_json(checked(file, self.max_file_gb))
        require((isinstance(document, dict), f"{file} does not map ids to questions, as GQA's files do."))
        records = {number: Record.of(f"{file}, question {number}", item) for number, item in document.items()}
        if any(record.answers() for record in records.values()):
            for number, record in records.items():
                photo = photo_at(f"{record.text('imageId')}.jpg", self.folder / "images", self.max_pixels)
                yield self.question(record, photo, number)

    def released(self, files: Sequence[Path]) -> Subsets:
        parts: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for file in files:
            subset, _, role = file.parent.name.rpartition("_")
            parts[subset][role].append(file)
        return {
            subset: partial(self._join, roles["instructions"], roles["images"])
            for subset, roles in parts.items()
            if roles["instructions"] and self._wanted(subset)
        } or super().released(
            [file for file in files if not file.parent.name.endswith(("_instructions", "_images"))]
        )

    def _join(self, instructions: Sequence[Path], images: Sequence[Path]) -> Iterator[Question]:
        cells = {
            r.text("id"): r.raw("image") for file in images for r in read_records(file, self.max_file_gb)
        }
        for record in self.answered(instructions):
            image_id = record.text("imageId")
            require(
                (
                    image_id in cells,
                    f"{record.place}: image {image_id} is in no *_images file. Download them all.",
                )
            )
            yield self.question(record, photo_at(cells[image_id], self.folder, self.max_pixels), "")

    def question(self, record: Record, photo: Photo, number: str) -> Question:
        kind = Record.of(record.place, record.raw("types") or {}).optional("structural") or "all"
        return Question(
            record.optional("id") or number, photo, record.text("question"), answers_of(record), "exact", kind
        )
