"""MOT17 and MOT20 sequences, in the official layout."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bodhi_exp.core.concepts import require_known
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import check_size, existing_folder, read_text
from bodhi_exp.data.images import UnreadableImageError, find_images, upright_size
from bodhi_exp.data.photos import Photo, PhotoSource
from bodhi_exp.data.regions import Annotation, Region

# Riders (2), static people (7) and crowds (13) are not scored by the benchmark, but they are people.
CLASSES = {1: "person", 2: "person", 7: "person", 13: "person", 3: "car", 4: "bicycle", 5: "motorcycle"}
LABELS = frozenset(CLASSES.values())


def _fields(line: str) -> list[str]:
    line = line.replace("\u2212", "-")
    separator = next((mark for mark in ";\t," if mark in line.strip()), r"\s+")
    fields = [field.strip(" \t\"'\u00a0").replace(",", ".") for field in re.split(separator, line.strip())]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _rows(path: Path) -> list[list[float]]:
    rows: list[list[float]] = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        fields = _fields(line)
        if not fields or line.startswith("#") or (not rows and not re.match(r"[\d+-]", fields[0])):
            continue  # blank lines, comments and headings
        if ";" in line and (grouped := re.search(r"(?<![^;])[ \"]*-?[1-9]\.\d{3}(?!\d)", line)):
            raise InputError(
                f"{path}, line {number}: {grouped[0]} may be in thousands. Save it with commas between fields."
            )
        try:
            row = [float(field) for field in fields]
        except ValueError:
            row = []
        if not 6 <= len(row) <= 10 or (rows and len(row) != len(rows[0])) or not math.isfinite(sum(row)):
            raise InputError(
                f"{path}, line {number}: expected frame, id, left, top, width, height, flag, class and "
                f"visibility, as many numbers as on the other lines, but found '{line[:80]}'."
            )
        rows.append(row)
    require((rows, f"{path} has no rows: export it again, or remove it to audit without ground truth."))
    return rows


def read_ground_truth(path: Path) -> dict[int, list[Region]]:
    """Return the boxes of each frame in a `gt.txt`."""
    rows = _rows(path)
    # In the ten-column layout of MOT15, the eighth is a world coordinate and every row is a pedestrian.
    has_classes = all(8 <= len(row) <= 9 or (len(row) == 10 and row[7] in range(1, 14)) for row in rows)
    frames = defaultdict(list)
    for row in rows:
        frame, _, left, top, width, height = row[:6]
        if label := CLASSES.get(int(row[7]) if has_classes and row[7] != -1 else 1):
            frames[int(frame)].append(Region(label, (left - 1, top - 1, width, height)))  # counted from 1
    return dict(frames)


@dataclass(frozen=True, kw_only=True)
class Mot(PhotoSource):
    """Reads the sequences in `root/SPLIT/`, or the one in `root`. `limit` samples frames uniformly."""

    root: str
    split: str = "train"
    max_file_gb: float = 2.0

    def listing(self) -> list[Photo]:
        root = existing_folder(self.root, "dataset.root")
        folders = sorted(root.glob("img1")) or sorted((root / self.split).glob("*/img1"))
        require((folders, f"{root / self.split} has no SEQUENCE/img1: check dataset.root and dataset.split."))
        # MOT17 ships each video three times, once per detector.
        videos = {re.sub(r"-(DPM|FRCNN|SDP)$", "", f.parent.name): f.parent for f in reversed(folders)}
        return [photo for _, sequence in sorted(videos.items()) for photo in self._frames(sequence)]

    def check_concepts(self, concepts: Sequence[str]) -> None:
        if any(photo.annotation for photo in self.photos()):
            require_known(concepts, LABELS, "MOT", " To audit it without ground truth, use dataset=folder.")

    def _limited(self, photos: Sequence[Photo]) -> Sequence[Photo]:
        count = min(self.limit or len(photos), len(photos))
        return [photos[index] for index in np.linspace(0, len(photos) - 1, count).round().astype(int)]

    def _frames(self, sequence: Path) -> list[Photo]:
        files = list(find_images(sequence / "img1").values())
        require(*((p.stem.isdecimal(), f"{p} is not named by frame number, like 000001.jpg.") for p in files))
        frames = {int(path.stem): path for path in files}
        truth = None
        if (file := sequence / "gt" / "gt.txt").is_file() and files:
            check_size(file, self.max_file_gb, "dataset.max_file_gb")
            truth = read_ground_truth(file)
            # Listing an absent frame makes it an error, or a counted skip.
            frames = {
                n: files[0].with_stem(f"{n:06}") for n in truth if min(frames) < n < max(frames)
            } | frames
        width, height = self._frame_size(files)
        return [
            Photo(
                f"{sequence.name}/{path.name}",
                path,
                None if truth is None else Annotation(width, height, LABELS, truth.get(number, [])),
                self.max_pixels,
            )
            for number, path in sorted(frames.items())
        ]

    def _frame_size(self, files: Sequence[Path]) -> tuple[int, int]:
        for path in files:
            try:
                return upright_size(path, self.max_pixels)
            except UnreadableImageError:
                continue  # reported, or skipped, when the frame is selected
        return 0, 0
