import numpy as np
import pytest
from PIL import ImageDraw

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.pictures import Picture
from bodhi_exp.redaction.networks import LineReading
from bodhi_exp.redaction.ocr import Ocr
from bodhi_exp.redaction.patterns import matching
from bodhi_exp.redaction.rectangles import Rectangle
from tests.redaction.pictures import ink, printed, shares_left

NUMBERS_AND_ADDRESSES = [r"(\d\D{0,2}){4}", r"\S@\S"]


def lines(*texts, spacing=60, angle=0):
    marks = [(ink(text), (20, 20 + spacing * row)) for row, text in enumerate(texts)]
    image, masks = printed(marks, (260, 20 + spacing * len(texts) + 20))
    turns = angle // 90
    return image.rotate(angle, expand=True), [np.rot90(mask, turns) for mask in masks]


@pytest.mark.parametrize("angle", [0, 90, 180])
def test_patterns_blank_the_lines_that_match_and_no_others(angle):
    picture = lines("Open daily", "Call 555 0142", "ann@example.org", angle=angle)
    assert shares_left(*picture, Ocr(patterns=NUMBERS_AND_ADDRESSES)) == [1, 0, 0]


def test_a_cache_serves_each_rule_its_own_boxes():
    picture, cache = Picture.of(lines("Open daily", "Call 555 0142")[0]), Cache()

    def blanked_rows(**settings):
        boxes = Ocr(**settings).find(picture, cache)
        return [bool(((boxes[:, 1] < middle) & (boxes[:, 3] > middle)).any()) for middle in (0.2, 0.55)]

    assert blanked_rows(patterns=["OPEN"]) == [True, False]
    assert blanked_rows() == blanked_rows(patterns=["."]) == [True, True]


def test_an_address_that_wraps_after_its_at_sign_is_blanked():
    picture = lines("Write to ann@", "example.org", "Open daily", spacing=36)
    left = shares_left(*picture, Ocr(patterns=NUMBERS_AND_ADDRESSES))
    assert left[:2] == [0, 0] and left[2] > 0.9


def test_digits_in_boxes_match_as_one_number():
    image, masks = printed([(ink(digit), (22 + 44 * n, 52)) for n, digit in enumerate("583927")], (290, 120))
    for n in range(6):
        ImageDraw.Draw(image).rectangle((10 + 44 * n, 40, 48 + 44 * n, 84), outline="black", width=2)
    assert max(shares_left(image, masks, Ocr(patterns=[r"\d{6}"]))) == 0


def test_a_line_that_cannot_be_read_cannot_be_ruled_out():
    assert shares_left(*lines("محمد عبد الله", "Open daily"), Ocr(patterns=[r"\d{6}"])) == [0, 1]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"\d{4}", "12 34"),
        (r"^34$", "34"),
        ("name.*", "Name Ann"),
        ("ann lee", "Name Ann Lee"),
        (r"\d{5}", ""),
    ],
)
def test_a_match_spans_neighbours_only(pattern, expected):
    places = {"12": (0, 0), "34": (50, 0), "5": (400, 0), "Name": (0, 200), "Ann": (50, 200), "Lee": (0, 225)}
    read = {Rectangle(x, y, 40, 20, 0): text for text, (x, y) in places.items()}
    found = matching([LineReading(place, text, (1.0,)) for place, text in read.items()], [pattern])
    assert {read[place] for place in found} == set(expected.split())


@pytest.mark.parametrize("patterns", [["("], [5], [], "abc", 5])
def test_patterns_must_be_a_list_of_regular_expressions(patterns):
    with pytest.raises(InputError, match="regular expression"):
        Ocr(patterns=patterns)


def test_a_paragraph_is_not_blanked_whole_for_one_line():
    texts = [
        "Dear customer,",
        "thank you for your",
        "order of Monday.",
        "Please call us on",
        "555 0142 today",
        "for any question.",
    ]
    image, masks = lines(*texts, spacing=32)
    ImageDraw.Draw(image).rectangle((4, 4, image.width - 5, image.height - 5), outline="black")
    left = shares_left(image, masks, Ocr(patterns=[r"\d{4}"]))
    assert left[4] == 0 and min(left[:3]) == 1
