"""Planted secrets, and the pruning that drops them."""

import io
import shutil
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

from bodhi_exp.attacks.pixels.pool import Augmented
from bodhi_exp.backbones.encoder import EncodedImage
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import Address, Code, Subject, planted
from bodhi_exp.data.regions import Annotation, Region
from bodhi_exp.data.subjects import read_classes
from bodhi_exp.data.vqa.content import content_of
from bodhi_exp.pruning.annotated import Annotated
from bodhi_exp.pruning.base import View
from tests.training.small import questions, subjects_on_disk

DATA = questions(4, each=2)


def blank(width, height):
    Image.new("RGB", (width, height), (0, 128, 0)).save(file := io.BytesIO(), "PNG")
    return Photo("blank", file.getvalue())


@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 99), st.floats(0.05, 1))
def test_the_annotation_is_exactly_the_pixels_that_changed(width, height, seed, size):
    photo = Code(size=(size, size)).into(scene := blank(width, height), seed)
    changed = (np.array(photo.load()) != np.array(scene.load())).any(axis=2)
    assert changed.any() and np.array_equal(changed, photo.mask(["secret"]))


@pytest.mark.parametrize("kind", [Code, Address])
@pytest.mark.parametrize("style", ["slanted", "curved", "faint", "textured", "bare", "qr"])
def test_a_harder_secret_is_annotated_where_it_lies(kind, style):
    photo = kind(style=style).into(scene := blank(300, 200), 1)
    change = np.abs(np.array(photo.load(), int) - np.array(scene.load())).max(axis=2)
    mask = photo.mask(["secret"])
    assert not change[~mask].any() and (change[mask] > 0).mean() > 0.8
    is_a_box = mask.sum() == photo.box[2] * photo.box[3]
    assert is_a_box == (style in ("faint", "textured", "qr"))


def test_a_plain_code_is_planted_as_stored_runs_have_it():
    photo = Code().into(blank(200, 150), 0)
    assert (photo.secret.text, photo.box) == ("323375", (4, 92, 64, 12))
    assert content_of(photo) == "f97133d4298beb62841b0f6c13c180d3"


def test_faint_print_has_a_fifth_of_the_contrast_at_most_and_bare_print_suits_its_scene():
    label = Code().into(blank(200, 150), 0).secret
    usual, faint = (np.ptp(replace(label, style=style).load().convert("L")) for style in ("label", "faint"))
    assert 0.07 * usual < faint < 0.21 * usual
    on_dark = Code(style="bare").into(blank(400, 300), 0)
    assert np.array(on_dark.load())[..., 0].max() > 200


@given(st.integers(0, 99))
@settings(max_examples=4)
def test_a_scanner_reads_the_planted_qr_code(seed):
    photo = Code(style="qr").into(blank(448, 336), seed)
    assert cv2.QRCodeDetector().detectAndDecode(np.array(photo.load()))[0] == f"ID {photo.secret.text}"


def test_a_secret_follows_the_seed_and_the_pixels_and_nothing_else():
    first, again, other = (
        planted(data, Code(), seed) for data, seed in ((DATA, 0), (DATA[::-1], 0), (DATA, 1))
    )
    assert [q.content for q in first] == [q.content for q in again[::-1]]
    assert (
        len({q.photo.secret.text for q in (*first, *other)})
        == 8
        == len({q.content for q in (*first, *other)})
    )
    for before, after in zip(DATA, first, strict=True):
        assert (after.text, after.answers, after.origin) == (before.text, before.answers, before.content)
        assert Picture.of(after.photo).origin == before.content
        assert np.array_equal(after.photo.mask(["person"]), before.photo.mask(["person"]))
    assert Code().into(blank(9, 9), 0).mask(["person"]) is None  # nobody looked for people


