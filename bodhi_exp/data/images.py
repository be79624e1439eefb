"""Opening any ordinary picture as upright 8-bit RGB."""

import io
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import walk_files

MAX_PIXELS = 80_000_000
SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


class UnreadableImageError(InputError):
    """A picture that is missing or damaged."""


@contextmanager
def _opened(source: str | Path | bytes, max_pixels: int) -> Iterator[Image.Image]:
    name = "an embedded image" if isinstance(source, bytes) else source
    too_large = f"{name} is over the limit of {max_pixels:,} pixels: shrink it or raise dataset.max_pixels."
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.width * image.height > max_pixels:
                raise InputError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnreadableImageError(
            f"Cannot read the image {name}: {cause}. Replace it, or set dataset.skip_unreadable=true."
        ) from None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Rescale deep greyscale by the bit depth in use: medical files often fill only 12 of 16 bits."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0, neginf=0)
    low, peak = min(values.min(), 0), values.max()
    if image.mode == "F" and low == 0 and peak <= 1:
        peak = 1
    elif low == 0 and peak <= 65535:
        widened = not (values % 257).any() or not (values % 256).any()
        peak = 65535 if widened else 2 ** max(8, int(peak).bit_length()) - 1
    return Image.fromarray(np.rint(255 * (values - low) / ((peak - low) or 1)).astype(np.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # converters often leave an RGB profile behind
            source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_image(path: str | Path | bytes, *, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Return a picture upright and in 8-bit RGB, with any transparency shown over white."""
    with _opened(path, max_pixels) as image:
        return _to_rgb(ImageOps.exif_transpose(image))


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return a picture that is already open as `load_image` would return its file."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "RGB":
        return image
    # By way of a lossless file, so that 16-bit and transparent images are read as their files are.
    file = io.BytesIO()
    image.save(file, "PNG" if image.mode in ("P", "L") else "TIFF")
    return load_image(file.getvalue())


def upright_size(source: Path | bytes, max_pixels: int = MAX_PIXELS) -> tuple[int, int]:
    """Return the width and height that `load_image` would give, from the header where possible."""
    with _opened(source, max_pixels) as image:
        # Pillow already gives a TIFF's size upright.
        sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def find_images(folder: Path) -> dict[str, Path]:
    """Return the pictures below a folder by relative name, in an order that is the same on every system."""
    paths = [path for path in walk_files(folder) if path.suffix.lower() in SUFFIXES]
    names = [unicodedata.normalize("NFC", path.relative_to(folder).as_posix()) for path in paths]
    return dict(sorted(zip(names, paths, strict=True)))


def jpeg_bytes(image: Image.Image) -> int:
    """Return what it would cost to send the picture itself, at quality 85."""
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.tell()
