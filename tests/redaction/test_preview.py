from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bodhi_exp
from bodhi_exp import redact
from bodhi_exp.client.settings import differences, settings_of
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.identity import digest
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.redaction import ocr
from bodhi_exp.redaction.annotations import Annotations
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.redaction.ocr import Ocr
from bodhi_exp.redaction.preview import BUILT_IN
from tests.redaction.pictures import ink, printed


@dataclass(frozen=True, kw_only=True)
class Top(Redaction):
    def find(self, picture, cache):
        return [[0, 0, 1, 0.5]]


def test_it_gives_what_the_encoder_gets(vlm, tmp_path):
    image, _ = printed([(ink("Alex"), (20, 20))], (120, 80))
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 6, "a private note"  # on its side
    image.save(path := tmp_path / "a.jpg", exif=exif)
    sent = (
        VlmPipeline(replace(vlm, aspect="stretch"), redaction=Ocr())
        .view(Picture.of(Photo("a", path)), "")
        .picture.load()
    )
    with Image.open(path) as opened:
        for shown in (redact(path), redact(opened)):
            assert shown.size == (80, 120) and shown.tobytes() == sent.tobytes() and not shown.getexif()
    assert np.asarray(sent).min() > 100


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1"])
def test_it_takes_any_mode_and_leaves_the_given_picture(mode):
    image = Image.new("RGB", (8, 6), "white").convert(mode)
    before = image.tobytes()
    assert np.asarray(redact(image, Top(margin=0)))[:, 0, 0].tolist() == [128] * 3 + [255] * 3
    assert image.tobytes() == before and (np.asarray(redact(image, "none")) == 255).all()


@pytest.mark.parametrize(
    ("image", "redaction", "message"),
    [
        (Image.new("RGB", (8, 8)), "orc", "give one of ocr, detector"),
        (Image.new("RGB", (8, 8)), Ocr, "or a Redaction object"),
        (Image.new("RGB", (8, 8)), "annotations", "a picture has none"),
        (Image.new("RGB", (8, 8)), Annotations(), "needs the regions of person"),
        (np.zeros((8, 8, 3)), "ocr", "give a path or a PIL image"),
        ("absent.png", "ocr", "Cannot read the image absent.png"),
    ],
)
def test_it_says_what_is_wrong(image, redaction, message):
    with pytest.raises(InputError, match=message):
        redact(image, redaction)


def test_it_says_how_to_install_the_extra(monkeypatch):
    monkeypatch.setattr(ocr, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="needs the extra 'ocr'"):
        redact(Image.new("RGB", (8, 8)))


def test_it_knows_every_option_of_the_command():
    options = Path(bodhi_exp.__file__).parents[1] / "conf" / "redaction"
    assert {file.stem for file in options.glob("*.yaml")} == {*BUILT_IN, "annotations"}


def test_a_run_that_was_stored_with_the_former_default_patterns_opens_only_with_them():
    patterns = [r"(\d\D{0,2}){4}", r"\S@\S"]
    models = {
        "Det": "PP-OCRv6_det_small.onnx",
        "Cls": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
        "Rec": "PP-OCRv6_rec_small.onnx",
    }
    stored = {
        "redaction": "Ocr",
        "redaction.margin": 0.01,
        "redaction.patterns": patterns,
        "redaction.content": digest(models, [metadata.version("rapidocr")]),
    }
    assert differences(stored, settings_of(redaction=Ocr(patterns=patterns))) == ""
    assert differences(stored, settings_of(redaction=Ocr())).startswith("redaction.patterns=")
