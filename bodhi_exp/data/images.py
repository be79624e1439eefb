"""Opening any ordinary picture as upright 8-bit RGB.

Transparent areas become white, and of more than three bands the first three are read. A JPEG, PNG, WebP, AVIF, GIF,
HEIC or DICOM file is recognised even without its suffix. Hidden files, folders such as __MACOSX that archivers add,
and the workdir are ignored.
"""

import io
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.files import walk_files
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.decoders import (
    DICOM_SUFFIXES,
    HEAD_BYTES,
    TIFF_SUFFIXES,
    Opened,
    Samples,
    as_samples,
    has_picture_signature,
    opened_page,
)
from bodhi_exp.data.parquet import ImageCell
from bodhi_exp.data.scales import Extent, Range, Scale, finite, range_in_use

MAX_PIXELS = 80_000_000
_SINGLE_SUFFIXES = {
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".hif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg",
    ".jpg", ".mpo", ".pbm", ".pcx", ".pgm", ".png", ".pnm", ".ppm", ".qoi", ".tga", ".webp",
}  # fmt: skip
SUFFIXES = {*_SINGLE_SUFFIXES, *TIFF_SUFFIXES, *DICOM_SUFFIXES}
# Notes and labels that lie beside pictures. Any other file may be a picture that we cannot read.
_COMPANION_SUFFIXES = {
    ".aae", ".cache", ".csv", ".data", ".db", ".html", ".ini", ".ipynb", ".json", ".jsonl", ".labels", ".log", ".md",
    ".names", ".py", ".sh", ".tsv", ".txt", ".xlsx", ".xml", ".xmp", ".yaml", ".yml",
}  # fmt: skip
_COMPANION_NAMES = {"dicomdir", "licence", "license", "readme"}
# Opening a file may import and register a plugin, which another thread can see half done. Decoding needs no lock.
_OPENING = Lock()


class UnreadableImageError(InputError):
    """A picture that is missing or damaged."""


class OversizedImageError(InputError):
    """A picture with more pixels than the limit."""

    @classmethod
    def of(cls, name: str, max_pixels: int) -> "OversizedImageError":
        """Return the error for the named picture."""
        return cls(f"{name} is over the limit of {max_pixels:,} pixels: shrink it.")


@dataclass(frozen=True)
class StackPage:
    """One of the pictures in a file that holds several."""

    path: Path
    index: int


Source = Path | StackPage | ImageCell | bytes


def name_of_picture(source: Source) -> str:
    """Return what a message calls a picture."""
    if isinstance(source, bytes):
        return "an embedded image"
    if isinstance(source, ImageCell):
        return f"{source.digest[:16]} in {source.file}"
    return str(source.path if isinstance(source, StackPage) else source)


def _file_of(source: Source) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if isinstance(source, ImageCell):
        return io.BytesIO(source.read())
    return Path(source.path if isinstance(source, StackPage) else source).open("rb")


@contextmanager
def open_header(source: Source, max_pixels: int = MAX_PIXELS) -> Iterator[Opened]:
    """Open a picture with no check of its size. Whatever fails while it is open is an error that names it."""
    name, index = name_of_picture(source), source.index if isinstance(source, StackPage) else 0
    try:
        with _file_of(source) as file, ExitStack() as stack:
            with _OPENING:
                if Image.MAX_IMAGE_PIXELS is not None:
                    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
                opened = stack.enter_context(opened_page(file, name, index))
            yield opened
    except (InputError, ImportError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise OversizedImageError.of(name, max_pixels) from None
    except Exception as error:  # each decoder has errors of its own
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "its format is not known" if unknown else getattr(error, "strerror", None) or error
        cause = " ".join(str(cause).split()).rstrip(".")
        raise UnreadableImageError(
            f"Cannot read the image {name}: {cause}. Replace it, or leave it out."
        ) from None


@contextmanager
def open_picture(source: Source, max_pixels: int) -> Iterator[Opened]:
    """Open a picture to decode it. One that is over the limit is refused, and unread pages are named."""
    with open_header(source, max_pixels) as opened:
        name = name_of_picture(source)
        if opened.pixels > max_pixels:
            raise OversizedImageError.of(name, max_pixels)
        if not isinstance(source, StackPage) and (count := len(opened.pages())) > 1:
            warn_once(f"{name} has {count} pages or frames, and only the first is read.")
        yield opened


def _to_eight_bits(values: NDArray[Any], window: Range | None = None) -> NDArray[np.uint8]:
    low, peak = window or range_in_use([Extent.of(values)])
    levels = 255 * (finite(values) - low) / ((peak - low) or 1)
    return np.asarray(np.rint(levels).clip(0, 255), dtype=np.uint8)


def _shown(samples: Samples, name: str) -> Image.Image:
    if (count := samples.bands.shape[2]) not in (1, 3):
        warn_once(f"{name} has {count} bands, and the first {min(count, 3)} are read as its colours.")
    levels = _to_eight_bits(samples.bands[..., :3], samples.window)
    levels = 255 - levels if samples.inverted else levels
    colours = levels[..., 0] if count == 1 else np.pad(levels, [(0, 0), (0, 0), (0, 3 - levels.shape[2])])
    image = Image.fromarray(colours)
    if samples.alpha is not None:
        image.putalpha(Image.fromarray(_to_eight_bits(samples.alpha)))
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_eight_bits(np.asarray(image)))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # converters often leave an RGB profile behind
            source, target = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(source: Source, max_pixels: int, scale: Scale | None = None) -> Image.Image:
    """Return a picture as `load_image` does. One of more than 8 bits is shown on `scale`, or else on its own."""
    with open_picture(source, max_pixels) as opened:
        decoded = as_samples(opened.decode())
        if not isinstance(decoded, Samples):
            return _to_rgb(decoded)
        if scale and opened.deep:
            decoded = scale.applied(decoded)
        return _to_rgb(_shown(decoded, name_of_picture(source)))


