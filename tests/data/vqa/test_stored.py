"""A later start parses and decodes nothing, and is never stale."""

import os
import pickle

import pytest

from benchmarks import vqa
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data import images, photos
from bodhi_exp.data.vqa import content, table_files
from bodhi_exp.data.vqa.coco_vqa import Vqav2
from bodhi_exp.data.vqa.content import pixel_digest
from tests.data.vqa.test_benchmarks import TEN, release
from tests.vlm.tiny import noise_image


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return the questions as a new process would find them."""

    def questions(**options):
        monkeypatch.setattr(content, "_known", {})
        (source := Vqav2(root=str(tmp_path), **options)).keep_in(Cache(tmp_path / ".cache"))
        return source.questions("all")

    return questions


def forbid(monkeypatch):
    for module, name in [(table_files, "read_text"), (table_files, "parquet_rows"), (photos, "read_image")]:
        monkeypatch.setattr(module, name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))


@pytest.mark.parametrize("form", ["json", "parquet"])
def test_a_second_start_neither_parses_nor_decodes(tmp_path, coco_vqa, start, monkeypatch, form):
    if form == "json":
        coco_vqa("val2014", range(4))
    else:
        pictures = [noise_image(seed) for seed in range(4)]
        release(tmp_path / "val-0.parquet", image=pictures, question=["Q?"] * 4, answers=[TEN] * 4)
    first = start()
    expected = [pixel_digest(question.photo.load()) for question in first]
    forbid(monkeypatch)
    assert start() == first and [question.content for question in start(limit=2)] == expected[:2]
    with pytest.raises(InputError, match="max_pixels"):
        start(max_pixels=5)


def test_another_process_is_sent_the_digests_with_the_questions(coco_vqa, start, monkeypatch):
    coco_vqa("val2014", range(2))
    questions = start()
    expected = [question.content for question in questions]
    monkeypatch.setattr(content, "_known", {})
    forbid(monkeypatch)
    assert [question.content for question in pickle.loads(pickle.dumps(questions))] == expected


def rewrite(path, content):
    """Change a file, and keep its date."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_every_change_of_the_files_is_seen(tmp_path, coco_vqa, start, save_image):
    coco_vqa("val2014", range(2))
    assert start()[0].answer == "red"
    for pattern, old, new in [("*annotations.json", b"red", b"tan"), ("*questions.json", b"?", b"!")]:
        rewrite(file := next(tmp_path.glob(pattern)), file.read_bytes().replace(old, new))
    assert (start()[0].answer, start()[0].text) == ("tan", "val2014!")

    rewrite(start()[0].photo.source, (other := save_image("other.jpg", 9)).read_bytes())
    assert start()[0].content == pixel_digest(images.load_image(other))

    (tmp_path / "images").mkdir()
    (tmp_path / "val2014").rename(tmp_path / "images/val2014")
    assert start()[0].photo.source.parent == tmp_path / "images/val2014"
    with pytest.raises(InputError, match="max_file_gb"):
        start(max_file_gb=1e-9)

    before = start()
    for entry in tmp_path.glob(".cache/*/*.safetensors"):
        entry.write_bytes(entry.read_bytes().replace(b"tan", b"red")[:-1] + b"x")
    assert start() == before


def test_the_benchmark_starts_on_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setattr(vqa, "_DRAWN", 40)
    vqa.generate(tmp_path, share=0.001)
    vqa.start(tmp_path)
    forbid(monkeypatch)
    monkeypatch.setattr(content, "_known", {})
    vqa.start(tmp_path)
    assert Cache(tmp_path / "cache").usage()["questions"][0] == len(vqa.SIZES)
