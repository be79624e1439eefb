"""Both pictures of a pair are read on one scale."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.image_pairs import ImagePairs
from tests.data.test_formats import write_dicom

RNG = np.random.default_rng(0)
CLEAN = RNG.uniform(0.3, 0.49, (24, 32, 3))  # dark enough to pass for one bit less, until it has noise
NOISED = CLEAN + RNG.laplace(0, 0.1, CLEAN.shape)


def levels(values, white):
    return np.rint(values.clip(0, 1) * white).astype("u2")


def ct(path, values):
    window = {"WindowCenter": float(values.mean()), "WindowWidth": float(4000 * np.ptp(values))}
    write_dicom(
        path,
        levels(values[..., 0], 4095),
        RescaleIntercept=-1024,
        RescaleSlope=1,
        **{k: round(v) for k, v in window.items()},
    )


# A suffix, a way to save values from 0 to 1, and the range that they then have.
SAVED = {
    "12-bit TIFF": ("tif", lambda path, values: tifffile.imwrite(path, levels(values, 4095)), [0, 4095]),
    "grey PNG": ("png", lambda path, v: Image.fromarray(levels(v[..., 0], 65535)).save(path), [0, 65535]),
    "colour PNG": ("png", lambda path, v: path.write_bytes(imagecodecs.png_encode(levels(v, 1023))), [0, 1023]),
    "unclipped floats": ("tif", lambda path, v: tifffile.imwrite(path, v.astype("f4"), photometric="rgb"), [0, 1]),
    "DICOM with windows of its own": ("dcm", ct, [-1024, 3071]),
}  # fmt: skip


def saved(root, suffix, save, pictures=(CLEAN, NOISED)):
    for role, values in zip(("root", "observed"), pictures, strict=True):
        (root / role).mkdir()
        save(root / role / f"a.{suffix}", values)
    return {role: str(root / role) for role in ("root", "observed")}


def worst_error(pairs, pictures=(CLEAN, NOISED)):
    (photo,) = pairs.photos()
    read = np.array([photo.load(), pairs.perturbed(photo)])[..., 0]
    return np.abs(read - 255 * np.clip(pictures, 0, 1)[..., 0]).max()


@pytest.mark.parametrize("kind", SAVED)
def test_deep_pictures_keep_their_noise_or_are_refused(tmp_path, kind):
    suffix, save, value_range = SAVED[kind]
    places = saved(tmp_path, suffix, save)
    with pytest.raises(InputError, match=r"dataset\.value_range"):
        ImagePairs(**places).fingerprint()
    assert worst_error(pairs := ImagePairs(**places, value_range=value_range)) < 0.63
    other = ImagePairs(**places, value_range=[0, 9])
    assert pairs.photos()[0].digest != other.photos()[0].digest  # or cached features would be stale


def test_pictures_that_fill_their_type_need_no_range(tmp_path):
    pictures = CLEAN + 0.3, NOISED + 0.3
    assert worst_error(ImagePairs(**saved(tmp_path, *SAVED["grey PNG"][:2], pictures)), pictures) < 0.51


def test_a_range_without_a_use_and_lossy_noise_are_named(tmp_path, warned):
    places = saved(
        tmp_path, "jpg", lambda path, values: Image.fromarray(levels(values, 255).astype("u1")).save(path)
    )
    assert ImagePairs(**places).fingerprint() and "Lossy compression" in warned()
    for value_range, message in (
        ([0, 255], "there are none"),
        ([255], "must be a range"),
        ([1, 0], "must be a range"),
    ):
        with pytest.raises(InputError, match=message):
            ImagePairs(**places, value_range=value_range).fingerprint()


def test_half_the_noise_in_dark_12_bit_pictures_is_caught(tmp_path, run_task, model_folder):
    """By its own depth, 11 bits, each picture would show twice its noise."""
    clean = RNG.uniform(0.15, 0.2, CLEAN.shape)
    noised = (clean + RNG.laplace(0, 0.025, clean.shape)).clip(0, 0.49)
    clean[0, 0] = noised[0, 0] = 0.49
    settings = [
        f"dataset.{role}='{place}'"
        for role, place in saved(tmp_path, *SAVED["12-bit TIFF"][:2], (clean, noised)).items()
    ]
    result = run_task(
        "dataset=image_pairs",
        *settings,
        "dataset.value_range=[0,4095]",
        f"backbone.name={model_folder('siglip')}",
        "scale=0.05",
    )
    assert result.metrics["verdict"] == "under_noised"


def test_two_clean_pictures_never_share_a_perturbed_one(tmp_path):
    places = saved(tmp_path, "png", lambda path, v: Image.fromarray(levels(v, 255).astype("u1")).save(path))
    Image.new("RGB", (32, 24), "blue").save(tmp_path / "root/a.bmp")
    with pytest.raises(InputError, match=r"a\.bmp.*a\.png differ only in their suffix"):
        ImagePairs(**places).fingerprint()
