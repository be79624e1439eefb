import json
import shutil

import pandas as pd
import peft
import pytest

from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.vlm.llava import Llava
from tests.training.small import on_disk

TUNING = ["schedule.rounds=1", "schedule.steps=12", "schedule.learning_rate=0.003", "lora.rank=4"]


@pytest.fixture
def small(tmp_path_factory):
    return on_disk(tmp_path_factory, 24)


def test_train_dtp_prune_finetune_and_attack_each_use_the_last_ones_output(run_task, small, pruner_options):
    made = run_task(
        "task=train_dtp", *small, *pruner_options("task"), "task.epochs=2", "task.oracle_questions=4"
    )
    dtp = [*small, "pruning=dtp", f"pruning.checkpoint='{made.metrics['checkpoint']}'"]
    pruned = run_task("task=prune", *dtp, "task.timed_questions=0", "task.examples=0").metrics
    tuned = run_task(
        "task=finetune", *dtp, *TUNING, "paradigm=split", "task.channel=in_process", "task.record=true"
    )
    assert tuned.metrics["accuracy_before"] == pruned["accuracy"] and tuned.metrics["tokens"] < 40
    assert pd.read_csv(tuned.folder / "questions.csv")["tokens"].mean() == pytest.approx(pruned["tokens"])

    for values in tuned.folder.glob("recording/client-*/*/*.safetensors"):
        values.unlink()  # no attack may need what the clients kept
    replayed = run_task(
        "task=attack", "attack=fora", "attack.side=32", "attack.steps=5", *dtp, f"recording='{tuned.folder}'"
    ).metrics
    assert replayed["conclusion"] == "leaks" and replayed["works_undefended"] is None
    assert replayed["images"] == len(
        {
            row[0]
            for file in tuned.folder.glob("recording/c*/*/*.json")
            for row in json.loads(file.read_text())
        }
    )
    live = ["task=attack", "attack=inversion", "attack.side=32", "paradigm=split", *small]
    model = Llava(name=small[1].partition("=")[2], dtype="float32")
    peft.PeftModel.from_pretrained(model.model, tuned.metrics["adapter"]).merge_and_unload().save_pretrained(
        merged := tuned.folder / "merged"
    )
    model.processor.save_pretrained(merged)
    ours, by_peft, untuned = (
        run_task(*live, *more).metrics["psnr"]
        for more in ([f"adapter='{tuned.metrics['adapter']}'"], [f"vlm.name='{merged}'"], [])
    )
    assert abs(ours - by_peft) < abs(ours - untuned) / 20
    members = run_task("task=attack", "attack=membership", *dtp, f"adapter='{tuned.folder}'")
    assert (
        members.metrics["questions"] == 2 * tuned.metrics["questions"]
        and members.metrics["works_undefended"] is None
    )

    refused = run_task("task=attack", *small, f"recording='{tuned.folder}'")
    assert refused.status == 2 and "pruning=Dtp (now KeepAll)" in refused.output
    shutil.copy(tuned.folder / "members.json", tuned.folder / "adapter/adapter_model.safetensors")
    assert "damaged" in run_task("task=attack", *small, f"adapter='{tuned.folder}'").output


def test_a_defence_is_credited_only_if_the_attack_works_without_it(run_task, small, monkeypatch):
    options = ["task=attack", "attack=inversion", "attack.side=32", *small, "mechanism=gaussian", "scale=100"]
    stopped = run_task(*options)
    assert stopped.metrics["conclusion"] == "not detected" and stopped.metrics["works_undefended"] == 1
    report, shared = ((stopped.folder / name).read_text() for name in ("report.html", "summary.html"))
    assert "Threat model" in shared and "data:image/jpeg" in report and "data:image/jpeg" not in shared
    monkeypatch.setattr(
        Inversion, "guess", lambda self, view: [self.pixels(view.public).mean(dim=0)] * len(view.intercepted)
    )
    failed = run_task(*options, "seed=1")
    assert failed.metrics["conclusion"] == "no conclusion" and "no defence is credited" in failed.output


def test_inversion_takes_a_layer_of_a_backbone(run_task, small, model_folder):
    options = [
        "task=attack",
        "attack=inversion",
        "attack.side=32",
        *small[-2:],
        f"backbone.name={model_folder('siglip')}",
    ]
    result = run_task(*options, "attack.layer=middle")
    assert result.metrics["works"] == 1
    assert "choose from" in run_task(*options, "attack.layer=top").output
    assert Inversion.threat in (result.folder / "report.html").read_text().replace("&#39;", "'")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["attack=fsha", "paradigm=federated"], "no gradient comes back"),
        (["attack=fora", "paradigm=centralized"], "needs a cut"),
        (["attack=idlg", "paradigm=split"], "only a federated server"),
        (["attack=reidentify", "paradigm=federated"], "sends adapters and no features"),
        (["attack=attribute"], "two values or more"),
        (["attack=inversion", "attack.layer=middle", "adapter=."], "has no adapter"),
        (["dataset.limit=3"], "give 4 or more"),
        (["adapter=."], "lacks adapter_config.json"),
        (["recording=."], "holds no recording"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(run_task, small, monkeypatch, options, said):
    monkeypatch.setattr("bodhi_exp.vlm.loading.load_weights", None)
    result = run_task("task=attack", *small, *options)
    assert result.status == 2 and said in result.output


OWN_DEFENCE = """
from dataclasses import dataclass
import torch
from bodhi_exp.pruning.base import AtRatio, Selection

@dataclass(frozen=True, kw_only=True)
class TopRows(AtRatio):
    def select(self, view):
        return Selection(torch.arange(self.count(view)))
"""


def test_the_frontier_takes_a_defence_from_outside(run_task, small, pruner_options, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "")
    (tmp_path / "defence").mkdir()
    (tmp_path / "own_defence.py").write_text(OWN_DEFENCE)
    (tmp_path / "defence/top.yaml").write_text(
        "_target_: bodhi_exp.attacks.defences.Defence\npruning: {_target_: own_defence.TopRows}\nkeep: [0.5]\n"
        "noise: [1]\nmechanism: {_target_: bodhi_exp.mechanisms.faults.WrongScale}\n"
    )
    fewer = [f"task.defences.{name}=null" for name in ("random", "fixed", "divprune", "dtp", "dtp_noise")]
    fewer += [
        "task.defences.dtp_blanked.keep=[0.25]",
        "task.defences.noise.noise=[0.1,300]",
        "+task.attacks.inversion.side=32",
    ]
    own = ["--config-dir", tmp_path, "+defence@task.defences.top=top"]
    result = run_task("experiment=frontier", *small, *pruner_options("pruning"), *fewer, *own)
    assert result.metrics["settings"] == 5 and result.metrics["questions_on_pruner_images"] == 0
    assert (
        "task.attacks.attribute is left out" in result.output and (result.folder / "frontier.png").is_file()
    )
    table = pd.read_csv(result.folder / "frontier.csv").set_index("defence")
    assert table["tokens"].round().to_dict() == {"none": 64, "dtp_blanked": 16, "noise": 64, "top": 32}
    assert table["verdict"].to_dict() == {
        "none": "no noise",
        "dtp_blanked": "no noise",
        "noise": "consistent",
        "top": "under_noised",
    }
    assert table.loc["top", "bytes"] == 32 * 32 * 4 + 8
    faint, heavy = table.loc["noise", "reidentify_top1"]
    assert faint > 0.5 > 0.2 > heavy
