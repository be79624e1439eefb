"""A dry run refuses what the real run refuses at its start, in the same words."""

import pytest

from tests.pruning.small_run import trained
from tests.training.small import on_disk

QUICK = "dataset=synthetic replicates=0"
ATTACK = "task=attack attack=reidentify {data}"
MISTAKES = [
    (ATTACK + " backbone=timm backbone.name={resnet} attack.layer=layer9", "layer9 is not known"),
    (
        "-m " + ATTACK + " backbone=timm backbone.name={resnet} attack.layer=layer1,layer9",
        "layer9 is not known",
    ),
    (ATTACK + " backbone.name=/no/model", "does not exist"),
    (ATTACK + " backbone.name={dinov2}", "not siglip"),
    (ATTACK + " backbone=dinov2 backbone.name={dinov2} codec=pca public_images=/no/folder", "/no/folder"),
    ("task=extract backbone=dinov2 backbone.name={dinov2} task.layer=layer9", "layer9 is not known"),
    ("task=extract {vlm} {data} vlm=smolvlm", "is a llava model"),
    ("task=finetune {vlm} {data} task.resume={dinov2}", "holds no checkpoint"),
    ("task=frontier {vlm} {data} pruning.checkpoint={pruner}", "has other weights"),
    (QUICK + " mechanism=skipped_layer mechanism.layer=9", "does not exist"),
    (QUICK + " scale=[1,2]", "give one for each"),
    (QUICK + " mechanism=none task.noise_to_feature=1", "needs a built-in mechanism"),
]


def assert_both_refuse(bodhi, words, cause, **options):
    for result in (bodhi(*words, "dry_run=true", **options), bodhi(*words, **options)):
        assert result.status == 2 and cause in " ".join(result.output.split()), result.output


@pytest.mark.parametrize(("command", "cause"), MISTAKES)
def test_a_mistake_in_the_settings(bodhi, model_folder, tmp_path_factory, command, cause):
    small = on_disk(tmp_path_factory)
    parts = {"vlm": " ".join(small[:3]), "data": " ".join(small[-2:]), "pruner": trained(tmp_path_factory)[0]}
    words = command.format(**parts, resnet=model_folder("resnet"), dinov2=model_folder("dinov2")).split()
    assert_both_refuse(bodhi, words, cause)


@pytest.mark.parametrize("flags", [[], ["-m"]], ids=["run", "sweep"])
def test_a_folder_or_a_store_that_cannot_be_used(bodhi, tmp_path, flags):
    (tmp_path / "report.html").write_text("mine")
    assert_both_refuse(bodhi, [*flags, *QUICK.split()], "did not write", folder=tmp_path)
    store = bodhi.store
    store.client.delete_experiment(store.experiment)
    assert_both_refuse(bodhi, [*flags, *QUICK.split()], "was deleted")


def test_it_adds_nothing_to_the_store(bodhi):
    before = (bodhi.workdir / "mlflow.db").read_bytes()
    assert bodhi(*QUICK.split(), "dry_run=true").status == 0
    assert (bodhi.workdir / "mlflow.db").read_bytes() == before