def load_image(
    path: str | Source, *, max_pixels: int = MAX_PIXELS, value_range: tuple[float, float] | None = None
) -> Image.Image:
    """Return a picture upright and in 8-bit RGB, with any transparency shown over white.

    Args:
        value_range: The values of black and white in a deep picture. By default they are judged from the picture.
    """
    if value_range is not None:
        is_range = len(value_range) == 2 and value_range[0] < value_range[1]
        require((is_range, f"value_range={value_range} is not a range: give black and white, as (0, 4095)."))
    try:
        return read_image(
            Path(path) if isinstance(path, str) else path, max_pixels, Scale(stated=value_range)
        )
    except OversizedImageError as error:
        raise OversizedImageError(f"{error} Or read it with load_image and a larger max_pixels.") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return a picture that is already open as `load_image` would return its file."""
    image = ImageOps.exif_transpose(image)
    return image if image.mode == "RGB" else _to_rgb(image)


def upright_size(source: Source, max_pixels: int = MAX_PIXELS) -> tuple[int, int]:
    """Return the width and height that `load_image` would give, from the header where possible."""
    with open_picture(source, max_pixels) as opened:
        return opened.size()


def size_if_readable(source: Source, max_pixels: int = MAX_PIXELS) -> tuple[int, int]:
    """Return the upright size, or (0, 0) for a picture that will be reported or skipped once it is selected."""
    with suppress(UnreadableImageError, OversizedImageError):
        return upright_size(source, max_pixels)
    return 0, 0


def pages_of(path: Path, *, animations: bool = False) -> list[Path | StackPage]:
    """Return each page of a TIFF or DICOM stack, and on request each frame of an animation, or else the file."""
    if animations or path.suffix.lower() not in _SINGLE_SUFFIXES:
        with suppress(UnreadableImageError, OversizedImageError), open_header(path) as opened:
            if (indices := opened.pages()) != [0]:
                return [StackPage(path, index) for index in indices]
    return [path]


def _is_picture(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    with suppress(OSError):  # scanners and browsers save pictures without a suffix
        if path.is_file():
            with path.open("rb") as file:
                return has_picture_signature(file.read(HEAD_BYTES))
    return False


def scan_images(folder: Path) -> tuple[dict[str, Path], int]:
    """Return the pictures below a folder by relative name, and how many other files were left out."""
    found, left_out = dict[str, Path](), list[str]()
    for path in walk_files(folder):
        name = path.relative_to(folder).as_posix()
        if path.suffix.lower() in _COMPANION_SUFFIXES or path.name.lower() in _COMPANION_NAMES:
            continue
        if not _is_picture(path):
            left_out.append(name)
            continue
        composed = unicodedata.normalize("NFC", name)
        has_twin = composed != name and (folder / composed).exists() and not path.samefile(folder / composed)
        found[name if has_twin else composed] = path
    if left_out:
        advice = "Convert any that are pictures to PNG or JPEG."
        warn_once(f"In {folder}, files of other formats are left out: {some(left_out)}. {advice}")
    return dict(sorted(found.items())), len(left_out)


def files_below(folders: Iterable[Path], suffixes: Collection[str]) -> set[str]:
    """Return the absolute paths of the files of some kinds. None is opened, as there may be 100,000."""
    paths = (str(path) for folder in folders for path in walk_files(folder.absolute()))
    return {path for path in paths if path[path.rfind(".") :].lower() in suffixes}


def unlisted_images(folders: Iterable[Path], listed: Iterable[Path]) -> list[str]:
    """Return the pictures below some folders that are not among those listed."""
    known = {unicodedata.normalize("NFC", str(path.absolute())) for path in listed}
    return sorted(p for p in files_below(folders, SUFFIXES) if unicodedata.normalize("NFC", p) not in known)


def find_images(folder: Path) -> dict[str, Path]:
    """Return the pictures below a folder by relative name, in an order that is the same on every system."""
    return scan_images(folder)[0]


def jpeg_bytes(image: Image.Image) -> int:
    """Return what it would cost to send the picture itself, at quality 85."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return file.tell()
