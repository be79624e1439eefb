"""What the command does with a VQA data set before any model runs."""

import pytest

from bodhi_exp.app.tracking.store import Store
from bodhi_exp.core.errors import InputError
from tests.vlm.tiny import noise_image, tiny_folder


@pytest.fixture
def dry_run(bodhi, tmp_path, tmp_path_factory):
    rows = ["image,Frage,answer,split"]
    for seed in range(12):
        noise_image(seed).save(tmp_path / f"{seed}.png")
        rows.append(f"{seed}.png,{'Why? ' * (20 if seed == 11 else 1)},x,{'train' if seed < 8 else 'test'}")
    (table := tmp_path / "t.csv").write_text("\n".join(rows))
    model = ["vlm=llava", f"vlm.name={tiny_folder(tmp_path_factory, 'deep')}", "vlm.instruction=''"]
    data = ["dataset=vqa_table", f"dataset.root={table}", "dataset.columns.question=Frage"]
    return lambda *words: bodhi(*words, *model, *data, "dry_run=true")


@pytest.mark.parametrize("task", [["task=prune"], ["task=finetune"], ["task=attack", "attack=text"]])
def test_a_dry_run_refuses_a_question_that_is_too_long(dry_run, task):
    result = dry_run(*task, "dataset.split=all", "vlm.max_question_tokens=60")
    assert result.status == 2 and "Question 12, 'Why?" in result.output


def test_the_papers_preset_takes_the_official_parts_and_fills_the_cache(dry_run, bodhi):
    metrics = dry_run("experiment=finetune_paper", "paradigm.clients=2", "paradigm.cut=2").metrics
    assert (metrics["training_questions"], metrics["questions"]) == (8, 4)
    assert {path.parent.name for path in bodhi.workdir.glob("cache/*/*.safetensors")} == {
        "questions",
        "image_digests",
    }


def test_databricks_is_not_contacted_without_a_path_for_the_experiment(tmp_path, monkeypatch):
    monkeypatch.setattr("mlflow.MlflowClient", lambda uri: pytest.fail("a client was made"))
    with pytest.raises(InputError, match="MLFLOW_EXPERIMENT_NAME=/Users/"):
        Store("databricks://profile", tmp_path)
