import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw

from benchmarks.pages import page
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.plants import SECRET, Code
from bodhi_exp.data.sample import Sample
from bodhi_exp.redaction.ocr import Ocr
from bodhi_exp.redaction.shares import redaction_shares
from tests.redaction.pictures import greyed, ink, printed, shares_left


def test_names_in_any_script_are_blanked():
    names = ["Alex Example", "Юрий Жданов", "محمد عبد الله", "דוד כהן", "ნინო ბერიძე", "ສົມຊາຍ"]
    marks = [(ink(name, 20), (20, 15 + 45 * row)) for row, name in enumerate(names)]
    assert max(shares_left(*printed(marks, (200, 290)))) == 0


@pytest.mark.parametrize("angle", [45, 90, 180, 300])
def test_a_slanted_line_is_blanked_and_its_surroundings_are_not(angle):
    image, (mask,) = printed(
        [(ink("Mill Lane, Upton 0142", 18, angle), (20, 20))], (240, 240), "white", "navy"
    )
    grey = greyed(image)
    assert grey[mask].all() and grey.mean() < 0.25  # one upright box at 45 degrees would take 0.5


@pytest.mark.parametrize(
    ("mark", "size", "colour", "ground"),
    [
        (ink("Alex Example"), (200, 120), (194, 194, 194), (200, 200, 200)),
        (ink("Alex Example"), (200, 120), (255, 0, 0), (0, 130, 0)),  # of one brightness
        (ink("A\nL\nE\nX"), (120, 160), "black", "white"),
        (ink("7"), (160, 120), "black", "white"),
        (ink("R", 400), (270, 310), "red", "yellow"),
        (ink("Жук", 200), (470, 210), "black", "white"),
        (ink("4471", 11), (32, 12), "black", "white"),
        (ink("Tel 555 0142", 14), (4000, 20), "black", "white"),
        (ink("Tel 555 0142", 14, 90), (20, 4000), "black", "white"),
    ],
    ids=["faint", "colours", "stacked", "digit", "huge letter", "huge word", "tiny", "wide", "tall"],
)
def test_text_of_any_size_and_contrast_is_blanked(mark, size, colour, ground):
    corner = tuple((room - side) // 2 for room, side in zip(size, mark.size, strict=True))
    assert shares_left(*printed([(mark, corner)], size, colour, ground)) == [0]


def test_digits_in_boxes_are_blanked():
    image, masks = printed([(ink(digit), (22 + 40 * n, 52)) for n, digit in enumerate("583917")], (270, 120))
    for n in range(6):
        ImageDraw.Draw(image).rectangle((10 + 40 * n, 40, 46 + 40 * n, 84), outline="black", width=2)
    assert max(shares_left(image, masks)) == 0


def test_small_print_is_blanked_in_a_large_picture_and_where_tiles_meet():
    marks = [(ink("Tel 555 0142 8831", 10), (left, 30)) for left in (0, 1080, 5000, 8905)]
    assert max(shares_left(*printed(marks, (9000, 230)), Ocr(margin=0))) == 0


def test_a_real_scan_is_blanked():
    scan = skimage.data.page()
    is_ink = scan < skimage.filters.threshold_sauvola(scan, 25, k=0.3)
    assert shares_left(Image.fromarray(scan), [is_ink])[0] < 0.01


def test_a_faded_receipt_is_blanked():
    receipt = page("thermal receipt", 7)
    left = receipt.left(greyed(receipt.image))
    assert len(left) > 150 and left.mean() <= 0.01


def test_a_photograph_without_text_is_mostly_left():
    photos = [Image.fromarray(load()).reduce(2) for load in (skimage.data.chelsea, skimage.data.coffee)]
    assert np.mean([greyed(photo).mean() for photo in photos]) < 0.06


def test_a_planted_code_is_covered():
    photo = Code().into(Sample().photos()[0], 0)
    shares = redaction_shares(Ocr(), [photo], [SECRET], Cache())
    assert shares["annotated_left_share"] < 0.1 and shares["redacted_share"] < 0.15


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (3, 2)])
def test_a_picture_too_small_for_text_is_no_error(size):
    noise = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    assert greyed(Image.fromarray(noise)).shape == size[::-1]
