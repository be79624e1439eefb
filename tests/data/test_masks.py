import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imsave
from PIL import Image

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.image_pairs import ImagePairs
from bodhi_exp.data.images import load_image
from bodhi_exp.data.masks import marked_pixels

LABELS = np.zeros((40, 60), dtype=np.uint8)
LABELS[3:21, 5:25], LABELS[14:37, 33:55] = 1, 2
MARKED = LABELS > 0


def painted(*colours, dtype=np.uint8):
    return np.array(colours, dtype=dtype)[LABELS]


def with_palette(indices, *colours, **info):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colours).tolist())
    image.info |= info
    return image


BLACK, WHITE = (0, 0, 0), (255, 255, 255)
MASKS = {
    "binary.png": Image.fromarray(MARKED),
    "labels.png": Image.fromarray(LABELS),
    "labels and void.bmp": Image.fromarray(painted(0, 1, 255)),
    "16 bits.png": Image.fromarray(painted(0, 1, 26001, dtype="u2")),
    "32 bits.tif": Image.fromarray(painted(0, -1, 2**20, dtype="i4")),
    "floats.tif": Image.fromarray(painted(0, 0.001, 1, dtype="f4")),
    "VOC palette.png": with_palette(LABELS, BLACK, (128, 0, 0), (0, 128, 0)),
    "black palette.png": with_palette(LABELS, BLACK, BLACK, BLACK),
    "grey ground.png": with_palette(LABELS, (120, 120, 120), (180, 120, 120), (6, 230, 230)),
    "reordered palette.png": with_palette(painted(2, 0, 1), WHITE, (0, 0, 9), BLACK),
    "transparent index.png": with_palette(painted(1, 0, 0), BLACK, WHITE, transparency=1),
    "colours.png": Image.fromarray(painted(BLACK, (0, 0, 1), (220, 20, 60))),
    "opaque.png": Image.fromarray(painted((*BLACK, 255), (0, 1, 0, 255), (*WHITE, 255))),
    "alpha.png": Image.fromarray(painted((*BLACK, 0), (*BLACK, 255), (*BLACK, 3))),
    "overlay.png": Image.fromarray(painted((*WHITE, 0), (255, 0, 0, 128), (0, 0, 255, 128))),
    "grey and alpha.png": Image.fromarray(painted((255, 0), (0, 255), (9, 255))),
    "alpha unset.png": Image.fromarray(painted((*BLACK, 0), (1, 0, 0, 0), (*WHITE, 0))),
    "channel per object.png": Image.fromarray(painted((*BLACK, 0), (255, 0, 0, 0), (*BLACK, 255))),
    "cut-out.png": Image.fromarray(
        np.dstack([np.indices(LABELS.shape)[1]] * 3 + [255 * MARKED]).astype("u1")
    ),
    "two levels.jpg": Image.fromarray(painted(0, 255, 255)),
    "red.jpg": Image.fromarray(painted(BLACK, (255, 0, 0), (255, 0, 0))),
    "two levels.webp": Image.fromarray(painted(0, 255, 255)),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_marked_pixel_is_found(tmp_path, name):
    MASKS[name].save(tmp_path / name)
    wrong = marked_pixels(tmp_path / name, 10**6) ^ MARKED
    assert wrong.sum() <= (20 if name == "red.jpg" else 0)  # JPEG stores colour at half the resolution


@given(st.lists(st.tuples(*[st.integers(0, 65535)] * 3).filter(any), min_size=2, max_size=2))
def test_any_two_deep_colours_are_marks(colours):
    assert (
        marked_pixels(imagecodecs.png_encode(painted(BLACK, *colours, dtype="u2")), 10**6) == MARKED
    ).all()


@pytest.mark.parametrize(
    ("image", "share"),
    [
        (Image.new("L", (9, 9)), 0),
        (Image.new("RGBA", (9, 9), (*WHITE, 0)), 0),
        (Image.new("L", (9, 9), 1), 1),
        (with_palette(np.zeros((9, 9), "u1"), WHITE), 1),
    ],
)
def test_a_plain_mask_marks_all_or_nothing(tmp_path, image, share):
    image.save(tmp_path / "a.png")
    assert marked_pixels(tmp_path / "a.png", 10**6).mean() == share


@pytest.mark.parametrize("levels", [(0, 1, 2), (0, 60, 255)])
def test_labels_that_jpeg_has_blurred_are_refused(tmp_path, levels):
    Image.fromarray(painted(*levels)).save(tmp_path / "a.jpg", quality=95)
    with pytest.raises(InputError, match=r"a\.jpg.*PNG"):
        marked_pixels(tmp_path / "a.jpg", 10**6)


def test_a_faint_label_beside_a_bright_one_in_a_jpeg_is_refused(tmp_path):
    labels = np.zeros((64, 160), dtype=np.uint8)
    labels[10:50, 5:40] = 255
    for quality in (30, 75, 95):
        Image.fromarray(labels).save(tmp_path / "a.jpg", quality=quality)
        assert np.array_equal(marked_pixels(tmp_path / "a.jpg", 10**6), labels > 0)
    labels[10:50, 100:150] = 1
    Image.fromarray(labels).save(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="PNG"):
        marked_pixels(tmp_path / "a.jpg", 10**6)


def test_a_boolean_tiff_is_never_read_as_its_inverse(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", MARKED)  # which shows True as black
    with pytest.raises(InputError, match="mask_background=0"):
        marked_pixels(path, 10**6)
    assert np.array_equal(marked_pixels(path, 10**6, 0), MARKED)
    with Image.open(path) as shown:
        assert load_image(path).tobytes() == shown.convert("RGB").tobytes()


def test_a_mask_without_a_zero_is_all_declared_until_its_background_is_given(tmp_path, warned):
    imsave(tmp_path / "viridis.png", LABELS)
    assert marked_pixels(tmp_path / "viridis.png", 10**6).all() and "dataset.mask_background" in warned()
    assert (marked_pixels(tmp_path / "viridis.png", 10**6, [68, 1, 84]) == MARKED).all()
    Image.fromarray(~MARKED).save(tmp_path / "inverted.png")
    assert (marked_pixels(tmp_path / "inverted.png", 10**6, 255) == MARKED).all()


def folders(root):
    for name in ("root", "observed", "masks"):
        (root / name).mkdir()
    return {name: str(root / name) for name in ("root", "observed", "masks")}


def test_pages_are_paired_in_order_or_joined_for_one_picture(tmp_path):
    places = folders(tmp_path)
    objects = np.stack([LABELS == 1, LABELS == 2]).astype("u1")
    for name, pages in (("one", 1), ("stack", 2)):
        tifffile.imwrite(tmp_path / f"root/{name}.tif", 9 * objects[:pages])
        tifffile.imwrite(tmp_path / f"observed/{name}.tif", 7 * objects[:pages])
        tifffile.imwrite(tmp_path / f"masks/{name}.tif", objects)
    pairs = ImagePairs(**places)
    assert np.array_equal([pairs.declared(photo) for photo in pairs.photos()], [MARKED, *objects])
    assert (np.asarray(pairs.perturbed(pairs.photos()[2]))[..., 0] == 7 * objects[1]).all()
    tifffile.imwrite(tmp_path / "observed/stack.tif", objects[0])
    with pytest.raises(InputError, match=r"stack\.tif has 1 pages"):
        ImagePairs(**places).fingerprint()


def test_a_person_left_clean_in_a_label_map_is_caught(tmp_path, run_task, model_folder):
    places, rng = folders(tmp_path), np.random.default_rng(0)
    clean = rng.integers(90, 160, (*LABELS.shape, 3))
    noised = clean + rng.laplace(0, 0.05 * 255, clean.shape) * (LABELS == 2)[..., None]
    for name, values in (("root", clean), ("observed", noised.round().clip(0, 255)), ("masks", LABELS)):
        Image.fromarray(values.astype("u1")).save(tmp_path / name / "a.png")
    settings = [f"dataset.{name}='{place}'" for name, place in places.items()]
    model = f"backbone.name={model_folder('siglip')}"
    result = run_task("dataset=image_pairs", *settings, model, "scale=0.05")
    assert result.metrics["verdict"] == "under_noised"


def test_a_faint_label_survives_a_colour_profile_and_an_animation(tmp_path):
    places = folders(tmp_path)
    for name in ("root/a.png", "root/b.png", "observed/a.png", "observed/b.png"):
        Image.fromarray(LABELS).save(tmp_path / name)
    Image.fromarray(painted(0, 1, 255)).save(tmp_path / "masks/a.webp", lossless=True, icc_profile=bytes(500))
    first, second = (Image.fromarray((n == LABELS).astype("u1")) for n in (1, 2))
    first.save(tmp_path / "masks/b.png", save_all=True, append_images=[second])
    pairs = ImagePairs(**places)
    assert np.array_equal([pairs.declared(photo) for photo in pairs.photos()], [MARKED, MARKED])
