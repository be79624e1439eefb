"""Pairing stored features with their pictures: by name where they have names, and otherwise by order."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from bodhi_exp.core.arrays import as_tensor
from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.files import walk_files
from bodhi_exp.data.array_files import read_arrays

_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors", ".h5", ".hdf5")
_LIMIT_GB = 8.0


def _comparable(name: str) -> PurePosixPath:
    """macOS stores an accent apart from its letter, and Windows divides a path with backslashes."""
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def _shared_folders(first: PurePosixPath, second: PurePosixPath) -> int:
    """Count the folders that two paths have in common, going up from their files."""
    pairs = zip(reversed(first.parent.parts), reversed(second.parent.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _paired(names: Sequence[str], pictures: Sequence[str]) -> list[str]:
    """Return each picture's name among `names`: 7.jpg takes 7.npy or 7.jpg.npy, from the likeliest folder."""
    by_stem = defaultdict(list)
    for name in names:
        path = _comparable(name)
        by_stem[path.stem if path.suffix.lower() in _SUFFIXES else path.name].append(name)
    chosen, folders = {}, {_comparable(picture).parent.name for picture in pictures} - {""}
    for picture in pictures:
        path = _comparable(picture)
        namesakes = by_stem[path.name] or by_stem[path.stem]
        nearness = {name: _shared_folders(_comparable(name), path) for name in namesakes}
        best = [name for name in namesakes if nearness[name] == max(nearness.values())]
        # Where cats/7.npy is missing, cats/7.jpg must not take dogs/7.npy.
        best = [name for name in best if nearness[name] or _comparable(name).parent.name not in folders]
        require((len(best) < 2, f"The features of {picture} may be any of {some(best)}: keep one."))
        if best:
            chosen[picture] = best[0]
    missing = [picture for picture in pictures if picture not in chosen]
    if missing:
        advice = "Give the pictures as paths, and name the features after them, as 7.npy for 7.jpg"
        taken = set(chosen.values())
        spare = [_comparable(name).name for name in names if name not in taken]
        others = f" These have no picture: {some(spare)}." if spare else ""
        raise InputError(f"encoder has no features for {some(missing)}.{others} {advice}.")
    shared = [name for name, count in Counter(chosen.values()).items() if count > 1]
    require((not shared, f"Several pictures have the name of {some(shared)}: give each its own features."))
    return [chosen[picture] for picture in pictures]


def _one_image(features: Any) -> Tensor:
    name = "encoder"
    if isinstance(features, Path):
        name, features = str(features), read_arrays(features, _LIMIT_GB)
        if isinstance(features, Mapping):
            require((len(features) == 1, f"{name} holds {some(list(features))}: keep the one that is sent."))
            (features,) = features.values()
    tensor = as_tensor(features, name).cpu()
    has_batch_axis = tensor.ndim > 1 and len(tensor) == 1
    return tensor[0] if has_batch_axis else tensor


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _from_folder(folder: Path, pictures: Sequence[str]) -> list[Tensor]:
    found = list(walk_files(folder))
    files = {str(path): path for path in found if path.suffix.lower() in _SUFFIXES}
    held = f"It holds {some([path.name for path in found], 3)}" if found else "It is empty"
    advice = f"Save each message with its shape and type, as one of {', '.join(_SUFFIXES)}"
    require((files, f"{folder} has no file of features. {held}. {advice}."))
    paired = _paired(list(files), pictures)
    left = [str(files[name].relative_to(folder)) for name in sorted(files.keys() - set(paired))]
    advice = "add their pictures, or give a list of the files to use"
    require((not left, f"In {folder}, {some(left)} belong to none of the pictures: {advice}."))
    return [_one_image(files[name]) for name in paired]


def features_of(stored: Any, pictures: Sequence[str]) -> list[Tensor]:
    """Return the features of each of the named pictures.

    Args:
        stored: A folder or a list of files, or a dict, whose names are the pictures'. Or an array or a list with
            one row for each picture, in their order.
    """
    if _is_path(stored):
        folder = Path(stored).expanduser()
        advice = "give a module, a function, an ONNX file, or a folder of features"
        require((folder.is_dir(), f"encoder={stored} is neither an .onnx file nor a folder: {advice}."))
        return _from_folder(folder, pictures)
    if isinstance(stored, list | tuple) and stored and all(map(_is_path, stored)):
        stored = {os.fspath(path): Path(path).expanduser() for path in stored}
    if isinstance(stored, Mapping):
        named = {str(name): features for name, features in stored.items()}
        return [_one_image(named[name]) for name in _paired(list(named), pictures)]

    if not isinstance(stored, list | tuple):
        if getattr(stored, "ndim", 0) < 2:
            advice = (
                "give a module, a function, or an array with one row for each image, or a folder of features"
            )
            raise InputError(f"encoder is a {type(stored).__name__} that cannot be used: {advice}.")
        stored = as_tensor(stored, "encoder")
    count = len(pictures)
    require((len(stored) == count, f"encoder has {len(stored)} rows for {count} images: give one each."))
    return [as_tensor(row, "encoder").cpu() for row in stored]
