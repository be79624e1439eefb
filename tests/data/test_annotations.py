import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.mot import Mot

SQUARE = np.zeros((10, 20), dtype=bool)
SQUARE[2:6, 4:10] = True
RLE_TEXT = coco_mask.encode(np.asfortranarray(SQUARE, dtype=np.uint8))["counts"].decode()


def write_coco(root, annotations, size=(20, 10), encoding="utf-8", **options):
    (root / "val2017").mkdir()
    (root / "annotations").mkdir()
    images = [{"id": n, "file_name": f"{n}.png", "width": 20, "height": 10} for n in (3, 8)]
    for image in images:
        Image.new("RGB", size).save(root / "val2017" / image["file_name"])
    records = [{"id": 1, "image_id": 3, "category_id": 7, "bbox": [4, 2, 6, 4], **a} for a in annotations]
    document = {
        "images": images,
        "annotations": records,
        "categories": [{"id": 7, "name": "Person"}, {"id": 90, "name": "car"}],
    }
    (root / "annotations" / "instances_val2017.json").write_text(json.dumps(document), encoding=encoding)
    return Coco(root=str(root), **options)


@pytest.mark.parametrize(
    ("annotation", "fallbacks"),
    [
        ({"segmentation": [[4, 2, 10, 2, 10, 6, 4, 6]]}, 0),
        ({"segmentation": [[0, 0, 1, 1], [4, 2, 10, 2, 10, 6, 4, 6]]}, 0),
        ({"iscrowd": 1, "segmentation": {"size": [10, 20], "counts": [42, *[4, 6] * 5, 4, 104]}}, 0),
        ({"iscrowd": 1, "segmentation": {"size": [10, 20], "counts": RLE_TEXT}}, 0),
        ({"segmentation": [[4, 2, 10, 6]]}, 1),
        ({"segmentation": []}, 1),
        ({"image_id": "3", "category_id": 7.0}, 1),
    ],
)
def test_every_form_of_outline_gives_the_mask(tmp_path, annotation, fallbacks):
    dataset = write_coco(tmp_path, [annotation], encoding="utf-8-sig")
    marked, empty = dataset.photos()
    assert (marked.mask(["PERSON"]) == SQUARE).all() and not marked.mask(["car"]).any()
    assert not empty.mask(["person"]).any() and dataset.counts()["box_fallbacks"] == fallbacks


def test_boxes_can_replace_masks(tmp_path):
    dataset = write_coco(tmp_path, [{"segmentation": [[4, 2, 10, 2, 4, 6]]}], regions="boxes")
    assert (dataset.photos()[0].mask(["person"]) == SQUARE).all()


def test_an_image_of_another_size_is_named(tmp_path):
    with pytest.raises(InputError, match=r"3\.png is 10 x 20"):
        write_coco(tmp_path, [], size=(10, 20)).photos()


def test_a_missing_image_is_named_or_counted(tmp_path):
    strict = write_coco(tmp_path, [])
    (tmp_path / "val2017" / "8.png").unlink()
    with pytest.raises(InputError, match=r"8\.png"):
        strict.photos()
    assert Coco(root=str(tmp_path), skip_unreadable=True).counts()["images_skipped"] == 1


def test_an_unknown_concept_split_or_size_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"no 'persn'\. Nearest: person"):
        write_coco(tmp_path, []).check_concepts(["persn"])
    with pytest.raises(InputError, match=r"dataset\.split to val2017"):
        Coco(root=str(tmp_path), split="val").photos()
    with pytest.raises(InputError, match=r"dataset\.max_file_gb"):
        Coco(root=str(tmp_path), max_file_gb=1e-9).photos()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_real_masks_equal_those_of_the_coco_api(real_data):
    api, concepts = COCO(real_data / "coco/annotations/instances_train2017.json"), concept_list("traffic")
    ids = {image["file_name"]: image["id"] for image in api.imgs.values()}
    for photo in Coco(root=str(real_data / "coco"), split="train2017").photos():
        records = api.loadAnns(api.getAnnIds(ids[photo.name], api.getCatIds(concepts)))
        assert (photo.mask(concepts) == (sum(api.annToMask(r).astype(int) for r in records) > 0)).all()


