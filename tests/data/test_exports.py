"""COCO, YOLO and MOT, as annotation tools export them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.transform import rotate

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.coco_objects import Categories, read_region
from bodhi_exp.data.mot import Mot
from bodhi_exp.data.photos import require_annotated
from bodhi_exp.data.regions import Annotation
from bodhi_exp.data.yolo import Yolo, coco_or_yolo
from bodhi_exp.sensitivity.head_data import CocoLabels, YoloLabels

BOX = np.zeros((10, 20), dtype=bool)
BOX[2:6, 4:10] = True


def write(root, files):
    """Write text, JSON and, for None, a picture of 20 x 10."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (20, 10)).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return str(root)


def people(dataset, concept="person"):
    dataset.check_concepts([concept])
    return [photo.mask([concept]) for photo in dataset.photos()]


def coco(name="a.jpg", categories=(("person", ""),), objects=({},), **image):
    return {
        "images": [{"id": 0, "file_name": name, "width": 20, "height": 10, **image}],
        "categories": [
            {"id": n, "name": own, "supercategory": above} for n, (own, above) in enumerate(categories)
        ],
        "annotations": [
            {"id": 5, "image_id": 0, "category_id": 0, "bbox": [4, 2, 6, 4], **o} for o in objects
        ],
    }


COCO_EXPORTS = {
    "CVAT": {"annotations/instances_default.json": coco(), "images/default/a.jpg": None},
    "older CVAT": {"annotations/instances_default.json": coco("day 1/a.jpg"), "images/day 1/a.jpg": None},
    "Roboflow": {
        "train/_annotations.coco.json": {},
        "valid/_annotations.coco.json": coco(),
        "valid/a.jpg": None,
    },
    "one Roboflow split": {"_annotations.coco.json": coco(), "a.jpg": None},
    "Label Studio": {"result.json": coco("images\\a.jpg"), "images/a.jpg": None},
    "Label Studio's own paths": {
        "result.json": coco("../../media/upload/3/a.jpg", width=None, height=None),
        "images/a.jpg": None,
    },
    "FiftyOne": {"labels.json": coco(), "data/a.jpg": None},
    "FiftyOne's zoo": {"info.json": {}, "validation/labels.json": coco(), "validation/data/a.jpg": None},
    "LabelMe": {
        "annotations.json": coco("JPEGImages/a.jpg"),
        "._annotations.json": "",
        "JPEGImages/a.jpg": None,
    },
    "dragged backwards": {
        "annotations/test.json": coco(objects=[{"bbox": [10, 6, -6, -4]}]),
        "test/a.jpg": None,
    },
}


@pytest.mark.parametrize("tool", COCO_EXPORTS)
def test_a_coco_export_is_found(tmp_path, tool):
    assert np.array_equal(people(Coco(root=write(tmp_path, COCO_EXPORTS[tool]))), [BOX])


def test_settings_name_what_is_not_found(tmp_path):
    root = write(tmp_path, {"one.json": {}, "two.json": coco("é.jpg"), "shots/é.jpg": None})
    with pytest.raises(InputError, match=r"dataset\.split to one or two"):
        Coco(root=root).photos()
    with pytest.raises(InputError, match=r"é\.jpg.*dataset\.images"):
        Coco(root=root, split="two").photos()
    (tmp_path / "two.json").write_text(json.dumps(coco("é.jpg"), ensure_ascii=False), encoding="cp1252")
    named = Coco(root=root, annotations="two.json", images=str(tmp_path / "shots"), encoding="cp1252")
    assert np.array_equal(people(named), [BOX])


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("[" * 200_000, "nested too deeply"),
        ([{"annotations": []}], "export it in the COCO format"),
        (coco(objects=[{"bbox": [0.2, 0.2, 0.3, 0.4]}]), "shares of the image"),
        (coco(objects=[{"bbox": [4, 2, 6, 4, 0.5]}]), "annotation 5.*fifth number"),
    ],
    ids=["nested", "another format", "shares", "angle"],
)
def test_a_coco_file_that_would_be_misread_is_refused(tmp_path, document, message):
    with pytest.raises(InputError, match=message):
        Coco(root=write(tmp_path, {"result.json": document, "a.jpg": None})).photos()


