"""A value is the same grey in every picture of a data set."""

import io

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

import bodhi_exp
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.given import given_photos
from bodhi_exp.data.image_pairs import ImagePairs
from bodhi_exp.data.photos import scale_metrics
from bodhi_exp.data.vqa.selection import data_counts
from bodhi_exp.data.vqa.table import VqaTable
from tests.data.test_formats import write_dicom

PEAKS = 201, 1000, 4000


def scan(peak, dtype="u2"):
    values = np.full((8, 8), 200, dtype)
    values[-1] = peak
    return values


def saved(folder, peaks=PEAKS, suffix="png", save=lambda path, values: Image.fromarray(values).save(path)):
    folder.mkdir(exist_ok=True)
    for number, peak in enumerate(peaks):
        save(folder / f"{number}.{suffix}", scan(peak))
    return str(folder)


def greys(photos):
    return [photo.load().getpixel((0, 0))[0] for photo in photos]


def ct(path, values):
    """Slices store the same measurement with different intercepts."""
    shift = 40 * int(path.stem)
    write_dicom(path, values + shift, RescaleIntercept=-shift, RescaleSlope=1)


@pytest.mark.parametrize(
    ("suffix", "save", "grey", "scale"),
    [
        ("png", lambda path, v: Image.fromarray(v).save(path), 12, "0 to 4095"),
        ("tif", lambda path, v: tifffile.imwrite(path, np.dstack([v] * 3)), 12, "0 to 4095"),
        ("tif", lambda path, v: tifffile.imwrite(path, v.astype("f4") / 1000), 13, "0 to 4"),
        ("tif", lambda path, v: tifffile.imwrite(path, v.astype("i2") - 1000), 0, "-800 to 3000"),
        ("dcm", ct, 12, "0 to 4095"),
    ],
)
def test_a_folder_has_one_scale_whatever_is_selected(tmp_path, warned, suffix, save, grey, scale):
    root = saved(tmp_path, suffix=suffix, save=save)
    for photos in Folder(root=root).photos(), Folder(root=root, limit=1).photos(), given_photos(root):
        assert set(greys(photos)) == {grey} and scale_metrics(photos) == {"value_range": scale}
    assert scale in " ".join(warned().split())


def test_a_list_of_paths_and_open_images_has_one_scale(tmp_path):
    saved(tmp_path)
    given = [tmp_path / "0.png", Image.open(tmp_path / "1.png"), Image.fromarray(scan(4000, "i4"))]
    assert greys(given_photos(given)) == [12] * 3


@pytest.mark.parametrize("table", ["csv", "parquet"])
def test_questions_share_one_scale_across_subsets(tmp_path, table):
    saved(tmp_path)
    rows = pd.DataFrame({"image": ["0.png", "1.png", "2.png"], "split": ["test", "test", "train"]})
    rows = rows.assign(question="Is it clear?", answer="yes")
    if table == "parquet":
        rows["image"] = [{"bytes": (tmp_path / name).read_bytes()} for name in rows["image"]]
    getattr(rows, f"to_{table}")(tmp_path / f"a.{table}")
    questions = (dataset := VqaTable(root=str(tmp_path), subset="test")).questions()
    assert greys(question.photo for question in questions) == [12, 12]
    assert data_counts(dataset, "all", questions)["value_range"] == "0 to 4095"


def test_a_scale_can_be_stated_or_left_to_each_picture_and_changes_the_digest(tmp_path):
    root, digests = saved(tmp_path), set()
    for value_range, expected in (None, [12] * 3), ([0, 510], [100] * 3), ("each", [200, 50, 12]):
        photos = Folder(root=root, value_range=value_range).photos()
        assert greys(photos) == expected
        digests.add(photos[0].digest)
    assert len(digests) == 3


def test_eight_bit_and_float_pictures_are_not_darkened_by_integers(tmp_path):
    saved(tmp_path, [4000])
    Image.fromarray(scan(255, "u1")).save(tmp_path / "1.png")
    tifffile.imwrite(tmp_path / "2.tif", scan(255, "f4") / 255)
    write_dicom(tmp_path / "3.dcm", scan(1000), WindowCenter=200, WindowWidth=400)
    assert greys(Folder(root=str(tmp_path)).photos()) == [12, 200, 200, 128]


def test_one_picture_that_darkens_the_others_is_named(tmp_path, warned):
    Folder(root=saved(tmp_path, [1000, 1000, 65535])).photos()
    assert "which 2.png needs" in " ".join(warned().split())


def test_a_dark_pair_is_read_on_the_scale_of_the_others(tmp_path):
    root, observed = (saved(tmp_path / role, [1000, 60001]) for role in ("root", "observed"))
    pairs = ImagePairs(root=root, observed=observed, limit=2)
    (dark, _) = pairs.photos()
    assert dark.load().getpixel((0, 7)) == pairs.perturbed(dark).getpixel((0, 7)) == (4, 4, 4)


@pytest.mark.parametrize("damage", [lambda content: content[:-300], lambda content: b"no picture"])
def test_only_a_data_sets_error_advises_its_settings(tmp_path, damage):
    Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "JPEG")
    (path := tmp_path / "a.jpg").write_bytes(damage(file.getvalue()))
    calls = [
        lambda: bodhi_exp.load_image(path),
        lambda: bodhi_exp.measure_leakage(lambda x: x, tmp_path),
        lambda: bodhi_exp.measure_leakage(lambda x: x, [path]),
    ]
    for call in calls:
        with pytest.raises(InputError, match=r"a\.jpg.*Replace it, or leave it out\.$"):
            call()
    with pytest.raises(InputError, match=r"dataset\.skip_unreadable"):
        Folder(root=str(tmp_path)).photos()[0].load()


def test_a_python_caller_is_told_of_its_own_arguments(tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "a.jpg")
    with pytest.raises(InputError, match="load_image and a larger max_pixels"):
        bodhi_exp.load_image(path, max_pixels=9)
    with pytest.raises(InputError, match=r"images\[0\].*truncated"):
        given_photos([Image.open(io.BytesIO(path.read_bytes()[:-300]))])