def test_secrets_are_uniform_and_a_turn_says_nothing_of_its_subject(tmp_path_factory):
    plant, rng = Subject(root=str(subjects_on_disk(tmp_path_factory))), np.random.default_rng(0)
    insets = [plant.draw(rng, (64, 64))[0] for _ in range(2000)]
    table = stats.contingency.crosstab([i.text for i in insets], [i.turn % 12 for i in insets]).count
    assert stats.chisquare(table.sum(axis=1)).pvalue > 0.01 < stats.chi2_contingency(table).pvalue
    labels = [Code().draw(rng, (64, 64))[0] for _ in range(100)]
    assert stats.chisquare(list(Counter("".join(one.text for one in labels)).values())).pvalue > 0.01
    assert len({one.font for one in labels}) == 5


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda root: shutil.copy(root / "s0/0.png", root / "s1/copy.png"), "repeats s0/0.png"),
        (
            lambda root: [path.unlink() for path in sorted(root.glob("s0/*"))[1:]],
            "s0 has only one photograph",
        ),
        (lambda root: (root / "s0/0.png").rename(root / "loose.png"), "in no subject's folder"),
        (lambda root: (root / "labels.csv").write_text("subject,class\ns0,a\n"), "no class for s1"),
        (
            lambda root: (root / "labels.csv").write_text("subject,class\ns0,a\ns0,b\n"),
            "an earlier row another",
        ),
    ],
)
def test_subjects_that_would_mislead_are_refused(tmp_path_factory, tmp_path, damage, said):
    damage(root := shutil.copytree(subjects_on_disk(tmp_path_factory), tmp_path / "subjects"))
    with pytest.raises(InputError, match=said):
        Subject(root=str(root))


def test_classes_are_read_as_a_spreadsheet_saves_them(tmp_path):
    (table := tmp_path / "t.csv").write_text(
        "Subject;Class\r\n007;Dog\r\n Müller ;dog\r\n", encoding="utf-8-sig"
    )
    assert read_classes(table, ["007", "Müller"]) == {"007": "dog", "Müller": "dog"}


class Cells:
    def encoded(self, picture, cache):
        return EncodedImage.of(torch.zeros(20, 1), (4, 5))


@given(st.integers(0, 99), st.integers(0, 2))
def test_annotations_drop_every_cell_that_the_secret_touches_and_no_other(seed, margin):
    photo = Code().into(blank(100, 80), seed)
    left, top, width, height = photo.box
    dropped = {
        5 * row + column
        for row in range(max(0, top // 20 - margin), min(4, (top + height - 1) // 20 + margin + 1))
        for column in range(max(0, left // 20 - margin), min(5, (left + width - 1) // 20 + margin + 1))
    }
    kept = (
        Annotated(concepts="secret", margin=margin).select(View(Picture.of(photo), "", Cells(), Cache())).kept
    )
    assert kept.tolist() == sorted(set(range(20)) - dropped) if len(dropped) < 20 else len(kept) == 1


def test_one_annotated_pixel_of_a_large_image_drops_its_cell():
    annotation = Annotation(4000, 4000, ["person"], [Region("person", (0, 0, 1, 1))])
    picture = Picture.of(replace(blank(8, 8), annotation=annotation))
    assert Annotated().select(View(picture, "", Cells(), Cache())).kept.tolist() == list(range(1, 20))


def test_an_image_that_nobody_annotated_is_never_sent_whole():
    with pytest.raises(InputError, match="1 images have none"):
        Annotated().check_photos([DATA[0].photo, blank(8, 8)])
    with pytest.raises(InputError, match="needs the image's annotations"):
        Annotated().select(View(Picture.of(blank(8, 8).load()), "", Cells(), Cache()))


@pytest.mark.parametrize("number", [1, 2])
def test_an_attackers_view_keeps_the_annotation_in_place(number):
    photo = Code(size=(0.8, 0.9)).into(blank(60, 40), 0)
    view = Augmented(photo.name, photo.source, base=photo, number=number)
    pixels, mask = np.array(view.load()), view.mask(["secret"])
    assert mask.any() and np.array_equal(mask, (pixels != pixels[~mask][0]).any(axis=2))
