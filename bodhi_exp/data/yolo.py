"""YOLO labels: for each image, a text file with a box, a polygon or an oriented box on each line.

A confidence and a track id may follow a box, or keypoints if data.yaml has `kpt_shape`. A confidence may follow a
polygon. The first 200 label files are checked for rows that could be misread.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.files import check_size
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.annotated import AnnotatedSource
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.images import files_below, scan_images, size_if_readable, unlisted_images
from bodhi_exp.data.label_files import number_rows
from bodhi_exp.data.photos import LazyPhotos, Photo
from bodhi_exp.data.regions import Annotation, Region, enclosing_box
from bodhi_exp.data.yolo_columns import check_fifth_number, check_keypoints
from bodhi_exp.data.yolo_layouts import (
    YoloConfig,
    description_files,
    images_of,
    is_note,
    label_folders,
    split_folders,
)

_COLUMNS = (
    "a class, then a box's centre and size or a polygon's points, as shares of the image's sides "
    "(keypoints need kpt_shape in data.yaml, or dataset.rows=boxes)"
)
_SAMPLED_FILES = 200  # from which the meaning of the columns is judged


def _are_tracked(rows: Sequence[Sequence[float]]) -> bool:
    """A tracker adds a confidence and an id to each box, which is then as long as a triangle."""
    return all(len(row) == 6 and row[5] >= 1 and row[5].is_integer() for row in rows)


@dataclass(frozen=True, kw_only=True)
class Yolo(AnnotatedSource):
    """Reads images and their YOLO labels. `images` and `annotations` name their two folders.

    Args:
        classes: The file that names the classes, if it is not a `data.yaml`, `classes.txt` or `obj.names`.
        rows: What long rows hold: upright "boxes", whose further numbers are ignored, or "polygons".
    """

    classes: str | None = None
    rows: Literal["auto", "boxes", "polygons"] = "auto"

    def conditions(self) -> list[tuple[object, str]]:
        return [
            *super().conditions(),
            (None in (self.split, self.images), "images replaces dataset.split: give only one."),
        ]

    def splits(self) -> dict[str, list[str]]:
        return self._description.splits or split_folders(self._root)

    def listing(self) -> Sequence[Photo]:
        names = list(self._images)
        if self.regions != "none" and not any(map(self._label_file, names)):
            advice = "name their folder in dataset.annotations, or set dataset.regions=none"
            raise InputError(f"No image in {self._root} has a .txt file of labels: {advice}.")
        if self.regions != "none" and self.rows != "boxes":
            self._check_columns(names)
        return LazyPhotos(names, self._photo)  # each needs its image's size, and `limit` may want a few

    def _check_columns(self, names: Sequence[str]) -> None:
        sampled = islice(filter(None, map(self._label_file, names)), _SAMPLED_FILES)
        files = {file: [row[1:] for _, row in self._rows(file)] for file in sampled}
        check_fifth_number(files)
        if self.rows == "auto" and not self._description.has_keypoints:
            check_keypoints({file: rows for file, rows in files.items() if not _are_tracked(rows)})

    def photos(self) -> list[Photo]:
        if self._without_labels:
            warn_once(f"These images have no file of labels, so show no class: {some(self._without_labels)}.")
        if orphans := self._without_images:
            warn_once(f"Files of labels that have no picture are left out: {some(orphans, 3)}.")
        return super().photos()

    def counts(self) -> dict[str, int]:
        own = {"files_left_out": self._scan[1], "images_without_labels": len(self._without_labels)}
        return super().counts() | own | {"labels_without_image": len(self._without_images)}

    @cached_property
    def _without_labels(self) -> list[str]:
        return [p.name for p in self._selection[0] if p.annotation and not self._label_file(p.name)]

    @cached_property
    def _without_images(self) -> list[str]:
        if self.regions == "none":
            return []
        places = {
            str(images.absolute()): [one.absolute() for one in where]
            for images, where in self._label_folders.items()
        }
        pictures = [*(str(path.absolute()) for path in self._images.values()), *self._unlisted]
        wanted = {  # as text, which is many times faster than paths
            f"{labels}{os.sep}{name.rpartition('.')[0] or name}.txt"
            for folder, name in map(os.path.split, pictures)
            for labels in places.get(folder, ())
        }
        found = files_below({one for where in places.values() for one in where}, [".txt"])
        return sorted(path for path in found - wanted if not is_note(path))

    def _split_entries(self) -> list[str]:
        """Return the folders, or the files that list images, of the chosen split."""
        splits = self.splits()
        return splits[self._chosen(splits)]

    @cached_property
    def _unlisted(self) -> list[str]:
        entries = [] if self.images else self._split_entries()
        if not any(entry.lower().endswith(".txt") for entry in entries):  # a folder is taken whole
            return []
        return unlisted_images(self._label_folders, self._images.values())

    def _concepts(self) -> Collection[str]:
        return frozenset(self._description.names.values())

    @cached_property
    def _description(self) -> YoloConfig:
        if self.classes is not None:
            return YoloConfig.read(self._located("classes", self.classes, "file"), self.encoding)
        files, advice = description_files(self._root, self.encoding), "name the right file in dataset.classes"
        if not files and self.regions == "none":
            return YoloConfig({}, {})
        require((files, f"{self._root} has no data.yaml, classes.txt or obj.names: {advice}."))
        first, *others = (YoloConfig.read(file, self.encoding) for file in files)
        require((all(other == first for other in others), f"{some(files)} disagree: {advice}."))
        return first

    @cached_property
    def _scan(self) -> tuple[dict[str, Path], int]:
        """The split's images by name, and how many other files were left out."""
        if self.images is not None:
            parts = {"": scan_images(self._located("images", self.images, "folder"))}
        else:
            entries, base = self._split_entries(), self._description.base
            parts = {entry: images_of(entry, self._root, base, self.encoding) for entry in entries}
        images = {
            name if len(parts) == 1 else f"{entry}/{name}": path
            for entry, (found, _) in parts.items()
            for name, path in found.items()
        }
        if not images:
            raise InputError(
                f"{self._root} has no picture in this split: check dataset.split, or set dataset.images."
            )
        return dict(sorted(images.items())), sum(left_out for _, left_out in parts.values())

    @property
    def _images(self) -> dict[str, Path]:
        return self._scan[0]

    @cached_property
    def _label_folders(self) -> dict[Path, list[Path]]:
        """Where the labels of each folder of images may be."""
        names = {path.parent: name for name, path in self._images.items()}
        if self.annotations is None:
            return {folder: list(label_folders(folder)) for folder in names}
        top, found = self._located("annotations", self.annotations, "folder"), {}
        for folder, name in names.items():  # an image from a list is named by its whole path
            parts = Path(name.lstrip("/")).parts[:-1]
            tails = [top.joinpath(*parts[start:]) for start in range(len(parts) + 1)]
            found[folder] = [next(tail for tail in tails if tail.is_dir())]
        owners = dict[tuple[Path, str], Path]()
        for path in self._images.values():
            labels = found[path.parent][0]
            other = owners.setdefault((labels, path.stem), path)
            if other.parent != path.parent and (labels / f"{path.stem}.txt").is_file():
                raise InputError(
                    f"{path.stem}.txt in {labels} may be for {other} or {path}: give the labels the images' subfolders."
                )
        return found

    def _label_file(self, name: str) -> Path | None:
        image = self._images[name]
        places = (folder / f"{image.stem}.txt" for folder in self._label_folders[image.parent])
        return next((place for place in places if place.is_file()), None)

    def _rows(self, file: Path) -> list[tuple[str, list[float]]]:
        check_size(file, self.max_file_gb, "dataset.max_file_gb")
        return list(number_rows(file, self.encoding, _COLUMNS))

    def _regions(self, file: Path, size: tuple[int, int]) -> list[Region]:
        """Return the objects that a file of labels puts in an image of some width and height."""
        rows, names, regions = self._rows(file), self._description.names, []
        all_boxes = self.rows == "boxes"
        if self.rows == "auto":
            all_boxes = self._description.has_keypoints or _are_tracked([row[1:] for _, row in rows])
        for problem, (number, *values) in rows:
            is_box = len(values) < 6 or all_boxes
            shares = values[: 4 if is_box else len(values) // 2 * 2]
            if len(shares) < 4 or not all(-0.5 <= share <= 1.5 for share in shares):
                raise InputError(problem)
            if len(values) == 5 and self.rows != "boxes":
                is_confidence_or_id = 0 <= values[4] <= 1 or values[4].is_integer()
                require((is_confidence_or_id, problem))
            if number not in names:
                advice = f"only {len(names)} classes are named, counted from 0: check dataset.classes"
                raise InputError(f"{file} has the class {number:g}, and {advice}.")
            points = [share * size[place % 2] for place, share in enumerate(shares)]
            if is_box:
                x, y, width, height = points
                points = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            outline = [points] if self.regions == "masks" and not is_box else None
            regions.append(Region(names[int(number)], enclosing_box(points), outline))
        return regions

    def _photo(self, name: str) -> Photo:
        path, annotation = self._images[name], None
        if self.regions != "none":
            size, file = size_if_readable(path, self.max_pixels), self._label_file(name)
            annotation = Annotation(*size, self._concepts(), self._regions(file, size) if file else [])
        return Photo(name, path, annotation, self.max_pixels)


def coco_or_yolo(root: str, split: str | None, *, max_pixels: int, max_file_gb: float) -> AnnotatedSource:
    """Return the reader of a folder that may hold either kind of annotations."""
    coco = Coco(root=root, split=split, max_pixels=max_pixels, max_file_gb=max_file_gb)
    # Label Studio leaves a notes.json beside YOLO labels, and Ultralytics' COCO holds both kinds.
    is_coco = any(file.name.startswith("instances_") for file in coco.splits().values())
    if is_coco or not description_files(Path(root).expanduser(), None):
        return coco
    return Yolo(root=root, split=split, max_pixels=max_pixels, max_file_gb=max_file_gb)