@pytest.mark.parametrize(
    "categories",
    [
        [("worker", "Person"), ("car", "none"), ("person", "none")],
        [("worker", "person"), ("car", "vehicle")],
        [("welder", "worker"), ("car", None), ("worker", "person"), ("person", "welder")],
        [("person", "person"), ("car", "person"), ("person", "none")],  # a Roboflow project named "person"
    ],
)
def test_a_parent_covers_its_children_and_no_others(tmp_path, categories):
    document = coco(categories=categories, objects=[{}, {"category_id": 1, "bbox": [12, 0, 5, 5]}])
    root = write(tmp_path, {"result.json": document, "a.jpg": None})
    dataset = Coco(root=root)
    assert np.array_equal(people(dataset), [BOX])
    require_annotated(dataset.photos(), ["person"], "pruning=annotations")
    (image,), _, _ = CocoLabels(root=root, split="result", validation=None).read(["person"])
    assert image.sensitive


@given(st.floats(-360, 360), st.booleans(), st.booleans())
def test_a_rotated_box_is_the_box_turned_clockwise(degrees, nested, outlines):
    angle = {"attributes": {"rotation": degrees}} if nested else {"rotation": degrees}
    document = coco(objects=[{"bbox": [20, 40, 60, 20], "segmentation": [], **angle}])
    region = read_region(document["annotations"][0], (100, 100), Categories.of(document), outlines=outlines)
    upright = np.zeros((100, 100))
    upright[40:60, 20:80] = 1
    mask, expected = (
        Annotation(100, 100, ["person"], [region]).mask(["person"]),
        rotate(upright, -degrees) > 0.5,
    )
    assert (mask ^ expected).sum() < 0.05 * expected.sum()
    assert region.box[2] == pytest.approx(expected.any(axis=0).sum(), abs=3)


def test_an_outline_is_turned_only_if_it_just_repeats_the_box(tmp_path):
    masks = []
    for outline in ([4, 2, 10, 2, 10, 6, 4, 6], [4, 2, 7, 2, 10, 2, 10, 6, 4, 6]):
        document = coco(objects=[{"segmentation": [outline], "attributes": {"rotation": 90}}])
        masks += people(Coco(root=write(tmp_path, {"result.json": document, "a.jpg": None})))
    assert masks[0][1:7, 5:9].all() and masks[0].sum() == 24 and (masks[1] == BOX).all()


ROW, NAMES = "1 0.35 0.4 0.3 0.4\n0 0.8 0.5 0.1 0.2\n", "car\nPerson\n"
YOLO_EXPORTS = {
    "Ultralytics": {
        "my.yaml": "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: no\n  1: person",
        "images/val/a.jpg": None, "labels/val/a.txt": ROW, "images/train/b.jpg": None,
    },
    "Roboflow": {
        "data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['car', 'person']",
        "valid/images/a_jpg.rf.9f.jpg": None, "valid/labels/a_jpg.rf.9f.txt": ROW,
    },
    "Roboflow Darknet": {"valid/_darknet.labels": NAMES, "train/_darknet.labels": NAMES, "valid/a.jpg": None,
                         "valid/a.txt": ROW},
    "CVAT": {
        "data.yaml": "path: .\ntrain: train.txt\nnames: {0: car, 1: person}", "train.txt": "data/images/train/a.jpg\n",
        "images/train/a.jpg": None, "labels/train/a.txt": ROW,
    },
    "CVAT Darknet": {"obj.names": NAMES, "obj_train_data/a.jpg": None, "obj_train_data/a.txt": ROW},
    "FiftyOne": {"obj.names": NAMES, "images.txt": "data/a.jpg", "data/a.jpg": None, "data/a.txt": ROW},
    "Label Studio": {"classes.txt": NAMES, "notes.json": {}, "images/a.png": None, "labels/a.txt": ROW},
    "LabelImg": {"classes.txt": NAMES, "a.JPG": None, "a.txt": ROW},
    "by hand": {"labels/val/classes.txt": NAMES, "images/val/x/a.jpg": None, "labels/val/x/a.txt": ROW},
}  # fmt: skip


