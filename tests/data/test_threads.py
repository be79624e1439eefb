"""Pictures are decoded on several threads at once."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, BrokenBarrierError

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image
from pyarrow import parquet

from bodhi_exp.data.parquet import parquet_rows
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.regions import Annotation, Region
from bodhi_exp.data.vqa.releases import photo_at
from tests.data.test_formats import COLOUR, GREY, deep, write_dicom
from tests.data.vqa.test_benchmarks import release
from tests.vlm.tiny import noise_image


def load_together(photos):
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(lambda photo: photo.load().tobytes(), photos))


def overlaps(monkeypatch, owner, name):
    """Make a function wait briefly for a second caller. Return a list with, for each call, whether one came."""
    barrier, met, function = Barrier(2), [], getattr(owner, name)

    def waiting(*arguments, **options):
        try:
            barrier.wait(0.1)
            met.append(True)
        except BrokenBarrierError:
            met.append(False)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, waiting)
    return met


def test_files_are_opened_in_turn_and_decode_as_on_one_thread(tmp_path, monkeypatch):
    for suffix in ("png", "jpg", "webp", "avif"):
        Image.fromarray(COLOUR).save(tmp_path / f"a.{suffix}")
    pillow_heif.from_pillow(Image.fromarray(COLOUR)).save(tmp_path / "a.heic")
    tifffile.imwrite(tmp_path / "a.tif", deep(COLOUR, 12), compression="lzw")
    write_dicom(tmp_path / "a.dcm", deep(GREY, 12))
    photos = [Photo(path.name, path) for path in sorted(tmp_path.glob("a.*"))] * 4
    expected = [photo.load().tobytes() for photo in photos]
    met = overlaps(monkeypatch, Image, "open")
    assert load_together(photos) == expected and met and not any(met)


def test_a_row_group_is_read_once_for_all_threads(tmp_path, monkeypatch):
    release(file := tmp_path / "t.parquet", image=[noise_image(0), noise_image(1)])
    photos = [photo_at(row["image"], tmp_path, 10**6) for row in parquet_rows(file)]
    met = overlaps(monkeypatch, parquet.ParquetFile, "read_row_group")
    assert load_together(photos) == [noise_image(seed).tobytes() for seed in (0, 1)] and met == [False]


def test_painting_a_mask_leaves_the_process_s_warning_filters_alone(monkeypatch):
    square = Annotation(4, 4, ["person"], [Region("person", (0, 0, 2, 2), [[0, 0, 2, 0, 2, 2, 0, 2]])])
    with monkeypatch.context() as patch:
        patch.setattr(warnings, "catch_warnings", lambda **_: pytest.fail("it is not safe on threads"))
        assert np.sum(square.mask(["person"])) == 4
