"""Where the images, labels and class names of a YOLO data set are.

Splits come from data.yaml, or from folders such as images/val/, valid/ and obj_train_data/. An image's label file
lies beside it, or at the same path under labels/ as the image has under images/.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from bodhi_exp.core.concepts import plain
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import read_text
from bodhi_exp.data.annotated import matching_files
from bodhi_exp.data.images import scan_images
from bodhi_exp.data.label_files import class_names

_SPLIT = r"(?:mini)?(?:train|val|valid|validation|test)(?:[-_]?\d+)?"
_NAME_FILES = ("classes.txt", "obj.names", "*.names", "_darknet.labels")
_YAML_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class YoloConfig:
    """What a `data.yaml`, or a plain list of names, says.

    Args:
        names: Each class's name, by its number.
        splits: The folders, or the files that list images, of each split.
        base: The folder that those start from, on the computer where the file was written.
        has_keypoints: A row's box is followed by the points of a pose.
    """

    names: dict[int, str]
    splits: dict[str, list[str]]
    base: str = ""
    has_keypoints: bool = False

    @classmethod
    def read(cls, file: Path, encoding: str | None) -> "YoloConfig":
        """Read a YAML file with `names`, or a text file with a name on each line."""
        if file.suffix.lower() not in _YAML_SUFFIXES:
            return cls(dict(enumerate(class_names(file, encoding))), {})
        try:  # all as text, or a class named "no" would be False
            document = yaml.load(read_text(file, encoding), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{file} is not valid YAML ({' '.join(str(error).split())}).") from None
        names = document.get("names") if isinstance(document, dict) else None
        names = {str(n): name for n, name in enumerate(names)} if isinstance(names, list) else names
        problem = f"{file} does not name the classes: write names: [person, car], or set dataset.classes."
        if not names or not isinstance(names, dict):
            raise InputError(problem)
        require((all(key.isdecimal() and isinstance(name, str) for key, name in names.items()), problem))
        splits = {key: _entries(value) for key, value in document.items() if re.fullmatch(_SPLIT, key)}
        return cls(
            {int(key): plain(name) for key, name in names.items()},
            {name: entries for name, entries in splits.items() if entries},
            "".join(_entries(document.get("path"))),
            "kpt_shape" in document,
        )


def _entries(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [one for one in values if isinstance(one, str) and one not in ("", "null", "~")]


def description_files(root: Path, encoding: str | None) -> list[Path]:
    """Return the files that name a data set's classes: those of the first kind that is there."""
    files = matching_files(root, "*.y*ml")
    files = [path for path in files if re.search(r"""\bnames["']?\s*:""", read_text(path, encoding))]
    if files:
        return [path for path in files if path.stem in ("data", "dataset")][:1] or files
    for prefix, name in product(("", "*/", "*/*/"), _NAME_FILES):
        files = matching_files(root, prefix + name)
        if files:
            return files
    return []


def split_folders(root: Path) -> dict[str, list[str]]:
    """Return the splits of a data set that does not describe them, or else all of it as one."""
    folders = sorted(
        path.relative_to(root).as_posix() for path in (*root.glob("*/"), *root.glob("images/*/"))
    )
    for layout in (f"images/({_SPLIT})", f"({_SPLIT})", r"obj_(.+)_data"):
        found = list(filter(None, (re.fullmatch(layout, name, re.IGNORECASE) for name in folders)))
        if found:
            return {m[1]: [f"{m[0]}/images" if (root / m[0] / "images").is_dir() else m[0]] for m in found}
    return {"all": ["images" if (root / "images").is_dir() else "."]}


def _located(entry: str, root: Path, *others: Path) -> Path:
    """Return where a path is now. Exporters start it with folders that they did not export, or with ".."."""
    entry = entry.strip().replace("\\", "/")
    parts = [part for part in PurePosixPath(entry).parts if part not in ("/", "..")]
    tails = [root.joinpath(*parts[start:]) for start in range(max(1, len(parts) - 1))]
    places = [*tails, *(folder / entry for folder in (*others, root))]
    return next((place for place in places if place.exists()), root / entry)


def images_of(entry: str, root: Path, base: str, encoding: str | None) -> tuple[dict[str, Path], int]:
    """Return the images in a split's folder or list by name, and the number of other files left out."""
    place = _located(entry, root, root / Path(base).expanduser())
    if place.is_dir():
        return scan_images(place)
    if not place.is_file():
        raise InputError(f"{place} does not exist: set dataset.split, or name a folder in dataset.images.")
    lines = [line for line in read_text(place, encoding).splitlines() if line.strip()]
    paths = [_located(line, place.parent, root) for line in lines]
    return {(p.relative_to(root) if p.is_relative_to(root) else p).as_posix(): p for p in paths}, 0


def label_folders(images: Path) -> Iterator[Path]:
    """Yield where the labels of a folder of images may be: in `labels`, which mirrors `images`, or beside them."""
    parts = images.absolute().parts
    for depth in reversed(range(len(parts))):
        if parts[depth].lower() in ("images", "jpegimages"):
            yield from (Path(*parts[:depth], name, *parts[depth + 1 :]) for name in ("labels", "Labels"))
            break
    yield images


def is_note(path: str) -> bool:
    """Tell by its name whether a text file among the labels is a list or a note."""
    usual = rf"classes|labels|images|notes|licen[cs]e|readme.*|{_SPLIT}"
    return bool(re.fullmatch(usual, Path(path).stem, re.IGNORECASE))
