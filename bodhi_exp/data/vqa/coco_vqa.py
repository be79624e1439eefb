"""VQAv2 and OK-VQA, which share a layout and COCO's images."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import ClassVar

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.regions import Annotation
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.records import Record
from bodhi_exp.data.vqa.releases import Benchmark, answers_of, photo_at
from bodhi_exp.data.vqa.source import Subsets
from bodhi_exp.data.vqa.stems import Stemmed
from bodhi_exp.data.vqa.table_files import read_records
from bodhi_exp.data.yolo import coco_or_yolo


def _image_id(name: str) -> int | None:
    """Return the id in "COCO_train2014_000000000025.jpg", "000000000025.jpg" or "25".

    Roboflow's "25_jpg.rf.9f31.jpg" has none: it ends in a hash, and may be a resized or mirrored copy.
    """
    found = re.fullmatch(r"[^.]*?(\d{1,18})", Path(name).stem)
    return int(found[1]) if found else None


@dataclass(frozen=True, kw_only=True)
class Vqav2(Benchmark):
    """Reads the questions and annotations files in `root`, and the images in `root/SUBSET/`.

    Args:
        masks: A COCO or YOLO folder whose masks are joined by image id. Other images have none.
    """

    masks: str | None = None

    prefix: ClassVar[str] = "v2_"
    counter_digits: ClassVar[int] = 3  # at the end of a question's id
    train_names = ("train2014", "train")
    # The answers of test2015 are withheld.
    test_names: ClassVar[Sequence[str]] = ("val2014", "validation", "val")
    unwanted: ClassVar[Sequence[str]] = ("test*", "*/test*")

    def expected(self) -> str:
        return f"{self.prefix}mscoco_SUBSET_annotations.json"

    def official(self) -> Subsets:
        folder, readers = self.folder, {}
        for file in sorted(folder.glob(self.expected().replace("SUBSET", "*"))):
            subset = file.stem.split("_")[-2]
            asked = folder / f"{self.prefix}OpenEnded_mscoco_{subset}_questions.json"
            images = folder / subset if (folder / subset).is_dir() else folder / "images" / subset
            readers[subset] = self.reader(self._read, file, asked, images, subset)
        return readers

    def _read(self, file: Path, asked: Path, images: Path, subset: str) -> Iterator[Question]:
        annotations = {r.text("question_id"): r for r in read_records(file, self.encoding, key="annotations")}
        photo_of = cache(lambda number: photo_at(f"COCO_{subset}_{number:0>12}.jpg", images, self.max_pixels))
        for record in read_records(asked, self.encoding):
            number, image_id = record.text("question_id"), record.text("image_id")
            annotation = annotations.get(number)
            if annotation is None or annotation.optional("image_id") not in ("", image_id):
                raise InputError(
                    f"{file} has no answers to question {number}: use the two files of one release."
                )
            joined = Record(record.place, {**annotation.values, **record.values})
            yield self.question(joined, photo_of(image_id), number)

    def question(self, record: Record, photo: Photo, number: str) -> Question:
        own, kind = record.optional("question_id"), record.label("answer_type") or "all"
        # A question's id is its image's followed by a counter, and some releases give only that.
        image_id = record.optional("image_id") or own[: -self.counter_digits]
        text = record.text("question")
        return Question(own or number, photo, text, answers_of(record), "soft", kind, image_id=image_id)

    def completed(self, questions: list[Question]) -> list[Question]:
        """Join the image's masks."""
        if self.masks is None:
            return questions
        problem = f"Question {questions[0].id} has no image_id or question_id by which to join dataset.masks."
        require((all(question.image_id for question in questions), problem))
        photos = {
            q.image_id: replace(q.photo, annotation=self._annotations.get(_image_id(q.image_id)))
            for q in questions
        }
        return [replace(question, photo=photos[question.image_id]) for question in questions]

    @cached_property
    def _annotations(self) -> dict[int | None, Annotation | None]:
        root = existing_folder(self.masks or "", "dataset.masks")
        reader = partial(coco_or_yolo, str(root), max_pixels=self.max_pixels, max_file_gb=self.max_file_gb)
        sources = [reader(split) for split in reader(None).splits()]
        require((sources, f"dataset.masks={self.masks} has no annotations: give a COCO or YOLO folder."))
        found = {_image_id(photo.name): photo.annotation for source in sources for photo in source.listing()}
        found.pop(None, None)
        if not found:
            raise InputError(
                f"No image in dataset.masks={self.masks} is named by its COCO id, as 000000000025.jpg is."
            )
        return found


@dataclass(frozen=True, kw_only=True)
class OkVqa(Vqav2):
    """Like VQAv2, with file names that lack the `v2_`, and answers that come with their stems."""

    prefix = ""
    counter_digits = 1
    test_names = ("val2014", "test", "validation", "val")
    unwanted = ()

    def caveats(self, questions: Sequence[Question]) -> list[str]:
        if any(isinstance(question.answers[0], Stemmed) for question in questions):
            return []
        problem = 'This release of OK-VQA has no raw_answer, so "racing" scores 0 against its stem "race"'
        return [f"{problem} and accuracy is too low: use the authors' JSON files."]
