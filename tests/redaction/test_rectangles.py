import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from shapely import affinity, box, union_all

from bodhi_exp.redaction.rectangles import Rectangle
from bodhi_exp.redaction.scanning import patches, scales


@given(st.floats(10, 200), st.floats(10, 50), st.integers(-180, 360))
def test_the_steps_cover_a_rectangle_and_little_else(length, height, angle):
    exact = affinity.rotate(box(7 - length / 2, 9 - height / 2, 7 + length / 2, 9 + height / 2), angle)
    steps = union_all([box(*edges) for edges in Rectangle(7, 9, length, height, angle).boxes()])
    assert exact.difference(steps).area < 1e-6 * exact.area and steps.area < 1.5 * exact.area


def test_a_cut_is_the_pixels_under_the_rectangle():
    pixels = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    image, under = Image.fromarray(pixels), pixels[10:20, 5:35]
    assert np.array_equal(Rectangle(20, 15, 30, 10, 0).cut(image, 10), under)
    assert np.array_equal(Rectangle(20, 15, 10, 30, 90).cut(image, 30), np.rot90(under))


@given(st.integers(1, 80_000), st.integers(1, 80_000))
def test_a_picture_is_searched_at_full_size_and_down_to_a_thumbnail(width, height):
    found = list(scales((width, height), 2))
    assert found[0] >= 1 and found[-1] * max(width, height) <= 48


def test_a_patch_that_crosses_tiles_stays_whole():
    pixels = np.zeros((1400, 3000), dtype=np.uint8)
    pixels[690:710, 100:2999] = 255
    (patch,) = patches(Image.fromarray(pixels), 1, lambda tile: tile / np.float32(255), 0.5)
    assert np.allclose(patch.rectangle.boxes(), [[100, 690, 2999, 710]], atol=0.01) and patch.score == 1
