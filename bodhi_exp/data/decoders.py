"""Opening a picture's file with the library that reads it whole.

Pillow keeps only the high byte of deep colour, so those files go to tifffile and imagecodecs.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from bodhi_exp.core.extras import extra_module

HEAD_BYTES = 132  # DICOM's signature ends here
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
TIFF_SUFFIXES = (".btf", ".tif", ".tiff")
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # TIFF's photometric interpretations


@dataclass(frozen=True)
class Samples:
    """Upright values as they are stored, where Pillow has no mode for them.

    Args:
        bands: Shape (height, width, bands).
        alpha: Shape (height, width).
        window: The values that are shown as black and as white, if the file says.
        inverted: The file shows its lowest values as white.
        measured: The values before a DICOM file's window, in its own units. Shaped as `bands`.
    """

    bands: NDArray[Any]
    alpha: NDArray[Any] | None = None
    window: tuple[float, float] | None = None
    inverted: bool = False
    measured: NDArray[Any] | None = None


@dataclass(frozen=True)
class Opened:
    """One page of an open file, of which only the header has been read.

    Args:
        pixels: Its area, counted again for each four bands after the first four.
        size: Returns its width and height when upright.
        pages: Returns the indices of all the file's pages, without thumbnails.
        lossy: Whether compression has changed its values.
        deep: Whether its values have to be rescaled to 8 bits.
    """

    pixels: int
    size: Callable[[], tuple[int, int]]
    decode: Callable[[], Image.Image | Samples]
    pages: Callable[[], list[int]]
    lossy: bool = False
    deep: bool = False


def as_samples(decoded: Image.Image | Samples) -> Image.Image | Samples:
    """Return a deep picture's values, and any other picture as it is."""
    is_deep = isinstance(decoded, Image.Image) and decoded.mode.startswith(("I", "F"))
    return Samples(np.asarray(decoded)[..., None]) if is_deep else decoded


def _is_dicom(head: bytes) -> bool:
    return head[128:132] == b"DICM"


def _is_heif(head: bytes) -> bool:
    return head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and b"avif" not in head[16:40]


def has_picture_signature(head: bytes) -> bool:
    """Tell whether a file's first bytes are a picture's. TIFF's do not count: cameras' raw files share them."""
    common = head.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8")) or head[8:12] in (b"WEBP", b"avif")
    return common or _is_dicom(head) or _is_heif(head)


def _upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    values = values.swapaxes(0, 1) if orientation in _SIDEWAYS else values
    if orientation in (3, 4, 7, 8):
        values = np.flipud(values)
    return np.fliplr(values) if orientation in (2, 3, 6, 7) else values


