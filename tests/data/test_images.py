import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

import bodhi_exp
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.images import upright_size
from bodhi_exp.data.sample import Sample


@pytest.fixture(scope="module")
def picture():
    return Sample().photos()[0].load().resize((96, 64))


def difference(first, second):
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second, dtype=float)).mean()


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("RGBA", "a.PNG"), ("CMYK", "a.JPG"), ("CMYK", "a.tiff"),
        ("RGB", "a.webp"), ("RGB", "a.bmp"), ("RGB", "a.jpeg"), ("RGBA", "a.webp"),
    ],
)  # fmt: skip
def test_every_ordinary_format_gives_the_same_picture(picture, tmp_path, mode, name):
    (picture.quantize() if mode == "P" else picture.convert(mode)).save(
        tmp_path / name, quality=98, subsampling=0
    )
    loaded = bodhi_exp.load_image(tmp_path / name)
    assert loaded.mode == "RGB"
    assert difference(loaded, picture.convert("L").convert("RGB") if "L" in mode else picture) < 6


@pytest.mark.parametrize(
    ("factor", "dtype", "name"),
    [(257, "<u2", "a.png"), (16, "<u2", "a.png"), (257, ">u2", "a.tif"), (1 / 255, "f4", "a.tif")],
)
def test_deep_greyscale_is_rescaled(picture, tmp_path, factor, dtype, name):
    grey = np.asarray(picture.convert("L"))
    Image.fromarray((grey.astype(float) * factor).astype(dtype)).save(tmp_path / name)
    assert difference(bodhi_exp.load_image(tmp_path / name).convert("L"), grey) < 1


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff", "a.webp"])
def test_exif_rotation_is_undone(picture, tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(
        tmp_path / name, exif=exif, **({} if "tif" in name else {"quality": 98})
    )
    assert upright_size(tmp_path / name) == picture.size
    assert difference(bodhi_exp.load_image(tmp_path / name), picture) < 6


def test_junk_is_ignored_and_the_order_is_stable(picture, tmp_path):
    for name in ["z.JPG", "sub folder/é b.png", "a.png", "__MACOSX/a.png", "._a.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        picture.save(tmp_path / name)
    for name in (".DS_Store", "notes.txt", "Thumbs.db"):
        (tmp_path / name).write_text("junk")
    assert [photo.name for photo in Folder(root=str(tmp_path)).photos()] == [
        "a.png",
        "sub folder/é b.png",
        "z.JPG",
    ]


def test_a_truncated_image_is_named_or_on_request_counted(picture, tmp_path):
    for name in ("good.jpg", "cut.jpg"):
        picture.save(tmp_path / name)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-500])
    with pytest.raises(InputError, match=r"cut\.jpg"):
        [photo.load() for photo in Folder(root=str(tmp_path)).photos()]
    lenient = Folder(root=str(tmp_path), skip_unreadable=True)
    assert [photo.name for photo in lenient.photos()] == ["good.jpg"] and lenient.counts()[
        "images_skipped"
    ] == 1


def test_an_image_over_the_limit_is_refused_even_when_skipping(picture, tmp_path):
    picture.save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"1,000 pixels.*dataset\.max_pixels"):
        Folder(root=str(tmp_path), max_pixels=1000, skip_unreadable=True).photos()


def test_folds_divide_the_images():
    folds = [[photo.name for photo in Sample(folds=3, fold=fold).photos()] for fold in range(3)]
    assert sorted(name for fold in folds for name in fold) == sorted(
        photo.name for photo in Sample().photos()
    )
    assert sorted(map(len, folds)) == [2, 3, 3]


@pytest.mark.parametrize("kind", ["none", "exif", "xmp"])
def test_a_pngs_size_is_upright_and_needs_no_decoding_unless_it_may_be_turned(tmp_path, monkeypatch, kind):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>', zip=True)
    options = {"none": {}, "exif": {"exif": exif}, "xmp": {"pnginfo": text}}[kind]
    Image.new("RGB", (6, 4)).save(path := tmp_path / "a.png", **options)
    expected = bodhi_exp.load_image(path).size
    if kind == "none":
        monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda _: pytest.fail("it was decoded"))
    assert upright_size(path) == expected == ((6, 4) if kind == "none" else (4, 6))
