import cv2
import numpy as np
import pytest
import skimage.data
from PIL import Image

from benchmarks.barcodes import ean13, qr_code
from bodhi_exp import redact
from bodhi_exp.redaction.barcodes import find_barcodes
from bodhi_exp.redaction.ocr import Ocr
from tests.redaction.pictures import printed, shares_left

QR, BARS = qr_code("https://example.org/0142"), ean13("36000291452")
NO_CODE = np.random.default_rng(0).random((20, 20)) < 0.5  # squares that no reader decodes


def drawn(modules, width, angle=0):
    mark = Image.fromarray(np.uint8(255 * np.kron(modules, np.ones((width, width)))))
    return mark.rotate(angle, Image.Resampling.BICUBIC, expand=True)


def found_shares(image, masks):
    codes = list(find_barcodes(image))
    points = [np.argwhere(mask)[:, ::-1] + 0.5 for mask in masks]
    return [np.any([code.holds(own) for code in codes], axis=0).mean() for own in points]


def test_a_reader_decodes_the_codes_before_and_not_after():
    image, masks = printed([(drawn(QR, 4), (20, 20)), (drawn(BARS, 2), (170, 30))], (390, 150))
    squares, bars = cv2.QRCodeDetector(), cv2.barcode.BarcodeDetector()

    def decoded(picture):
        return [reader.detectAndDecode(np.asarray(picture))[0] for reader in (squares, bars)]

    assert decoded(image)[0] == "https://example.org/0142" and decoded(image)[1].endswith("360002914522")
    assert decoded(redact(image)) == ["", ""]
    assert shares_left(image, masks, Ocr(patterns=["no such text"])) == [0, 0]


@pytest.mark.parametrize("modules", [QR, BARS, NO_CODE], ids=["qr", "bars", "undecodable"])
@pytest.mark.parametrize(
    ("width", "angle", "colour", "ground"), [(2, 30, "black", "white"), (7, 90, "white", "black")]
)
def test_a_code_is_found_turned_and_inverted(modules, width, angle, colour, ground):
    mark = drawn(modules, width, angle)
    assert found_shares(
        *printed([(mark, (40, 40))], (mark.width + 80, mark.height + 80), colour, ground)
    ) == [1]


def test_a_code_that_fills_the_picture_is_found():
    mark = drawn(QR, 12)
    assert found_shares(*printed([(mark, (0, 0))], mark.size)) == [1]


def test_several_small_codes_are_found_in_a_large_photograph():
    photo = Image.fromarray(skimage.data.coffee()).resize((2400, 1000))
    marks = [(drawn(QR, 2), (100, 900)), (drawn(QR, 3, 20), (1150, 400)), (drawn(BARS, 2), (2100, 60))]
    for mark, (left, top) in marks:
        photo.paste("white", (left - 10, top - 10, left + mark.width + 10, top + mark.height + 10))
    assert found_shares(*printed(marks, ground=photo)) == [1, 1, 1]