@pytest.mark.parametrize("tool", YOLO_EXPORTS)
def test_a_yolo_export_is_found(tmp_path, tool):
    dataset = coco_or_yolo(write(tmp_path, YOLO_EXPORTS[tool]), None, max_pixels=10**6, max_file_gb=1)
    assert isinstance(dataset, Yolo) and np.array_equal(people(dataset), [BOX])


def yolo(root, row, extra="", **options):
    files = {"data.yaml": f"names: [person]\n{extra}", "images/a.jpg": None, "labels/a.txt": row}
    return Yolo(root=write(root, files), **options)


@pytest.mark.parametrize(
    ("row", "extra", "boxes"),
    [
        ("\ufeff0.0\t0,35\t0,4\t0,3\t0,4\r\n\r\n", "", 1),
        ("0 0,35 0,4 0,3 0,4", "", 1),
        ("0 .35 .4 .3 .4 0.91", "", 1),  # a confidence
        ("0 .35 .4 .3 .4 17", "", 1),  # a track's id
        ("0 .35 .4 .3 .4 0.91 1", "", 1),
        ("0 .35 .4 .3 .4 .3 .3 2 .4 .5 1", "kpt_shape: [2, 3]", 1),
        ("0 .2 .2 .5 .2 .5 .6 .2 .6", "", 0),
        ("0 .2 .2 .5 .2 .5 .6 .2 .6 0.91", "", 0),
        ("0 .2 .2 .5 .2 .5 .6\n0 .2 .2 .5 .6 .2 .6", "", 0),
    ],
)
def test_every_form_of_yolo_row_gives_the_mask(tmp_path, row, extra, boxes):
    dataset = yolo(tmp_path, row, extra)
    assert np.array_equal(people(dataset), [BOX]) and dataset.counts()["box_fallbacks"] == boxes


def test_an_oriented_box_is_its_polygon_as_in_coco(tmp_path):
    points = [10, 0, 16, 4, 12, 10, 6, 6]
    row = " ".join(map(str, [0, *(np.array(points) / ([20, 10] * 4))]))
    same = write(
        tmp_path / "coco", {"result.json": coco(objects=[{"segmentation": [points]}]), "a.jpg": None}
    )
    assert np.array_equal(people(yolo(tmp_path / "yolo", row)), people(Coco(root=same)))
    assert people(yolo(tmp_path / "yolo", row, regions="boxes"))[0].sum() == 100


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 7 4 6 4", "line 1.*shares"),
        ("0 .35 .4 .3", "line 1"),
        ("person .35 .4 .3 .4", "line 1"),
        ("0 .35 .4 .3 .4 37.5", "may be an angle"),
        ("0 .35 .4 .3 .4 .3 .3 2 .4 .5 2", "kpt_shape"),
        ("1 .35 .4 .3 .4", "class 1"),
    ],
)
def test_a_yolo_row_that_would_be_misread_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        yolo(tmp_path, row).photos()


def test_yolo_images_without_labels_are_counted_and_settings_name_the_rest(tmp_path, warned):
    root = write(tmp_path, {"kinds.lst": NAMES, "shots/a.jpg": None, "shots/b.jpg": None, "boxes/a.txt": ROW})
    with pytest.raises(InputError, match=r"dataset\.classes"):
        Yolo(root=root).photos()
    with pytest.raises(InputError, match=r"dataset\.annotations"):
        Yolo(root=root, classes="kinds.lst").photos()
    dataset = Yolo(root=root, classes="kinds.lst", images="shots", annotations="boxes")
    assert np.array_equal(people(dataset), [BOX, BOX & False])
    assert dataset.counts()["images_without_labels"] == 1 and "b.jpg" in warned()


