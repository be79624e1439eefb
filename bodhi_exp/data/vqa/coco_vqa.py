"""VQAv2 and OK-VQA, which share a layout and COCO's images."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.regions import Annotation
from bodhi_exp.data.vqa.base import Question, Subsets
from bodhi_exp.data.vqa.records import Record, json_records
from bodhi_exp.data.vqa.releases import Benchmark, answers_of, photo_at


def _image_id(name: str) -> str:
    """Return the id in "COCO_train2014_000000000025.jpg", "000000000025.jpg" or "25"."""
    return re.split(r"\D", Path(name).stem)[-1].lstrip("0")


@dataclass(frozen=True, kw_only=True)
class Vqav2(Benchmark):
    """Reads the questions and annotations files in `root`, and the images in `root/SUBSET/`.

    Args:
        masks: A COCO folder whose instance masks are joined by image id. Other images have none.
    """

    masks: str | None = None

    prefix: ClassVar[str] = "v2_"

    def expected(self) -> str:
        return f"{self.prefix}mscoco_SUBSET_annotations.json"

    def official(self) -> Subsets:
        files = sorted(self.folder.glob(self.expected().replace("SUBSET", "*")))
        return {file.stem.split("_")[-2]: partial(self._read, file) for file in files}

    def _read(self, file: Path) -> Iterator[Question]:
        subset = file.stem.split("_")[-2]
        asked = self.folder / f"{self.prefix}OpenEnded_mscoco_{subset}_questions.json"
        annotations = {r.text("question_id"): r for r in json_records(file, self.max_file_gb, "annotations")}
        images = self.folder / subset if (self.folder / subset).is_dir() else self.folder / "images" / subset
        for record in json_records(asked, self.max_file_gb, "questions"):
            number, image_id = record.text("question_id"), record.text("image_id")
            annotation = annotations.get(number, Record("", {}))
            belongs = annotation.values and annotation.optional("image_id") in ("", image_id)
            require(
                (belongs, f"{file} has no answers to question {number}: use the two files of one release.")
            )
            photo = photo_at(f"COCO_{subset}_{image_id:0>12}.jpg", images, self.max_pixels)
            yield self.question(Record(record.place, {**annotation.values, **record.values}), photo, number)

    def question(self, record: Record, photo: Photo, number: str) -> Question:
        number = record.optional("question_id") or number
        if self.masks is not None:
            # A question's id is its image's followed by a counter, and some releases give only that.
            image_id = record.optional("image_id") or self._image_of(record.text("question_id"))
            photo = replace(photo, annotation=self._annotations.get(_image_id(image_id)))
        kind = record.label("answer_type") or "all"
        return Question(number, photo, record.text("question"), answers_of(record), "soft", kind)

    def _image_of(self, question_id: str) -> str:
        return question_id[:-3]

    @cached_property
    def _annotations(self) -> dict[str, Annotation | None]:
        root = existing_folder(self.masks or "", "dataset.masks")
        splits = [
            file.stem.removeprefix("instances_") for file in sorted(root.glob("annotations/instances_*.json"))
        ]
        require(
            (splits, f"dataset.masks={self.masks} has no annotations/instances_*.json: give a COCO folder.")
        )
        sources = [Coco(root=str(root), split=split, max_file_gb=self.max_file_gb) for split in splits]
        return {_image_id(photo.name): photo.annotation for source in sources for photo in source.listing()}


@dataclass(frozen=True, kw_only=True)
class OkVqa(Vqav2):
    """Like VQAv2, with file names that lack the `v2_`."""

    prefix = ""

    def _image_of(self, question_id: str) -> str:
        return question_id[:-1]
