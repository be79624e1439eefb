"""Files that could be misread are read rightly, or refused with the cause."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from skimage import data

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.coco_objects import Categories, read_region
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.given import given_photos
from bodhi_exp.data.vqa.records import Record
from bodhi_exp.data.yolo import Yolo
from tests.data.test_exports import BOX, coco, people, write

UPRIGHT = "0 0.35 0.4 0.3 0.4"  # BOX


def yolo(root, text, **settings):
    return Yolo(root=write(root, {"classes.txt": "person", "a.png": None, "a.txt": text}), **settings)


@pytest.mark.parametrize(
    "keypoints",
    [
        "0.3 0.25 0.4 0.25 0.25 0.55 0.45 0.55",
        "0.3 0.25 0 0 0.45 0.55",
        "0.3 0.25 1 0.4 0.25 1",
        "0.3 0.25 2 0 0 0 0.4 0.5 1",
        "0.3 0.25 0.93 0.4 0.25 0.88 0.25 0.55 0.97 0.45 0.55 0.71",
    ],
)
def test_keypoints_are_not_read_as_a_polygon(tmp_path, keypoints):
    with pytest.raises(InputError, match="keypoints, and no kpt_shape"):
        people(yolo(tmp_path, f"{UPRIGHT} {keypoints}"))
    assert (people(yolo(tmp_path, f"{UPRIGHT} {keypoints}", rows="boxes"))[0] == BOX).all()


@pytest.mark.parametrize("corners", [3, 4, 8, 21])
def test_small_polygons_are_not_taken_for_keypoints(tmp_path, corners):
    rng = np.random.default_rng(corners)
    for _ in range(10):
        turns = np.exp(2j * np.pi * (np.arange(corners) / corners + rng.uniform()))
        points = complex(*rng.uniform(0.2, 0.8, 2)) + turns * rng.uniform(0.02, 0.06)
        row = "0 " + " ".join(f"{point.real} {point.imag}" for point in points)
        assert yolo(tmp_path, row).photos()[0].annotation.regions[0].outline


@pytest.mark.parametrize("angles", [[45], [90, 0], [-30], [1.57], [0, 0.78], [30, 30, 1, 2, 3, 4, 5, 6, 7]])
def test_an_angle_is_refused(tmp_path, angles):
    rows = "\n".join(f"{UPRIGHT} {angle}" for angle in angles)
    with pytest.raises(InputError, match="may be an angle"):
        people(yolo(tmp_path, rows))
    assert (people(yolo(tmp_path, rows, rows="boxes"))[0] == BOX).all()


@pytest.mark.parametrize(
    ("numbers", "is_doubtful"), [([0, 0], False), ([1, 2, 401], False), ([17], True), ([0.78], True)]
)
def test_ids_and_confidences_are_read(tmp_path, warned, numbers, is_doubtful):
    assert (people(yolo(tmp_path, "\n".join(f"{UPRIGHT} {n}" for n in numbers)))[0] == BOX).all()
    assert ("angle" in warned()) == is_doubtful


@given(st.integers(0, 1000), st.floats(0.001, 0.9))
def test_an_rle_is_read_whole_and_refused_wherever_it_is_cut(seed, share):
    mask = np.random.default_rng(seed).random((12, 25)) < share
    counts = coco_mask.encode(np.asfortranarray(mask))["counts"].decode()

    def read(text):
        record = {"category_id": 0, "segmentation": {"size": [12, 25], "counts": text}}
        return read_region(record, (25, 12), Categories.of(coco()), outlines=True)

    assert read(counts).outline["counts"] == counts
    for end in range(1, len(counts)):
        with pytest.raises(ValueError, match="cut short"):
            read(counts[:end])


@pytest.mark.parametrize("column", ["answer", "answers"])
def test_pythons_collections_are_answers_or_are_refused(column):
    def answers(cell):
        return Record("line 2", {column: cell}).answers()

    for cell in "{'kitten', 'cat'}", '{"kitten","cat"}', '("kitten", "cat")', "{'answer': ['kitten', 'cat']}":
        assert answers(cell) == ("kitten", "cat")
    for cell in (
        "frozenset({'cat'})",
        "array(['cat', 'dog'], dtype=object)",
        "[np.str_('cat')]",
        "{'cat', 'do}",
    ):
        with pytest.raises(InputError, match="line 2: cannot read the answers"):
            answers(cell)
    assert answers("set()") == ()
    assert answers("{1, 2}") == (("{1, 2}",) if column == "answer" else ("1", "2"))


def folder_of(root, photos, masks):
    outline = np.zeros((128, 128), "u1")
    outline[30:90, 20:70] = 255
    for name in (*photos, *masks):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(outline if name in masks else data.camera()[::4, ::4]).save(root / name)
    return Folder(root=str(root))


@pytest.mark.parametrize(
    ("photos", "masks"),
    [
        (["V/JPEGImages/1.jpg"], ["V/SegmentationClass/1.png", "V/SegmentationObject/2.png"]),
        (["leftImg8bit/a_1_leftImg8bit.png"], ["gtFine/a_1_gtFine_color.png"]),
        (["JPEGImages/bear/0.jpg"], ["Annotations/bear/0.png"]),
        (["images/1.jpg"], ["masks/1.jpg"]),
        (["1.png", "2_sat.jpg"], ["1_mask.png", "2_mask.png", "gt_1.png"]),
        (["val2017/1.jpg"], ["panoptic_val2017/1.png"]),
        (["test/crack/0.png"], ["ground_truth/crack/0_mask.png"]),
        (["masks/1.png", "masks/2.jpg", "faces/1.png", "faces/2.jpg", "labels/3.png"], []),
    ],
)
def test_masks_are_left_out_and_counted_and_photographs_are_not(tmp_path, warned, photos, masks):
    dataset = folder_of(tmp_path, photos, masks)
    assert [p.name for p in dataset.photos()] == [p.name for p in given_photos(tmp_path)] == sorted(photos)
    assert dataset.counts().get("masks_left_out", 0) == len(masks) and bool(warned()) == bool(masks)


def test_flat_pictures_that_annotate_nothing_are_kept(tmp_path):
    assert len(folder_of(tmp_path, ["1.png"], ["labels/parcel.png", "scans/1.png"]).photos()) == 3
    assert len(Folder(root=str(tmp_path / "labels")).photos()) == 1
