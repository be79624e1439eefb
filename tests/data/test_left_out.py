"""Pictures and labels that are no part of a data set are counted and named."""

import numpy as np
import pytest

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.image_pairs import ImagePairs
from bodhi_exp.data.mot import Mot
from bodhi_exp.data.yolo import Yolo
from tests.data.test_exports import BOX, COCO_EXPORTS, NAMES, ROW, YOLO_EXPORTS, coco, people, write


@pytest.mark.parametrize(("kind", "exports"), [(Coco, COCO_EXPORTS), (Yolo, YOLO_EXPORTS)])
def test_a_whole_export_leaves_nothing_out(tmp_path, warned, kind, exports):
    for number, files in enumerate(exports.values()):
        counts = kind(root=write(tmp_path / str(number), files)).counts()
        assert not counts["images_unlisted"] and not counts.get("labels_without_image")
    assert "left out" not in warned()


@pytest.mark.parametrize("tool", COCO_EXPORTS)
def test_pictures_that_a_coco_file_does_not_list_are_counted(tmp_path, warned, tool):
    folder = Coco(root=write(tmp_path, COCO_EXPORTS[tool])).listing()[0].source.parent
    write(folder, {"extra.PNG": None, "more/b.jpg": None, "._a.jpg": "junk", "notes.txt": "a"})
    dataset = Coco(root=str(tmp_path))
    assert len(dataset.photos()) == 1 and "extra.PNG" in warned() and dataset.counts()["images_unlisted"] == 2


def test_a_subset_of_a_large_folder_opens_no_other_picture_and_warns_briefly(tmp_path, warned, monkeypatch):
    others = {f"val2017/{number:012}.jpg": "not even a picture" for number in range(300)}
    write(
        tmp_path,
        {
            "annotations/instances_val2017.json": coco(),
            "val2017/a.jpg": None,
            "train2017/b.jpg": None,
            **others,
        },
    )
    monkeypatch.chdir(tmp_path)
    assert Coco(root=".", limit=1).counts()["images_unlisted"] == 300
    assert "and 297 more" in (warning := warned()) and warning.count("\n") == 1


@pytest.mark.parametrize("tool", YOLO_EXPORTS)
def test_yolo_labels_without_a_picture_are_counted(tmp_path, warned, tool):
    (labels,) = [name for name, content in YOLO_EXPORTS[tool].items() if content == ROW]
    dataset = Yolo(
        root=write(
            tmp_path,
            {**YOLO_EXPORTS[tool], labels.replace("a.txt", "").removesuffix("f.txt") + "gone.txt": ROW},
        )
    )
    assert (
        len(dataset.photos()) == 1
        and "gone.txt" in warned()
        and dataset.counts()["labels_without_image"] == 1
    )


def test_a_picture_that_a_yolo_list_omits_is_counted_and_its_labels_are_not(tmp_path):
    files = {**YOLO_EXPORTS["CVAT"], "images/train/b.jpg": None, "labels/train/b.txt": ROW}
    counts = Yolo(root=write(tmp_path, files)).counts()
    assert (counts["images_unlisted"], counts["labels_without_image"]) == (1, 0)


def test_an_image_never_takes_the_labels_of_its_namesake(tmp_path):
    files = {"classes.txt": NAMES, "shots/a.jpg": None, "shots/night/a.jpg": None, "boxes/a.txt": ROW}
    options = {"root": write(tmp_path, files), "images": "shots", "annotations": "boxes"}
    with pytest.raises(InputError, match="may be for"):
        Yolo(**options).photos()
    (tmp_path / "boxes/night").mkdir()
    assert np.array_equal(people(Yolo(**options)), [BOX, BOX & False])


def test_frames_outside_any_mot_sequence_are_counted(tmp_path, warned):
    dataset = Mot(root=write(tmp_path, {"train/one/img1/1.jpg": None, "train/two/loose.jpg": None}))
    assert len(dataset.photos()) == 1 and "loose.jpg" in warned() and dataset.counts()["images_unlisted"] == 1


def test_a_perturbed_picture_without_a_clean_one_is_counted(tmp_path, warned):
    write(tmp_path, dict.fromkeys(["clean/a.png", "clean/b.png", "seen/a.png", "seen/b.png", "seen/c.png"]))
    pairs = ImagePairs(root=str(tmp_path / "clean"), observed=str(tmp_path / "seen"), limit=1)
    assert pairs.fingerprint() and "left out: c.png." in warned() and pairs.counts()["images_unlisted"] == 1
