import json

import pytest

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.vqa.coco_vqa import OkVqa, Vqav2
from bodhi_exp.data.vqa.gqa import Gqa
from bodhi_exp.data.vqa.medical import PathVqa, Slake, VqaRad
from bodhi_exp.data.vqa.sample import VqaSample
from bodhi_exp.data.vqa.templated import CocoQuestions
from tests.vlm.tiny import noise_image, real_data

TEN = [{"answer": "red", "answer_id": number} for number in range(10)]


def write(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def release(path, **columns):
    """Write a Parquet file as the Hub's own library does."""
    import datasets

    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict(columns).to_parquet(path, batch_size=2)


def facts(source):
    return [(q.text, q.answers, q.score) for q in source.questions()]


@pytest.mark.parametrize(("kind", "prefix"), [(Vqav2, "v2_"), (OkVqa, "")])
def test_coco_questions_are_joined_to_answers_and_masks_by_id(tmp_path, save_image, kind, prefix):
    for image_id in (10, 200):
        save_image(f"val2014/COCO_val2014_{image_id:012}.jpg", image_id)
    asked = [{"image_id": i, "question_id": 1000 * i, "question": f"Q{i}?"} for i in (10, 200)]
    answered = [
        {"image_id": 200, "question_id": 200000, "answers": TEN[:5]},
        {"image_id": 10, "question_id": 10000, "answers": TEN},
    ]
    write(tmp_path / f"{prefix}OpenEnded_mscoco_val2014_questions.json", {"questions": asked})
    write(tmp_path / f"{prefix}mscoco_val2014_annotations.json", {"annotations": answered})
    coco = {
        "images": [{"id": 200, "file_name": "000000000200.jpg", "width": 12, "height": 8}],
        "categories": [{"id": 1, "name": "person"}],
        "annotations": [{"image_id": 200, "category_id": 1, "bbox": [0, 0, 3, 2]}],
    }
    write(tmp_path / "coco/annotations/instances_train2017.json", coco)
    source = kind(root=str(tmp_path), masks=str(tmp_path / "coco"))
    assert facts(source) == [("Q10?", ("red",) * 10, "soft"), ("Q200?", ("red",) * 5, "soft")]
    unmasked, masked = (question.photo.mask(["person"]) for question in source.questions())
    assert unmasked is None and masked.sum() == 6

    write(tmp_path / f"{prefix}mscoco_val2014_annotations.json", {"annotations": answered[:1]})
    with pytest.raises(InputError, match="no answers to question 10000"):
        kind(root=str(tmp_path)).questions()


@pytest.mark.parametrize(("kind", "answers"), [(Vqav2, TEN), (OkVqa, ["red"] * 10)])
def test_coco_releases_skip_the_unanswered_test_set(tmp_path, kind, answers):
    images = [noise_image(seed) for seed in (0, 1, 0)]
    release(
        tmp_path / "data/validation-00000-of-00001.parquet",
        image=images,
        question=["A?", "B?", "C?"],
        answers=[answers] * 3,
    )
    release(tmp_path / "data/test-00000-of-00001.parquet", image=images[:1], question=["D?"], answers=[None])
    source = kind(root=str(tmp_path))
    assert facts(source) == [(text, ("red",) * 10, "soft") for text in ("A?", "C?", "B?")]
    assert [q.photo.load().tobytes() for q in source.questions()] == [images[i].tobytes() for i in (0, 2, 1)]


def test_gqa_in_both_forms(tmp_path, save_image):
    record = {"imageId": "n7", "question": "Who?", "answer": "man", "types": {"structural": "query"}}
    save_image("official/images/n7.jpg", 0)
    for subset in ("balanced", "all"):
        write(tmp_path / f"official/testdev_{subset}_questions.json", {"01": record})
    release(
        tmp_path / "hub/testdev_balanced_instructions/testdev-0.parquet",
        id=["01"],
        **{k: [v] for k, v in record.items()},
    )
    release(
        tmp_path / "hub/testdev_balanced_images/testdev-0.parquet",
        id=["n6", "n7"],
        image=[noise_image(6), noise_image(7)],
    )
    for form in ("official", "hub"):
        (question,) = Gqa(root=str(tmp_path / form)).questions()
        assert (question.id, question.answers, question.score, question.kind) == (
            "01",
            ("man",),
            "exact",
            "query",
        )
    assert question.photo.load().tobytes() == noise_image(7).tobytes()


def test_vqa_rad_is_normalised_and_reports_its_overlap(tmp_path, save_image):
    save_image("VQA_RAD Image Folder/a.jpg", 0)
    fields = ["answer", "answer_type", "phrase_type", "image_organ"]
    rows = [
        ("Yes", "CLOSED ", "para", "HEAD"),
        (4, "OPEN", "freeform", "NULL"),
        ("NULL", "OPEN", "para", "ABD"),
        ("yes", "NULL", "test_para", "HEAD"),
    ]
    records = [
        {"qid": 0, "image_name": "a.jpg", "question": "Q?", **dict(zip(fields, row, strict=True))}
        for row in rows
    ]
    write(tmp_path / "VQA_RAD Dataset Public.json", records)
    source = VqaRad(root=str(tmp_path))
    assert facts(source) == [("Q?", ("yes",), "exact"), ("Q?", ("4",), "recall"), ("Q?", ("yes",), "exact")]
    assert [q.attributes for q in source.questions()[:2]] == [{"organ": "head"}, {}]
    assert source.counts()["questions_without_answer"] == 1
    official = VqaRad(root=str(tmp_path), subset="test")
    assert (len(official.questions("train")), official.counts()["images_in_other_subsets"]) == (1, 1)


def test_slake_keeps_its_english_questions(tmp_path, save_image):
    save_image("imgs/xmlab1/source.jpg", 0)
    record = {
        "img_name": "xmlab1/source.jpg",
        "question": "CT or MRI?",
        "answer": "MRI",
        "answer_type": "CLOSED",
    }
    write(tmp_path / "train.json", [{**record, "q_lang": "en"}, {**record, "q_lang": "zh"}])
    assert facts(Slake(root=str(tmp_path))) == [("CT or MRI?", ("mri",), "exact")]


def test_pathvqa_reads_json_and_never_a_pickle(tmp_path, save_image):
    save_image("images/val/val_1.jpg", 0)
    write(tmp_path / "qas/val/val_qa.pkl", None)
    with pytest.raises(InputError, match="we read no pickle"):
        PathVqa(root=str(tmp_path)).questions()
    write(tmp_path / "qas/val/val_qa.json", [{"image": "val_1", "question": "What?", "answer": "bone"}])
    assert facts(PathVqa(root=str(tmp_path))) == [("What?", ("bone",), "recall")]


@pytest.mark.parametrize("kind", [VqaRad, Slake, PathVqa])
def test_medical_releases_from_the_hub(tmp_path, monkeypatch, kind):
    for subset, answer in (("train", "No"), ("test", "left lung")):
        release(
            tmp_path / f"data/{subset}-00000-of-00001-ab12.parquet",
            image=[noise_image(0)],
            question=["Q?"],
            answer=[answer],
        )
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"owner/name": tmp_path}[name])
    assert facts(kind(root="hf:owner/name")) == [("Q?", ("left lung",), "recall"), ("Q?", ("no",), "exact")]
    assert kind(root="hf:owner/name", subset="test").counts()["images_in_other_subsets"] == 1
    with pytest.raises(InputError, match="choose from test, train"):
        kind(root="hf:owner/name", subset="val").questions()
    with pytest.raises(InputError, match="Cannot get the data set owner/other"):
        kind(root="hf:owner/other").questions()


def test_the_built_in_questions_cover_every_photograph():
    questions = VqaSample().questions("test")
    assert (len(questions), len({q.content for q in questions})) == (18, 8)


def test_the_real_samples_have_their_published_counts():
    vqa = Vqav2(root=str(real_data("vqav2")), masks=str(real_data("coco"))).questions()
    masks = [mask for q in vqa if (mask := q.photo.mask(["person"])) is not None]
    assert (len(vqa), len({q.content for q in vqa}), len(masks), sum(m.any() for m in masks)) == (
        481,
        304,
        104,
        47,
    )
    kinds = [q.kind for q in VqaRad(root=str(real_data("vqa_rad"))).questions()]
    assert (kinds.count("closed"), kinds.count("open")) == (943, 675)


def test_templated_questions_are_true_and_avoid_people():
    questions = CocoQuestions(root=str(real_data("coco"))).questions("test")
    assert len({q.content for q in questions}) == 61
    for question in questions:
        label = question.text.removesuffix(" in the picture?").split(" ", 3)[3]
        present = {region.label for region in question.photo.annotation.regions}
        assert label != "person" and question.answers == ("yes" if label in present else "no",)
