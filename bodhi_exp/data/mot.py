"""MOT sequences: MOT17 and MOT20 in the official layout, or as an annotation tool exports them.

seqinfo.ini may name another folder than img1/. Boxes are clipped to the frame. MOT17 has three copies of each
video, and only one is read. Line 1 of gt/labels.txt names class 1. Without that file, pedestrians, riders, static
people and crowds (1, 2, 7 and 13) are all `person`, even in rows that are flagged to be ignored.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bodhi_exp.core.concepts import plain, require_known
from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.files import check_size, existing_folder, is_junk, read_json, read_text
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.frames import numbered_frames
from bodhi_exp.data.images import scan_images, size_if_readable, unlisted_images
from bodhi_exp.data.label_files import class_names, number_rows
from bodhi_exp.data.photos import Photo, PhotoSource
from bodhi_exp.data.regions import Annotation, Region, are_shares

# Riders (2), static people (7) and crowds (13) are not scored by the benchmark, but they are people.
CLASSES = {1: "person", 2: "person", 7: "person", 13: "person", 3: "car", 4: "bicycle", 5: "motorcycle"}
LABELS = frozenset(CLASSES.values())
# Tools that convert the benchmark write its own names for those classes.
_PARENTS = {
    **dict.fromkeys(("pedestrian", "person on vehicle", "static person", "crowd"), "person"),
    "motorbike": "motorcycle",
}
_COLUMNS = (
    "frame, id, left, top, width, height, flag, class and visibility, as many numbers as on the other lines"
)


def _rows(path: Path, encoding: str | None) -> list[list[float]]:
    rows: list[list[float]] = []
    for problem, row in number_rows(path, encoding, _COLUMNS):
        if not 6 <= len(row) <= 10 or (rows and len(row) != len(rows[0])):
            raise InputError(problem)
        rows.append(row)
    require((rows, f"{path} has no rows: export it again, or remove it to audit without ground truth."))
    if are_shares([row[2:6] for row in rows]):
        raise InputError(f"{path} has boxes in shares of the image: give pixels.")
    return rows


def _labels(path: Path, rows: Sequence[Sequence[float]], names: Sequence[str] | None) -> list[str | None]:
    """Return each row's label: by the data set's own names, or else by the benchmark's numbers."""
    known = range(1, 14) if names is None else range(len(names) + 1)
    # In the ten-column layout of MOT15, the eighth is a world coordinate and every row is a pedestrian.
    has_classes = all(8 <= len(row) <= 9 or (len(row) == 10 and row[7] in known) for row in rows)
    classes = [row[7] if has_classes else -1 for row in rows]
    if names is None:
        table: dict[int, str | None] = {-1: "person", **dict.fromkeys(known), **CLASSES}
        advice = "which MOT does not have: name your classes in labels.txt beside it, one on each line"
    else:
        table = dict(enumerate(names, start=0 if 0 in classes else 1))
        if len(names) == 1 or names[0] == "pedestrian":
            table[-1] = names[0]
        if 0 in classes:
            warn_once(
                f"{path} has a class 0, so its class names are counted from 0 and not, as in MOT, from 1."
            )
        advice = f"and labels.txt names {len(names)} classes: give every row one of those"
    unknown = sorted(set(classes) - table.keys())
    if unknown:
        raise InputError(f"{path} has the class {unknown[0]:g}, {advice}.")
    return [table[int(number)] for number in classes]


def _ground_truth(path: Path, names: Sequence[str] | None, encoding: str | None) -> dict[int, list[Region]]:
    """Return the boxes of each frame that a `gt.txt` mentions."""
    rows, frames = _rows(path, encoding), defaultdict[int, list[Region]](list)
    for row, label in zip(rows, _labels(path, rows, names), strict=True):
        frame, _, left, top, width, height = row[:6]
        regions = frames[int(frame)]
        if label:
            parents = (_PARENTS[label],) if label in _PARENTS else ()
            regions.append(Region(label, (left - 1, top - 1, width, height), None, parents))  # counted from 1
    return dict(frames)


