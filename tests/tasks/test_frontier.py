"""The frontier on planted secrets, and the recommended defence."""

from dataclasses import replace

import pandas as pd
import pytest
import yaml
from omegaconf import OmegaConf

from bodhi_exp import load_results
from bodhi_exp.app.config.sources import CONF
from bodhi_exp.attacks.comparison import Comparison
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import hit_rate
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.reporting.comparison.page import comparison_page
from bodhi_exp.training.paradigms import Split
from tests.training.small import on_disk, questions
from tests.vlm.tiny import tiny_vlm

QUICK = [
    "task.attacks.readout.practice=16", "task.attacks.inversion=null", "schedule.rounds=1", "schedule.steps=2",
    "lora.rank=2", "task.timed_questions=0", "vlm.max_new_tokens=1",
]  # fmt: skip


def test_the_preset_compares_every_kind_of_defence_and_resumes(bodhi, tmp_path_factory, monkeypatch):
    fewer = [
        "dtp",
        "divprune",
        "cdpruner",
        "int2",
        "ocr",
        "recommended",
        "split",
        "split_fastv",
        "split_tuned",
    ]
    command = [
        "experiment=frontier_secrets", *on_disk(tmp_path_factory, 20), *QUICK,
        *(f"task.defences.{name}=null" for name in fewer),
        "task.defences.noise.noise=[8]", "task.defences.bottleneck.codec.steps=2",
        "task.defences.split_withdrawal.paradigm.cut=3", "task.defences.split_withdrawal.pruning.layer=3",
        "task.defences.split_ressfl.regulariser.pretraining_steps=1",
    ]  # fmt: skip
    planned = " ".join(bodhi(*command, "dry_run=true").output.split())
    assert "split_ressfl" in planned and "The attacks are reidentify, readout." in planned
    plotted = []
    monkeypatch.setattr(
        "bodhi_exp.reporting.frontier.comparison_page",
        lambda compared, *more: plotted.append(compared.leaks[0].name) or comparison_page(compared, *more),
    )
    first = bodhi(*command)
    assert plotted == ["readout"]  # the planted code, though re-identification is listed first
    assert (first.metrics["images"], first.metrics["questions"], first.metrics["tuning_questions"]) == (
        10,
        20,
        20,
    )
    table = pd.read_csv(first.folder / "frontier.csv").set_index("defence")
    loaded = load_results(first.folder).set_index("defence")
    pd.testing.assert_frame_equal(loaded[["accuracy", "bytes"]], table[["accuracy", "bytes"]])
    assert list(table.index[table["tuned"]]) == ["bottleneck", "split_nopeek", "split_ressfl"]
    assert table["tokens"][["none", "random", "split_pyramiddrop", "split_withdrawal"]].tolist() == [
        64,
        26,
        32,
        0,
    ]
    assert table["bytes"]["bottleneck"] == 64 * 16 * 4
    assert table["reidentify_top1_ceiling"].dropna().to_dict() == {
        "bottleneck": pytest.approx(0.888, abs=1e-3)
    }
    assert table["reidentify_conclusion"]["split_withdrawal"] != "not detected"
    change = table["reidentify_top1"] - table["reidentify_top1"]["none"]
    assert table["reidentify_top1_change"][1:].tolist() == pytest.approx(change[1:].tolist())

    run, attacked = Reidentify.run, []
    monkeypatch.setattr(Reidentify, "run", lambda self, one: attacked.append(one.pipeline) or run(self, one))
    second = bodhi(*command, "task.defences.random.keep=[0.4,0.5]")
    assert [pipeline.policy.label for pipeline in attacked] == ["none", "random"]
    again = pd.read_csv(second.folder / "frontier.csv").set_index("defence")
    assert again.drop(index="random", columns="unbeaten").equals(
        table.drop(index="random", columns="unbeaten")
    )


@pytest.mark.parametrize("task", ["prune", "attack", "finetune"])
def test_the_recommended_defence_is_the_frontiers_row_in_every_task(compose, task):
    own = compose(["experiment=recommended", f"task={task}"])
    row = compose(["experiment=frontier_secrets"]).task.defences.recommended
    assert own.task._target_.endswith(task)
    assert all(own[part] == row[part] for part in ("redaction", "pruning", "codec"))


def test_the_leaderboard_has_every_built_in_defence(compose):
    listed = yaml.safe_dump(OmegaConf.to_container(compose(["experiment=leaderboard"]).task.defences))
    for group in ("pruning", "redaction", "codec", "regulariser"):
        for path in (CONF / group).glob("*.yaml"):
            option = yaml.safe_load(path.read_text()) or {}
            if path.stem != "none" and "_target_" in option:
                assert f"_target_: {option['_target_']}\n" in listed, path


def test_a_detector_and_selective_noise_from_the_command_line(run_task, tmp_path_factory, model_folder):
    detector = [
        "redaction=detector",
        f"redaction.model.name={model_folder('detr')}",
        "redaction.concepts=[car]",
    ]
    noise = ["plant=code", "mechanism=gaussian", "noise_regions=annotations"]
    options = [*on_disk(tmp_path_factory), *detector, "redaction.threshold=0.01", *noise]
    pruned = run_task(
        "task=prune", *options, "task.denoise=true", "task.timed_questions=1", "task.examples=1"
    )
    assert pruned.metrics["redacted_share"] > 0 and pruned.metrics["redaction_ms"] > 0
    short = [
        "paradigm=split",
        "paradigm.clients=1",
        "schedule.rounds=1",
        "schedule.steps=1",
        "task.round_questions=0",
    ]
    tuned = run_task(
        "task=finetune", *options, *short, "task.channel=in_process", "task.record=true", "regulariser=nopeek"
    )
    assert 0 < tuned.metrics["regulariser_value"] <= 1
    replay = ["task=attack", *options, f"recording='{tuned.folder}'", "attack.regions=false"]
    assert "redaction.margin=0.03 (now 0.1)" in run_task(*replay, "redaction.margin=0.1").output


def test_an_attack_that_fails_at_a_cut_with_no_defence_credits_nothing_there(
    tmp_path_factory, tmp_path, monkeypatch
):
    plain, run = (
        Scenario(VlmPipeline(tiny_vlm(tmp_path_factory, "coarse")), questions(24), tmp_path),
        Reidentify.run,
    )

    def blind_at_a_cut(self, scenario):
        result = run(self, scenario)
        return (
            replace(result, scores=[hit_rate("top1", [False] * 24, 1 / 24)])
            if scenario.pipeline.cut
            else result
        )

    monkeypatch.setattr(Reidentify, "run", blind_at_a_cut)
    comparison = Comparison(plain, {"found": Reidentify(regions=False)}, Evaluator(plain.questions), None, 0)
    split, control = Split(clients=1), comparison.control()
    row = comparison.row(comparison.scenario_of(split.client(plain.pipeline), paradigm=split), None, control)
    assert control.row["found_conclusion"] == "leaks"
    assert row["found_conclusion"] == "no conclusion" and "at this cut" in row["found_doubt"]
