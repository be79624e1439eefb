"""Images, and facts about them, as a Python caller gives them."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.data.folder import photos_below
from bodhi_exp.data.images import upright_rgb
from bodhi_exp.data.photos import Photo, on_one_scale


def _photo(number: int, image: Any) -> Photo:
    if isinstance(image, str | os.PathLike):
        photo = Photo(str(image), Path(image).expanduser(), in_dataset=False)
        photo.check_header()
        return photo
    if not isinstance(image, Image.Image):
        raise InputError(f"images[{number}] is a {type(image).__name__}: give a path or a PIL image.")
    file = io.BytesIO()
    try:
        if image.mode.startswith(("I", "F")):  # its values are kept, to be scaled with the others'
            Image.fromarray(np.asarray(ImageOps.exif_transpose(image))).save(file, "TIFF")
        else:
            upright_rgb(image).save(file, "PNG", compress_level=1, exif=b"", icc_profile=None)
    except (OSError, ValueError) as error:  # Pillow reads a file only now
        raise InputError(f"Cannot read images[{number}]: {error}. Replace it, or leave it out.") from None
    return Photo(f"image {number}", file.getvalue(), max_pixels=image.width * image.height, in_dataset=False)


def given_photos(images: Any) -> list[Photo]:
    """Return the pictures below a folder, sorted by their paths within it, or those of a list in its order."""
    if isinstance(images, str | os.PathLike):
        return photos_below(os.fspath(images), "images")
    ordered = isinstance(images, Iterable) and not isinstance(images, set | frozenset | Mapping)
    if not ordered:
        raise InputError(
            f"images is a {type(images).__name__}: give a folder, or a list of paths or PIL images."
        )
    return on_one_scale([_photo(number, image) for number, image in enumerate(images)])


def given_classes(values: Any, name: str, count: int) -> list[str]:
    """Return one class for each image as text, with "" where it is None or NaN."""
    ordered = isinstance(values, Iterable) and not isinstance(values, str | set | frozenset | Mapping)
    require((ordered, f"{name} is a {type(values).__name__}: give a list with one value for each image."))
    plain = values.tolist() if hasattr(values, "tolist") else values
    items = [item.tolist() if hasattr(item, "tolist") else item for item in plain]
    require(
        (
            len(items) == count,
            f"{name} has {len(items)} values for {count} images: give one each, in their order.",
        ),
        (all(map(pd.api.types.is_scalar, items)), f"{name} must hold one class for each image, not lists."),
    )
    return [
        "" if pd.isna(item) else str(int(item) if isinstance(item, float) and item.is_integer() else item)
        for item in items
    ]
