"""The pictures of questions, wherever they and their annotations are stored."""

import numpy as np
import pytest
import tifffile

from bodhi_exp.attacks.pixels.pool import Augmented
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.folder import Folder
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.plants import SECRET, Code
from bodhi_exp.data.vqa.coco_vqa import Vqav2
from bodhi_exp.data.vqa.table import VqaTable
from bodhi_exp.data.vqa.templated import CocoQuestions
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.redaction.shares import redaction_shares
from tests.data.test_exports import COCO_EXPORTS, NAMES, ROW, YOLO_EXPORTS, coco, write
from tests.data.vqa.test_benchmarks import release
from tests.vlm.tiny import noise_image


class LeftHalf(Redaction):
    def find(self, picture, cache):
        return [[0, 0, 0.5, 1]]


@pytest.mark.parametrize("kind", ["embedded", "page"])
def test_a_picture_without_a_file_of_its_own_is_planted_and_redacted(tmp_path, kind):
    (picture := noise_image(1, (60, 40))).save(tmp_path / "plain.png")
    if kind == "embedded":
        release(tmp_path / "t.parquet", image=[picture], question=["Q?"], answer=["a"])
        photo = VqaTable(root=str(tmp_path / "t.parquet")).questions()[0].photo
    else:
        for page in (noise_image(0, (9, 7)), picture):
            tifffile.imwrite(tmp_path / "stack.tif", np.asarray(page), append=True)
        photo = Folder(root=str(tmp_path)).photos()[-1]
    own, plain = (Code().into(one, 0) for one in (photo, Photo("plain", tmp_path / "plain.png")))
    own.check_header()
    assert own.load().tobytes() == plain.load().tobytes()
    shares = [redaction_shares(LeftHalf(margin=0), [one], [SECRET], Cache()) for one in (own, plain)]
    assert shares[0] == shares[1] and shares[0]["redacted_share"] == 0.5
    view = Augmented(own.name, own.source, base=own, number=1)
    assert view.upright_size() == view.load().size


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (YOLO_EXPORTS["Roboflow"], [("Is there a car in the picture?", "yes")]),
        (
            COCO_EXPORTS["Label Studio"]
            | {"result.json": coco("a.jpg", [("worker", "person"), ("dog", "")])},
            [("Is there a dog in the picture?", "no")],
        ),
    ],
)
def test_questions_are_made_from_any_export(tmp_path, files, expected):
    root = write(
        tmp_path,
        {
            name: c.replace("train: ../train/images\n", "") if isinstance(c, str) else c
            for name, c in files.items()
        },
    )
    assert [(q.text, q.answer) for q in CocoQuestions(root=root, subset=None).questions()] == expected
    with pytest.raises(InputError, match=r"dataset\.subset"):
        CocoQuestions(root=root, subset="val2017").questions()


def test_yolo_masks_are_joined_by_a_coco_id_and_never_by_a_hash(tmp_path, coco_vqa, save_image):
    root, masks = coco_vqa("val2014", [25, 31]), tmp_path / "yolo"
    for stem in ("7_jpg.rf.9f31", "000000000025"):
        save_image(f"yolo/images/{stem}.jpg", 0)
        write(masks, {"classes.txt": NAMES, f"labels/{stem}.txt": ROW})
        if "rf" in stem:
            with pytest.raises(InputError, match="COCO id"):
                Vqav2(root=root, masks=str(masks)).questions()
    joined, other = (q.photo.mask(["person"]) for q in Vqav2(root=root, masks=str(masks)).questions())
    assert joined.sum() == 4 * 3 and other is None
