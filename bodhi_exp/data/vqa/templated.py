"""Questions made from COCO or YOLO annotations, about objects other than the sensitive ones."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import one_of, require
from bodhi_exp.core.streams import stream
from bodhi_exp.data.annotated import AnnotatedSource
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.source import Subsets, VqaSource
from bodhi_exp.data.yolo import coco_or_yolo


def _is_there(photo: Photo, label: str, answer: str) -> Question:
    text = f"Is there {'an' if label[0] in 'aeiou' else 'a'} {label} in the picture?"
    return Question(f"{photo.name}-{label}", photo, text, (answer,), "exact", answer)


@dataclass(frozen=True, kw_only=True)
class CocoQuestions(VqaSource):
    """Asks whether an object is there: of each image's two largest kinds, and of one that is absent.

    Args:
        avoid: Never ask about these.
    """

    root: str
    subset: str | None = "val2017"
    avoid: Sequence[str] | str = ("person",)
    max_file_gb: float = 2.0

    def subsets(self) -> Subsets:
        present = list(self._source(None).splits())
        require((present, f"dataset.root={self.root} has no annotations: give a COCO or YOLO folder."))
        require(one_of("dataset.subset", self.subset or present[0], present))
        names = [self.subset] if self.subset else present
        return {name: partial(self._read, name) for name in names}

    def _source(self, split: str | None) -> AnnotatedSource:
        return coco_or_yolo(self.root, split, max_pixels=self.max_pixels, max_file_gb=self.max_file_gb)

    def _read(self, split: str) -> Iterator[Question]:
        source = self._source(split)
        avoided = set(concept_list(self.avoid))
        source.check_concepts(sorted(avoided))
        for photo in source.listing():
            if photo.annotation is None:
                continue
            areas: Counter[str] = Counter()
            for region in photo.annotation.regions:
                areas[region.label] += round(region.box[2] * region.box[3])
            hidden = {region.label for region in photo.annotation.regions if region.is_any(avoided)}
            present = [label for label, _ in areas.most_common() if label not in hidden]
            yield from (_is_there(photo, label, "yes") for label in present[:2])
            shown = {*areas, *(parent for region in photo.annotation.regions for parent in region.parents)}
            if absent := sorted(set(photo.annotation.labels) - shown - avoided):
                yield _is_there(photo, absent[stream(0, "absent", photo.name).integers(len(absent))], "no")
