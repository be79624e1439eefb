"""Looking at what a redaction sends, from Python."""

import os
from collections.abc import Callable

from PIL import Image

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.given import given_photos
from bodhi_exp.data.pictures import Picture
from bodhi_exp.redaction.base import Redaction, Several
from bodhi_exp.redaction.detector import Detector
from bodhi_exp.redaction.downscale import Downscale
from bodhi_exp.redaction.ocr import Ocr

# The options of conf/redaction that need only the picture.
BUILT_IN: dict[str, Callable[[], Redaction | None]] = {
    "ocr": Ocr,
    "detector": Detector,
    "detector_and_ocr": lambda: Several(first=Detector(), second=Ocr()),
    "downscale": Downscale,
    "none": lambda: None,
}


def _chosen(redaction: object) -> Redaction | None:
    if isinstance(redaction, Redaction):
        return redaction
    if isinstance(redaction, str) and redaction in BUILT_IN:
        return BUILT_IN[redaction]()
    advice = f"give one of {', '.join(BUILT_IN)}, or a Redaction object"
    if redaction == "annotations":
        raise InputError(
            f"redaction='annotations' needs a data set's annotations, and a picture has none: {advice}."
        )
    raise InputError(f"redaction={redaction!r} is not known: {advice}.")


def redact(image: str | os.PathLike[str] | Image.Image, redaction: str | Redaction = "ocr") -> Image.Image:
    """Return a picture as the encoder would get it: upright, in RGB, and with the redaction's boxes painted grey.

    Args:
        image: A path or a PIL image, which is left as it is.
        redaction: The name of a built-in redaction, with its default settings, or a `Redaction`.
    """
    if not isinstance(image, str | os.PathLike | Image.Image):
        raise InputError(f"image is a {type(image).__name__}: give a path or a PIL image.")
    chosen = _chosen(redaction)
    (photo,) = given_photos([image])
    if chosen is None:
        return photo.load()
    chosen.check([photo])
    return chosen.applied(Picture.of(photo), Cache()).load()