def _content(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _orientation(file: IO[bytes], image: Image.Image) -> int:
    # A PNG's metadata may follow the pixels, so Pillow would decode those to look for it.
    if image.format == "PNG":
        content = _content(file)
        if not any(keyword in content for keyword in (b"eXIf", b"exif", b"com.adobe.xmp")):
            return 1
    return int(image.getexif().get(ExifTags.Base.Orientation) or 1)


def _is_deep_colour(file: IO[bytes], head: bytes, image: ImageFile.ImageFile) -> bool:
    """Pillow's mode does not tell, so this reads each format's own header."""
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        stream = _content(file).partition(b"\xff\x4f\xff\x51")[2]
        return stream[38] & 0x7F >= 8  # the first component's bits, less one
    if image.format == "PPM" and image.mode == "RGB":
        tile: Any = image.tile[0]
        return bool(tile.codec_name == "ppm" and tile.args[1] > 255)
    return image.format == "PNG" and head[24] == 16 and head[25] != 0


def _deep_colour(file: IO[bytes], image: ImageFile.ImageFile) -> Samples:
    import imagecodecs

    if image.format == "PPM":
        tile: Any = image.tile[0]
        values = np.frombuffer(_content(file), ">u2", 3 * image.width * image.height, tile.offset)
        window = (0, tile.args[1]) if tile.args[1] < 65535 else None
        return Samples(values.reshape(image.height, image.width, 3), None, window)
    orientation = _orientation(file, image)
    decode: Any = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
    values = _upright(decode(_content(file)), orientation)
    return Samples(values) if values.shape[2] == 3 else Samples(values[..., :-1], values[..., -1])


@contextmanager
def _by_pillow(file: IO[bytes], head: bytes, index: int) -> Iterator[Opened]:
    with Image.open(file) as image:
        if index:
            image.seek(index)
        deep_colour = _is_deep_colour(file, head, image)
        # A phone's JPEG holds previews and depth maps, and a PSD layers, beside the picture itself.
        paged = image.format not in ("MPO", "PSD")
        yield Opened(
            pixels=image.width * image.height,
            size=lambda: image.size[::-1] if _orientation(file, image) in _SIDEWAYS else image.size,
            decode=lambda: _deep_colour(file, image) if deep_colour else ImageOps.exif_transpose(image),
            pages=lambda: list(range(getattr(image, "n_frames", 1) if paged else 1)),
            lossy=image.format in ("JPEG", "MPO", "AVIF", "HEIF")
            or (image.format == "WEBP" and b"VP8L" not in _content(file)),
            deep=deep_colour or image.mode.startswith(("I", "F")),
        )


def _tiff_page(file: IO[bytes], page: Any, index: int, orientation: int) -> Image.Image | Samples:
    colours = 3 if page.photometric == _RGB else 1
    has_alpha = any(kind in (1, 2) for kind in page.extrasamples[:1])
    ordinary = (
        page.bitspersample <= 8 and page.sampleformat == 1 and page.samplesperpixel == colours + has_alpha
    )
    if ordinary or page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        with Image.open(file) as image:
            image.seek(index)
            shown = ImageOps.exif_transpose(image)
        if page.photometric != _WHITE_IS_ZERO:
            return shown
        return Samples(255 - np.asarray(shown.convert("L"))[..., None], inverted=True)  # a mask needs to know
    if page.imagedepth > 1:
        raise ValueError("it is a volume in one page, so save each slice as a page")
    planes = page.asarray(squeeze=False)  # (planes, depth, height, width, samples)
    values = _upright(np.concatenate(list(planes[:, 0]), axis=-1), orientation)
    if has_alpha:
        return Samples(np.delete(values, colours, axis=2), values[..., colours])
    return Samples(values, inverted=page.photometric == _WHITE_IS_ZERO)


@contextmanager
def _by_tifffile(file: IO[bytes], index: int) -> Iterator[Opened]:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page: Any = tiff.pages[index]
        orientation = int(page.tags.valueof("Orientation", 1))
        size = page.imagewidth, page.imagelength

        def pages() -> list[int]:
            kinds = [one.aspage() for one in tiff.pages]
            return [n for n, one in enumerate(kinds) if not (one.is_reduced or one.is_mask)] or [0]

        yield Opened(
            pixels=size[0] * size[1] * math.ceil(page.samplesperpixel / 4),
            size=lambda: size[::-1] if orientation in _SIDEWAYS else size,
            decode=partial(_tiff_page, file, page, index, orientation),
            pages=pages,
            lossy=page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG),
            deep=page.bitspersample > 8 or page.sampleformat != 1,
        )


def _dicom_frame(dicom: Any, pixels: Any, index: int) -> Samples:
    """Return a frame as a viewer first shows it: through the file's own palette, rescaling and window."""
    values = pixels.pixel_array(dicom, index=index)
    if dicom.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, dicom)[..., :3]
        return Samples(colours, window=(0, 255 if colours.max() < 256 else 65535))
    if values.ndim == 3:
        return Samples(values[..., :3])
    window, measured = None, pixels.apply_modality_lut(values, dicom)
    if dicom.get("VOILUTSequence") or dicom.get("WindowWidth"):
        values = pixels.apply_voi_lut(
            measured.round().astype(int) if "VOILUTSequence" in dicom else measured, dicom
        )
        low, high = pixels.apply_voi_lut(np.array([-(2**31), 2**31]), dicom)
        window = float(low), float(high)
    inverted = dicom.PhotometricInterpretation == "MONOCHROME1"
    return Samples(values[..., None], None, window, inverted, measured[..., None])


@contextmanager
def _by_pydicom(file: IO[bytes], name: str, index: int) -> Iterator[Opened]:
    pydicom = extra_module("pydicom", "dicom", name)

    def read(**options: bool) -> Any:
        file.seek(0)
        dicom = pydicom.dcmread(file, force=True, **options)
        if "TransferSyntaxUID" not in dicom.file_meta:  # older scanners write no header
            dicom.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        return dicom

    header = read(stop_before_pixels=True)
    frames = int(header.get("NumberOfFrames") or 1)
    if not header.get("Rows") or not header.get("Columns") or not 0 < frames <= file.seek(0, 2):
        raise ValueError("it is not a DICOM file with a picture")
    size = header.Columns, header.Rows
    yield Opened(
        pixels=math.prod(size),
        size=lambda: size,
        decode=lambda: _dicom_frame(read(), pydicom.pixels, index),
        pages=lambda: list(range(frames)),
        deep=True,
    )


@contextmanager
def opened_page(file: IO[bytes], name: str, index: int) -> Iterator[Opened]:
    """Open a page of a file, going by its content: names often have the wrong suffix."""
    head = file.read(HEAD_BYTES)
    file.seek(0)
    if _is_heif(head):
        extra_module("pillow_heif", "heif", name).register_heif_opener()
    if _is_dicom(head) or (name.lower().endswith(DICOM_SUFFIXES) and not has_picture_signature(head)):
        reader = _by_pydicom(file, name, index)
    else:
        reader = _by_tifffile(file, index) if head.startswith(_TIFF) else _by_pillow(file, head, index)
    with reader as opened:
        yield opened
