import json
import math
from dataclasses import replace

import pytest

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.vqa.sample import VqaSample
from bodhi_exp.data.vqa.table import VqaTable
from bodhi_exp.pruning.baselines import KeepAll, Random, Uniform
from bodhi_exp.pruning.checkpoint import Checkpoint
from bodhi_exp.pruning.dtp import Dtp
from bodhi_exp.pruning.peers import DivPrune, VisionZip
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.reporting.page import Table, render_page
from bodhi_exp.tasks.prune import prune
from tests.pruning.small_run import context, picture, trained
from tests.vlm.tiny import tiny_vlm

QUICK = {"timed_questions": 0, "examples": 0}


def pruned(context, vlm, dataset, pruning, **options):
    return prune(vlm=vlm, dataset=dataset, pruning=pruning, **options).run(context)


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return tiny_vlm(tmp_path_factory, max_new_tokens=2)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, vlm):
    checkpoint, questions = trained(tmp_path_factory)
    options = {
        "peers": {"divprune": DivPrune(), "visionzip": VisionZip(adapted=True)},
        "budgets": [0.25],
        "sensitive_images": 3,
        "off_topic": True,
    }
    return pruned(
        context(tmp_path_factory.mktemp("run")),
        vlm,
        questions,
        Dtp(checkpoint=checkpoint, budget=0.5),
        **options,
    )


def table(outcome, name):
    return next(
        block.frame for block in outcome.page.blocks if isinstance(block, Table) and block.name == name
    )


def test_peers_get_the_policys_token_count(outcome):
    rows = table(outcome, "comparison")
    count = round(outcome.metrics["tokens"])
    assert rows["tokens"].round().tolist()[1:] == [count] * 4 + [16] * 5 + [64, 0, 0]
    assert rows["policy"].tolist()[:4] == ["dtp", "random", "divprune", "visionzip (adapted)"]
    assert outcome.metrics["kept_fraction"] == pytest.approx(table(outcome, "records")["tokens"].mean() / 64)


def test_the_probes_and_the_costs_are_reported(outcome):
    metrics = outcome.metrics
    assert metrics["sensitivity_exclusion_ratio"] > 1 and math.isnan(metrics["annotated_kept_fraction"])
    assert len(table(outcome, "off_topic_records")) == 2 * 3 * 10
    assert metrics["questions_on_training_images"] == 0
    assert {"question_encoder_ms", "sensitivity_encoder_ms", "selection_ms", "accuracy_sensitive"} <= set(
        metrics
    )


def test_questions_stay_text_and_stay_out_of_the_summary(outcome):
    report, shared = (render_page(outcome.page, private=private) for private in (True, False))
    assert "Is it &lt;b&gt;red" in report and "<b>red" not in report
    assert not any(secret in shared for secret in ("Is it", ".png", "image/jpeg"))


def test_the_tested_policy_is_not_said_to_be_in_its_peers_rows(outcome):
    assert "row includes that" not in render_page(outcome.page, private=False)


def test_accuracy_is_that_of_the_models_own_answers(vlm, tmp_path):
    """Answers that the pruned model gives one at a time are right; the last of four is made wrong."""
    pruner, rows = Pruner(Uniform(), vlm), []
    for seed in range(40):
        picture(seed).save(tmp_path / f"{seed}.png")
        if len(rows) < 4 and any(map(str.isalnum, answer := pruner.answer(picture(seed), "Why?"))):
            rows.append(
                {"image": f"{seed}.png", "question": "Why?", "answer": answer + "wrong" * (len(rows) == 3)}
            )
    (tmp_path / "t.json").write_text(json.dumps(rows))
    questions = VqaTable(root=str(tmp_path / "t.json"), split="all")
    cold, warm = (
        pruned(context(tmp_path), vlm, questions, Uniform(), batch_size=size, **QUICK) for size in (3, 1)
    )
    assert (cold.metrics["accuracy"], cold.metrics["bytes"]) == (0.75, 26 * 32 * 4 + 8)
    assert table(cold, "records").equals(table(warm, "records"))


def test_annotated_tokens_are_counted_from_the_masks(vlm, tmp_path):
    questions = VqaSample(limit=2)
    result = pruned(context(tmp_path), vlm, questions, Random(), **QUICK)
    sent = total = 0
    for question, kept in zip(questions.questions(), table(result, "records")["kept"], strict=True):
        person = question.photo.mask(["person"]).reshape(8, 64, 8, 64).mean(axis=(1, 3)).ravel() >= 0.5
        sent, total = sent + person[list(map(int, kept.split()))].sum(), total + person.sum()
    assert result.metrics["annotated_kept_fraction"] == pytest.approx(sent / total)
    assert math.isnan(result.metrics["sensitivity_exclusion_ratio"])


def test_questions_on_training_images_are_flagged(tmp_path_factory, vlm, tmp_path):
    folder, questions = trained(tmp_path_factory)
    loaded = Checkpoint.load(folder)
    replace(
        loaded, members=loaded.members[:1], description=loaded.description.model_copy(update={"folds": 1})
    ).save(tmp_path)
    result = pruned(
        context(tmp_path), vlm, replace(questions, limit=1), Dtp(checkpoint=str(tmp_path)), **QUICK
    )
    assert result.metrics["questions_on_training_images"] == 2
    assert any("trained on" in sentence for sentence in result.page.lead)


def test_bad_options_are_refused_together(vlm, tmp_path):
    with pytest.raises(InputError, match=r"(?s)budgets=\[40\].*examples=-1"):
        pruned(context(tmp_path), vlm, VqaSample(), KeepAll(), budgets=[40], examples=-1)
    with pytest.raises(InputError, match=r"task\.sensitivity_checkpoint"):
        pruned(context(tmp_path), vlm, VqaSample(), KeepAll(), sensitive_images=5)