def _first(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


@dataclass(frozen=True, kw_only=True)
class Mot(PhotoSource):
    """Reads the sequences in `root/SPLIT/`, or the one in `root`. `limit` samples frames uniformly.

    Args:
        first_frame: The number that `gt.txt` gives to each sequence's first picture, if names do not tell.
        encoding: That of the annotations' text, if it is not UTF-8.
    """

    root: str
    split: str = "train"
    first_frame: int | None = None
    encoding: str | None = None
    max_file_gb: float = 2.0

    def listing(self) -> list[Photo]:
        return [photo for photos, _ in self._sequences for photo in photos]

    def check_concepts(self, concepts: Sequence[str]) -> None:
        annotations = [photo.annotation for photo in self.photos() if photo.annotation]
        if known := {name for one in annotations for name in (*one.labels, *one.parents)}:
            require_known(concepts, known, "MOT", " To audit it without ground truth, use dataset=folder.")

    def counts(self) -> dict[str, int]:
        left_out = sum(count for _, count in self._sequences)
        return {**super().counts(), "files_left_out": left_out, "images_unlisted": len(self._unlisted)}

    def _limited(self, indices: Sequence[int]) -> Sequence[int]:
        count = min(self.limit or len(indices), len(indices))
        return [indices[place] for place in np.linspace(0, len(indices) - 1, count).round().astype(int)]

    @cached_property
    def _places(self) -> dict[Path, Path | None]:
        """Each folder that may be a sequence, and the folder of its frames."""
        root = existing_folder(self.root, "dataset.root")
        parent = root if self.split == "train" and not (root / self.split).is_dir() else root / self.split
        places = [root] if self._frames_folder(root) else sorted(parent.glob("*/"), reverse=True)
        found = {
            place: self._frames_folder(place) for place in places if place == root or not is_junk(place.name)
        }
        if not any(found.values()):
            raise InputError(
                f"{root / self.split} has no SEQUENCE/img1: check dataset.root and dataset.split."
            )
        return found

    @cached_property
    def _unlisted(self) -> list[str]:
        return unlisted_images((place for place, frames in self._places.items() if not frames), ())

    @cached_property
    def _sequences(self) -> list[tuple[list[Photo], int]]:
        if self._unlisted:
            warn_once(f"Pictures in folders that have no img1 are left out: {some(self._unlisted, 3)}.")
        # MOT17 ships each video three times, once per detector.
        videos = {
            re.sub(r"-(DPM|FRCNN|SDP)$", "", place.name): (place, folder)
            for place, folder in self._places.items()
            if folder
        }
        return [self._frames(*videos[name]) for name in sorted(videos)]

    def _frames_folder(self, sequence: Path) -> Path | None:
        file = sequence / "seqinfo.ini"
        info = read_text(file, self.encoding) if file.exists() else ""
        named = re.findall(r"(?im)^imDir\s*=\s*(\S.*?)\s*$", info)
        others = ("img", "images", "frames") if _first(sequence, "gt", "gt.txt") else ()
        return _first(sequence, "img1", *named, *others)

    def _names(self, sequence: Path) -> list[str] | None:
        if file := _first(sequence, "gt/labels.txt", "labels.txt"):
            return class_names(file, self.encoding)
        file = sequence / "dataset_meta.json"  # as Datumaro may save them
        if not file.exists():
            return None
        meta = read_json(file, self.encoding)
        names = meta.get("labels") if isinstance(meta, dict) else None
        if not names or not isinstance(names, list):
            raise InputError(f"{file} lists no labels: name the classes in gt/labels.txt, one on each line.")
        return [plain(str(name)) for name in names]

    def _frames(self, sequence: Path, folder: Path) -> tuple[list[Photo], int]:
        found, left_out = scan_images(folder)
        files, truth, names = list(found.values()), None, None
        file = _first(sequence, "gt/gt.txt", "gt.txt")
        if file and files:
            check_size(file, self.max_file_gb, "dataset.max_file_gb")
            names = self._names(sequence)
            truth = _ground_truth(file, names, self.encoding)
        labels = LABELS if names is None else frozenset(names)
        parents = frozenset(_PARENTS[name] for name in labels if name in _PARENTS) - labels
        size = next(filter(all, (size_if_readable(path, self.max_pixels) for path in files)), (0, 0))
        photos = []
        for number, path in numbered_frames(folder, files, truth or (), self.first_frame).items():
            name = f"{sequence.name}/{path.relative_to(folder).as_posix()}"
            annotation = None if truth is None else Annotation(*size, labels, truth.get(number, []), parents)
            photos.append(Photo(name, path, annotation, self.max_pixels))
        return photos, left_out
