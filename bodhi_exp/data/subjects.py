"""Several photographs of each of some subjects, and the class that each subject belongs to."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.core.identity import digest
from bodhi_exp.data.images import find_images
from bodhi_exp.data.photos import Photo, on_one_scale
from bodhi_exp.data.vqa.content import content_of
from bodhi_exp.data.vqa.records import one_line
from bodhi_exp.data.vqa.table_files import read_records


def read_classes(path: Path, subjects: Sequence[str]) -> dict[str, str]:
    """Return each subject's class, from a table with the columns `subject` and `class`."""
    classes: dict[str, str] = {}
    for record in read_records(path, marks=("subject",)):
        subject, name = record.text("subject"), record.label("class")
        problem = f"{record.place} gives {subject} the class '{name}', and an earlier row another: keep one."
        require((name, f"{record.place} has no class: fill it in, or remove the record."))
        require((classes.setdefault(subject, name) == name, problem))
    absent = [subject for subject in subjects if one_line(subject) not in classes]
    require((not absent, f"{path} has no class for {', '.join(absent[:5])}: spell each as its folder is."))
    return {subject: classes[one_line(subject)] for subject in subjects}


@dataclass(frozen=True)
class Subjects:
    """Each subject's different photographs, and its class if those are known."""

    photos: Mapping[str, Sequence[Photo]]
    classes: Mapping[str, str]

    @classmethod
    def of(cls, root: str) -> "Subjects":
        """Read a folder that has one folder for each subject, and perhaps a `labels.csv`."""
        folder = existing_folder(root, "plant.root")
        advice = "give each subject a folder of different photographs"
        found, owners = defaultdict(list), dict[str, str]()
        listed = [Photo(name, path, in_dataset=False) for name, path in find_images(folder).items()]
        for photo in on_one_scale(listed):
            name = photo.name
            subject, inside, _ = name.partition("/")
            require((inside, f"{photo.source!s} is in no subject's folder: {advice}."))
            # A copy in the gallery would turn identity into matching the same photograph.
            twin = owners.setdefault(content_of(photo), name)
            require((twin == name, f"In plant.root={root}, {name} repeats {twin}: remove one."))
            found[subject].append(photo)
        alone = [subject for subject, photos in found.items() if len(photos) < 2]
        require(
            (len(found) > 1, f"plant.root={root} must hold two subjects or more: {advice}."),
            (not alone, f"In plant.root={root}, {', '.join(alone[:5])} has only one photograph: {advice}."),
        )
        table = folder / "labels.csv"
        return cls(dict(found), read_classes(table, list(found)) if table.is_file() else {})

    def fingerprint(self) -> str:
        """Return a digest of each subject's photographs and of its class."""
        return digest({name: [p.digest for p in own] for name, own in self.photos.items()}, self.classes)