def write_mot(root, text, frames=1, name="MOT17-04-FRCNN"):
    sequence = root / "train" / name
    (sequence / "img1").mkdir(parents=True)
    (sequence / "gt").mkdir()
    for frame in range(1, frames + 1):
        Image.new("RGB", (20, 10)).save(sequence / "img1" / f"{frame:06}.jpg")
    (sequence / "gt" / "gt.txt").write_bytes(text.encode())


@pytest.mark.parametrize(
    "text",
    [
        "1,1,5,3,6,4,1,1,0.9\n",
        "1, 1, 5.0, 3.0, 6.0, 4.0, 1, 1, 0.9\r\n\r\n",
        "\ufeff1 1 5 3 6 4 1 1 1",
        "1,1,5,3,6,4,1,-1,-1,-1\n",
        "1,1,5,3,6,4,1,4.48,5.5,0\n",
        "1,1,5,3,3,4,0,2,1\n1,2,8,3,3,4,0,7,1\n1,3,1,1,20,10,0,9,1\n1,4,1,1,3,3,0,3,1\n",
        "1,1,5,3,6,4,1,1,1,-1\n1,4,1,1,3,3,0,3,1,-1\n",
    ],
)
def test_every_form_of_mot_ground_truth_gives_the_people(tmp_path, text):
    write_mot(tmp_path, text)
    assert (Mot(root=str(tmp_path)).photos()[0].mask(["person"]) == SQUARE).all()


def test_mot_boxes_are_clipped_and_bad_lines_named(tmp_path):
    write_mot(tmp_path / "a", "1,1,-4,-4,7,8,1,1,1\n1,2,19,9,50,50,1,1,1\n1,3,-30,1,10,5,1,1,1\n")
    assert Mot(root=str(tmp_path / "a")).photos()[0].mask(["person"]).sum() == 2 * 3 + 2 * 2
    write_mot(tmp_path / "b", "1,1,5,3,6,4,1,1,1\n1,1,5,x,6,4,1,1,1\n")
    with pytest.raises(InputError, match="line 2"):
        Mot(root=str(tmp_path / "b")).photos()


@pytest.mark.parametrize(("text", "message"), [("", "no rows"), ("1;1;1.363;3;6;4;1;1;0,5", "thousands")])
def test_an_empty_or_ambiguous_ground_truth_is_refused(tmp_path, text, message):
    write_mot(tmp_path, text)
    with pytest.raises(InputError, match=message):
        Mot(root=str(tmp_path)).photos()


def test_mot_frames_are_sampled_uniformly_from_each_video_once(tmp_path):
    for name in ("MOT17-04-DPM", "MOT17-04-SDP", "MOT20-01"):
        write_mot(tmp_path, "1,1,5,3,6,4,1,1,1", frames=5, name=name)
    names = [photo.name for photo in Mot(root=str(tmp_path), limit=4).photos()]
    assert names == [
        "MOT17-04-DPM/000001.jpg",
        "MOT17-04-DPM/000004.jpg",
        "MOT20-01/000002.jpg",
        "MOT20-01/000005.jpg",
    ]


def test_the_real_mot_sample_has_more_people_than_it_scores(real_data):
    photos = Mot(root=str(real_data / "mot17")).photos()
    rows = np.loadtxt(real_data / "mot17/train/MOT17-04-FRCNN/gt/gt.txt", delimiter=",")
    people = sum(region.label == "person" for photo in photos for region in photo.annotation.regions)
    assert len(photos) == 8 and people == np.isin(rows[:, 7], [1, 2, 7]).sum() > 336
