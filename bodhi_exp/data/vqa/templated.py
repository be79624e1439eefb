"""Questions made from COCO's annotations, about objects other than the sensitive ones."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.streams import stream
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question, Subsets, VqaSource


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
        files = sorted(Path(self.root).expanduser().glob("annotations/instances_*.json"))
        present = [file.stem.removeprefix("instances_") for file in files] or ["val2017"]
        return {name: partial(self._read, name) for name in ([self.subset] if self.subset else present)}

    def _read(self, split: str) -> Iterator[Question]:
        source = Coco(
            root=self.root,
            split=split,
            max_pixels=self.max_pixels,
            max_file_gb=self.max_file_gb,
        )
        avoided = set(concept_list(self.avoid))
        source.check_concepts(sorted(avoided))
        for photo in source.listing():
            if photo.annotation is None:
                continue
            areas: Counter[str] = Counter()
            for region in photo.annotation.regions:
                areas[region.label] += round(region.box[2] * region.box[3])
            present = [label for label, _ in areas.most_common() if label not in avoided]
            yield from (_is_there(photo, label, "yes") for label in present[:2])
            if absent := sorted(set(photo.annotation.labels) - set(areas) - avoided):
                yield _is_there(photo, absent[stream(0, "absent", photo.name).integers(len(absent))], "no")
