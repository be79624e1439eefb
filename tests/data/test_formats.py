"""Pictures from phones, scanners and instruments."""

import io
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image, ImageOps

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.given import given_photos
from bodhi_exp.data.images import load_image, upright_size

ROWS, COLUMNS = np.mgrid[:32, :48]
COLOUR = np.dstack([ROWS * 255 // 31, COLUMNS * 255 // 47, 3 * (ROWS + COLUMNS)]).astype(np.uint8)
GREY = COLOUR[..., 1]
DICOM_SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def error(image, expected):
    expected = expected if expected.ndim == 3 else expected[..., None]
    return np.abs(np.asarray(image, dtype=float) - expected)


def deep(values, bits, dtype="u2"):
    return np.rint(values / 255 * (2**bits - 1)).astype(dtype)


def write_dicom(path, values, photometric="MONOCHROME2", bits=12, **elements):
    dicom = pydicom.Dataset()
    dicom.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dicom.set_pixel_data(values, photometric, bits)
    dicom.update(elements)
    dicom.save_as(path, enforce_file_format=True)


def test_no_file_is_left_out_uncounted(tmp_path, warned):
    picture = Image.fromarray(COLOUR)
    for name in ("a.avif", "b.pnm", "c.jp2", "d.tga", "e.qoi"):
        picture.save(tmp_path / name, quality=95)
    pillow_heif.from_pillow(picture).save(tmp_path / "f.HEIC", quality=95, enc_params={"preset": "ultrafast"})
    (tmp_path / "g.jpg").write_bytes((tmp_path / "f.HEIC").read_bytes())  # as phones misname them
    picture.save(tmp_path / "h.png_large", "PNG")
    for name in ("i.dcm", "IM0001", "1.2.840.77"):
        write_dicom(tmp_path / name, COLOUR, "RGB", 8)
    picture.save(tmp_path / "raw.CR2", "TIFF")
    for name in ("clip.mp4", "notes.txt", "LICENSE"):
        (tmp_path / name).write_text("no picture")
    dataset = Folder(root=str(tmp_path))
    assert len(dataset.photos()) == 11 and all(error(p.load(), COLOUR).mean() < 3 for p in dataset.photos())
    assert dataset.counts()["files_left_out"] == 2 and "left out: clip.mp4, raw.CR2." in warned()


@pytest.mark.parametrize(
    ("name", "head", "module", "extra"),
    [
        ("a.HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "pillow_heif", "heif"),
        ("a.dcm", bytes(128) + b"DICM", "pydicom", "dicom"),
    ],
)
def test_a_missing_extra_is_named_and_never_skipped(tmp_path, monkeypatch, warned, name, head, module, extra):
    (tmp_path / name).write_bytes(head)
    Image.fromarray(COLOUR).save(tmp_path / "b.png")
    assert Folder(root=str(tmp_path), skip_unreadable=True).counts()["images_skipped"] == 1
    assert name in warned()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'{name}.*pip install "\.\[{extra}\]"'):
        Folder(root=str(tmp_path), skip_unreadable=True).photos()


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (deep(COLOUR, 12), {}, COLOUR),
        (deep(COLOUR, 14), {"compression": "lzw", "predictor": True, "byteorder": ">"}, COLOUR),
        (deep(COLOUR, 16), {"tile": (16, 16), "bigtiff": True}, COLOUR),
        (deep(COLOUR, 10).transpose(2, 0, 1), {"planarconfig": "separate", "photometric": "rgb"}, COLOUR),
        (np.dstack([deep(COLOUR, 12), np.full(GREY.shape, 65535, "u2")]), {}, COLOUR),
        (COLOUR / 255, {"photometric": "rgb"}, COLOUR),
        (GREY / 250, {}, GREY),
        (deep(GREY, 32, "u4"), {}, GREY),
        (deep(GREY, 12, "i2") - 1024, {}, GREY),
        (deep(255 - GREY, 16), {"photometric": "miniswhite"}, GREY),
        (COLOUR, {"photometric": "minisblack", "planarconfig": "contig"}, COLOUR),
    ],
)
def test_a_deep_tiff_is_the_same_picture_as_in_eight_bits(tmp_path, values, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert error(load_image(tmp_path / "a.tif"), expected).max() <= 1


def test_deep_colour_in_a_png_is_rescaled_and_shown_over_white():
    alpha = np.where(ROWS < 8, 0, 65535).astype("u2")
    assert error(load_image(imagecodecs.png_encode(deep(COLOUR, 12))), COLOUR).max() == 0
    shown = load_image(imagecodecs.png_encode(np.dstack([deep(COLOUR, 12), alpha])))
    assert error(shown, np.where(alpha[..., None], COLOUR, 255)).max() == 0


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_plain_one(tmp_path, orientation):
    plain = Image.fromarray(COLOUR)
    plain.getexif()[274] = orientation
    expected = ImageOps.exif_transpose(plain)
    tifffile.imwrite(tmp_path / "a.tif", deep(COLOUR, 12), extratags=[(274, "H", 1, orientation)])
    assert upright_size(tmp_path / "a.tif") == expected.size
    assert load_image(tmp_path / "a.tif").tobytes() == expected.tobytes()


def test_bands_beyond_three_are_named(tmp_path, warned):
    bands = deep(np.dstack([COLOUR, GREY, GREY]), 12)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    assert error(load_image(tmp_path / "a.tif"), COLOUR).max() == 0 and "a.tif has 5 bands" in warned()


def test_each_page_of_a_stack_is_a_picture_and_a_thumbnail_is_none(tmp_path, warned):
    stack = [np.roll(GREY, 9 * n, axis=1) for n in range(3)]
    write_dicom(tmp_path / "a.dcm", deep(np.stack(stack), 12))
    with tifffile.TiffWriter(tmp_path / "b.tif") as tiff:
        tiff.write(GREY[::4, ::4], subfiletype=1)
        for page in (stack[0], deep(stack[1], 12), stack[2]):
            tiff.write(page)
    photos = Folder(root=str(tmp_path)).photos()
    assert [photo.name for photo in photos] == [
        f"{name}#{n}" for name in ("a.dcm", "b.tif") for n in (1, 2, 3)
    ]
    assert [error(photo.load(), page).max() for photo, page in zip(photos, 2 * stack, strict=True)] == [0] * 6
    assert len({photo.digest for photo in photos}) == 6 and "pages" not in warned()
    assert len(given_photos([tmp_path / "a.dcm"])) == 1 and "a.dcm has 3 pages" in warned()


def test_the_later_frames_of_an_animation_are_counted(tmp_path, warned):
    first, *others = (Image.fromarray(np.roll(GREY, n, axis=1)) for n in range(3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others)
    first.save(tmp_path / "phone.mpo", save_all=True, append_images=others)
    assert Folder(root=str(tmp_path)).counts()["pages_left_out"] == 2
    assert "a.gif has 3 pages or frames" in (text := warned()) and "phone" not in text


def test_a_dicom_is_shown_through_its_window(tmp_path):
    stored = deep(GREY, 12)
    window = {
        "RescaleIntercept": -1024,
        "RescaleSlope": 1,
        "WindowCenter": [40, 300],
        "WindowWidth": [400, 1500],
    }
    write_dicom(tmp_path / "ct.dcm", stored, **window)
    write_dicom(tmp_path / "xray.dcm", 4095 - stored, "MONOCHROME1")
    expected = 255 * np.clip((stored - 1024.0 - 39.5) / 399 + 0.5, 0, 1)  # the standard's linear window
    assert error(load_image(tmp_path / "ct.dcm"), expected).max() <= 0.51
    assert error(load_image(tmp_path / "xray.dcm"), GREY).max() == 0


@pytest.mark.parametrize("variant", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"])
def test_a_real_dicom_is_the_same_in_every_lossless_encoding(variant):
    plain = np.asarray(load_image(DICOM_SAMPLES / "MR_small.dcm"))
    assert plain.std() > 30 and error(load_image(DICOM_SAMPLES / f"MR_small_{variant}.dcm"), plain).max() == 0


@pytest.mark.parametrize("name", ["a.tif", "a.dcm", "a.png"])
def test_the_limit_is_checked_before_damage_is_found(tmp_path, name):
    if name == "a.dcm":
        write_dicom(tmp_path / name, deep(GREY, 12))
    elif name == "a.tif":
        tifffile.imwrite(tmp_path / name, deep(COLOUR, 12))
    else:
        (tmp_path / name).write_bytes(imagecodecs.png_encode(deep(COLOUR, 12)))
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match="over the limit of 1,000 pixels"):
        upright_size(tmp_path / name, 1000)
    with pytest.raises(InputError, match=f"Cannot read the image .*{name}"):
        load_image(tmp_path / name)


def test_the_bytes_of_a_file_are_read_as_the_file_is():
    write_dicom(file := io.BytesIO(), deep(GREY, 12))
    assert error(load_image(file.getvalue()), GREY).max() == 0


@pytest.mark.parametrize("name", ["ppm", "declared ppm", "jp2", "8-bit jp2"])
def test_deep_colour_is_rescaled_in_other_formats_too(name):
    values = deep(COLOUR, 12)
    content = {
        "ppm": b"P6 48 32 65535\n" + values.astype(">u2").tobytes(),
        "declared ppm": b"P6 48 32 4095\n" + values.astype(">u2").tobytes(),
        "jp2": imagecodecs.jpeg2k_encode(values, level=0),
        "8-bit jp2": imagecodecs.jpeg2k_encode(COLOUR, level=0),
    }[name]
    assert error(load_image(bytes(content)), COLOUR).max() == 0
