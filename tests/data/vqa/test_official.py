"""The official parts, OK-VQA's two spellings of an answer, and what is fetched from the Hub."""

import pickle
import shutil

import pytest
from huggingface_hub.utils import filter_repo_objects

from bodhi_exp.data.vqa.coco_vqa import OkVqa, Vqav2
from bodhi_exp.data.vqa.gqa import Gqa
from bodhi_exp.data.vqa.mixed import Mixed
from bodhi_exp.data.vqa.table import VqaTable
from bodhi_exp.vlm.scoring import vqa_accuracy
from tests.data.vqa.test_benchmarks import TEN, release
from tests.vlm.tiny import noise_image


def ids(source, purpose):
    return [int(question.id.rpartition("/")[2]) for question in source.questions(purpose)]


def test_the_official_parts_are_taken_on_request_and_a_pool_is_warned_of(coco_vqa, capsys):
    coco_vqa("train2014", range(20))
    root = coco_vqa("val2014", range(20, 30))
    official = Vqav2(root=root, split="official", limit=3)
    assert [ids(official, side) for side in ("train", "test", "all")] == [
        [0, 1, 2],
        [20, 21, 22],
        [20, 21, 22],
    ]
    assert ids(Vqav2(root=root, subset="validation"), "test") == [*range(20, 30)]
    assert not capsys.readouterr().err

    pooled = Vqav2(root=root)
    assert min(ids(pooled, "test")) < 20 and pooled.questions("test")
    assert capsys.readouterr().err.count("official training part, train2014") == 1
    assert max(ids(pooled, "train")) >= 20 and "dataset.split=official" in capsys.readouterr().err


def test_without_a_test_part_our_own_split_stands_in_and_says_so(coco_vqa, capsys):
    root = coco_vqa("train2014", range(20))
    for side in ("train", "test"):
        assert ids(Vqav2(root=root, split="official"), side) == ids(Vqav2(root=root), side)
        assert "no official test part (val2014)" in capsys.readouterr().err


def test_an_official_test_image_is_never_trained_on(tmp_path, save_image, capsys):
    def table(name, train, test, **options):
        rows = [(seed, side) for side, seeds in {"train": train, "test": test}.items() for seed in seeds]
        lines = [f"{seed},{save_image(f'{side}{seed}.png', seed).name},Q?,x,{side}" for seed, side in rows]
        (tmp_path / name).write_text("\n".join(["id,image,question,answer,split", *lines]))
        return VqaTable(root=str(tmp_path / name), split="official", **options)

    first = table("a.csv", [0, 1, 2, 3], [4, 1], limit=2)
    assert (ids(first, "train"), ids(first, "test")) == ([0, 2], [4, 1])
    assert "1 official training images are in the test part" in capsys.readouterr().err
    assert first.counts("test")["images_in_other_subsets"] == 1
    assert ids(Mixed(parts={"a": first, "b": table("b.csv", [4, 5], [0])}), "train") == [2, 5]


def test_okvqa_accepts_and_trains_on_the_answers_as_written(coco_vqa, capsys):
    spellings = [("racing", "race")] * 3 + [("races", "race")] + [(f"w{n}s", f"w{n}") for n in range(6)]
    answers = [{"raw_answer": written, "answer": stem} for written, stem in spellings]
    (question,) = OkVqa(root=coco_vqa("val2014", [0], answers, "")).questions()
    question = pickle.loads(pickle.dumps(question))  # as a party's process gets it
    # The official script stems a prediction, and counts the answers with that stem.
    expected = {"Racing": 1, "race": 1, "races": 1, "w0s": 0.3, "w0": 0.3, "riding": 0}
    assert {text: vqa_accuracy(text, question.answers) for text in expected} == expected
    assert question.answer == "racing" and "raw_answer" not in capsys.readouterr().err

    OkVqa(root=coco_vqa("val2014", [0], TEN, "")).questions()
    assert "no raw_answer" in capsys.readouterr().err


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve the files in `remote` as the Hub does, and return a function that lists those that were fetched."""
    remote, local = tmp_path / "remote", tmp_path / "snapshot"

    def names(folder):
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.parquet"))

    def snapshot_download(name, repo_type, revision, **patterns):
        for file in filter_repo_objects(names(remote), **patterns):
            (local / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / file, local / file)
        return local

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return lambda: names(local)


def test_vqav2_on_the_hub_is_fetched_without_its_test_shards(tmp_path, hub):
    for part in ("validation", "test", "testdev"):
        columns = {"image": [noise_image(0)], "question": [part], "answers": [TEN]}
        release(tmp_path / f"remote/data/{part}-00000-of-00001.parquet", **columns)
    for options in ({}, {"subset": "val2014"}, {"split": "official"}):
        assert [q.text for q in Vqav2(root="hf:o/n", **options).questions()] == ["validation"]
    assert hub() == ["data/validation-00000-of-00001.parquet"]
    assert [q.text for q in Vqav2(root="hf:o/n", subset="test").questions()] == ["test"]
    assert [q.text for q in Vqav2(root="hf:o/n").questions()] == ["validation"]


def test_gqa_on_the_hub_is_fetched_without_its_unbalanced_and_answerless_parts(tmp_path, hub):
    wanted = ["testdev_balanced", "train_balanced"]
    for seed, part in enumerate([*wanted, "train_all", "test_balanced", "challenge_balanced"]):
        asked = {"imageId": ["n"], "question": [part], "answer": ["x"]}
        release(tmp_path / f"remote/{part}_instructions/x-0.parquet", **asked)
        release(tmp_path / f"remote/{part}_images/x-0.parquet", id=["n"], image=[noise_image(seed)])
    source = Gqa(root="hf:o/n", split="official")
    assert [q.text for side in ("test", "train") for q in source.questions(side)] == wanted
    assert sorted({name.rpartition("_")[0] for name in hub()}) == wanted
    assert [q.text for q in Gqa(root="hf:o/n", subset="train_all").questions()] == ["train_all"]