def test_yolo_labels_train_the_sensitivity_head(tmp_path):
    files = {**YOLO_EXPORTS["Ultralytics"], "labels/train/b.txt": "0 .5 .5 .1 .1"}
    training, validation, _ = YoloLabels(root=write(tmp_path, files)).read(["person"])
    assert [(one.photo.name, one.sensitive) for one in training + validation] == [
        ("b.jpg", False),
        ("a.jpg", True),
    ]


def mot(root, rows, labels=None, names=("000001",), **options):
    files = {"gt/gt.txt": rows, **{f"img1/{name}.jpg": None for name in names}}
    return Mot(root=write(root, files | ({"gt/labels.txt": labels} if labels else {})), **options)


@pytest.mark.parametrize(
    ("labels", "person", "other"),
    [
        ("van\r\nbus\r\nPerson\r\n", "3,1", "1,1"),
        ("van\nbus\nperson", "3,1,-1", "2,1,-1"),
        ("person\nvan", "0,1", "1,1"),
        ("pedestrian\nperson on vehicle\ncar", "2,1", "3,1"),
        ("".join(f"thing {n}\n" for n in range(19)) + "person", "20,1", "7,1"),
    ],
)
def test_mot_classes_are_named_by_labels_txt(tmp_path, labels, person, other):
    rows = f"1,1,5,3,6,4,1,{person}\n1,2,12,1,5,5,1,{other}"
    assert np.array_equal(people(mot(tmp_path, rows, labels)), [BOX])


@pytest.mark.parametrize(
    ("labels", "number"), [(None, 0), (None, 20), ("van\nperson", 3), ("van\nperson", -1)]
)
def test_a_mot_class_without_a_name_is_refused(tmp_path, labels, number):
    with pytest.raises(InputError, match=rf"class {number},.*labels\.txt"):
        mot(tmp_path, f"1,1,5,3,6,4,1,{number},1", labels).photos()


def frames_of(root, names, annotated, **options):
    """Return the frame whose box each picture got, or None."""
    rows = "\n".join(f"{frame},1,{frame + 1},1,2,2,1,1,1" for frame in annotated)
    photos = mot(root, rows, names=names, **options).photos()
    assert [photo.source.stem for photo in photos] == names
    return [next((region.box[0] for region in photo.annotation.regions), None) for photo in photos]


@pytest.mark.parametrize(
    ("names", "annotated", "expected", "doubtful"),
    [
        (["000000", "000001", "000002"], [1, 2, 3], [1, 2, 3], False),
        (["000000", "000001", "000002"], [0, 2], [0, None, 2], False),
        (["frame_000000", "frame_000001", "frame_000002"], [2], [None, 2, None], True),
        (["cam2_9", "cam2_10", "cam2_11"], [1, 2, 3], [1, 2, 3], False),
        (["2", "3", "4"], [1, 3], [1, None, 3], False),
        (["img0005", "img0006"], range(1, 9), [5, 6], False),
        (["5", "6", "7"], [6], [None, 6, None], False),
        (["0", "5", "10"], [1, 2, 3], [1, 2, 3], False),
        (["1", "6", "11"], [1, 6, 11], [1, 6, 11], False),
        (["12-00-59", "12-01-00", "12-01-01"], [1, 3], [1, None, 3], False),
    ],
)
def test_mot_frames_meet_their_own_boxes(tmp_path, warned, names, annotated, expected, doubtful):
    assert frames_of(tmp_path, names, annotated) == expected
    assert ("dataset.first_frame" in warned()) == doubtful


def test_mot_frames_that_could_be_paired_in_two_ways_need_the_setting(tmp_path):
    names = ["2", "3", "4", "5"]
    with pytest.raises(InputError, match=r"dataset\.first_frame"):
        frames_of(tmp_path, names, [1, 2, 3])
    assert frames_of(tmp_path, names, [1, 2, 3], first_frame=2) == [2, 3, None, None]


def test_a_mot_frame_that_is_missing_or_doubled_shifts_no_other(tmp_path):
    assert frames_of(tmp_path, ["0", "1", "3"], [1, 2, 3, 4], skip_unreadable=True) == [1, 2, 4]
    assert Mot(root=str(tmp_path), skip_unreadable=True).counts()["images_skipped"] == 1
    write(tmp_path, {"img1/1.png": None})
    with pytest.raises(InputError, match="same frame"):
        Mot(root=str(tmp_path)).photos()


def test_mot_sequences_are_found_without_a_split_and_by_their_seqinfo(tmp_path):
    files = {
        "a/seqinfo.ini": "[Sequence]\nimDir=rgb\n",
        "a/rgb/1.png": None,
        "a/gt/gt.txt": "1,1,5,3,6,4,1,2,1",
    }
    root = write(tmp_path, files | {"a/dataset_meta.json": {"labels": ["van", "person"]}})
    assert np.array_equal(people(Mot(root=root)), [BOX])


@pytest.mark.parametrize(
    "segmentation",
    [
        [[0] * 8],
        [[0.2, 0.2, 0.5, 0.2, 0.5, 0.6]],
        [[4, 2, 7, 2, 10, 2]],
        *({"size": [10, 20], "counts": c} for c in ([200], "X6")),
    ],
)
def test_an_outline_that_marks_nothing_gives_way_to_its_box(tmp_path, segmentation):
    dataset = Coco(
        root=write(tmp_path, {"result.json": coco(objects=[{"segmentation": segmentation}]), "a.jpg": None})
    )
    assert np.array_equal(people(dataset), [BOX]) and dataset.counts()["box_fallbacks"] == 1


def test_a_picture_that_is_listed_twice_has_all_its_objects(tmp_path):
    document = coco(objects=[{"bbox": [4, 2, 3, 4]}, {"image_id": 1, "bbox": [7, 2, 3, 4]}])
    document["images"].append({**document["images"][0], "id": 1})
    assert np.array_equal(people(Coco(root=write(tmp_path, {"result.json": document, "a.jpg": None}))), [BOX])


def test_null_annotations_do_not_say_that_nobody_is_there(tmp_path):
    assert people(
        Coco(root=write(tmp_path, {"result.json": coco() | {"annotations": None}, "a.jpg": None}))
    ) == [None]


def test_rle_that_was_saved_as_the_text_of_bytes_is_refused(tmp_path):
    document = coco(objects=[{"segmentation": {"size": [10, 20], "counts": "b'Z14j4'"}}])
    with pytest.raises(InputError, match=r"decode\(\)"):
        Coco(root=write(tmp_path, {"result.json": document, "a.jpg": None})).photos()


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [
        ("1,1,.2,.2,.3,.4,1,1,1", None, "shares"),
        ("frame,id,x1,y1,x2,y2\n1,1,5,3,11,7", None, "corners"),
        ("1,1,5,3,6,4,1,3,1", "car\n\nperson\nbus", "empty line"),
    ],
)
def test_rows_and_names_that_would_be_misread_are_refused(tmp_path, rows, labels, message):
    with pytest.raises(InputError, match=message):
        mot(tmp_path, rows, labels).photos()


@pytest.mark.parametrize(
    ("boxes", "warned"),
    [
        ([[4, 2, 10, 6], [12, 5, 19, 9]], True),
        ([[4, 2, 6, 4], [12, 5, 7, 4]], False),
        ([[4, 2, 19, 9], [12, 5, 7, 4]], False),  # one object reaches out of the picture
    ],
)
def test_coco_boxes_that_look_like_corners_are_named(tmp_path, monkeypatch, boxes, warned):
    monkeypatch.setattr("bodhi_exp.data.coco.warn_once", (said := []).append)
    people(Coco(root=write(tmp_path, {"a.json": coco(objects=[{"bbox": b} for b in boxes]), "a.jpg": None})))
    assert ["corners" in message for message in said] == [True] * warned


def test_a_class_is_the_same_however_its_accent_is_stored(tmp_path):
    document = coco(categories=[("pie\u0301ton", ""), ("piéton", "")])
    dataset = Coco(root=write(tmp_path, {"result.json": document, "a.jpg": None}))
    assert np.array_equal(people(dataset, "piéton"), [BOX])
