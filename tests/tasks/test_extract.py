import pytest
import torch

from bodhi_exp.backbones.base import Pretrained
from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.sample import Sample
from bodhi_exp.vlm.base import Vlm
from tests.training.small import on_disk


def refuse(*_):
    raise AssertionError("an image was encoded again")


def test_shards_fill_the_cache_for_a_later_run_of_a_vlm(bodhi, tmp_path_factory, monkeypatch):
    options = [*on_disk(tmp_path_factory), "plant=code", "redaction=annotations"]
    sweep = bodhi("-m", "task=extract", *options, "task.shards=3", "task.shard=range(3)", "task.batch_size=3")
    assert sweep.status == 0, sweep.output
    again = bodhi("task=extract", *options).metrics
    assert (again["images"], again["encoded"]) == (12, 0)
    assert bodhi("task=extract", *options[:-1]).metrics["encoded"] == 12
    monkeypatch.setattr(Vlm, "_encode_all", refuse)
    assert bodhi("task=prune", *options, "task.timed_questions=0").status == 0


def test_a_backbones_features_serve_the_audit_and_an_attack(run_task, model_folder, monkeypatch):
    options = [
        f"backbone.name={model_folder('siglip')}",
        "backbone=siglip",
        "dataset=sample",
        "dataset.limit=4",
    ]
    for layer in ([], ["task.layer=last"]):
        assert run_task("task=extract", *options, *layer).metrics["encoded"] == 4
    monkeypatch.setattr(Pretrained, "encode", refuse)
    assert run_task(*options, "replicates=19").status == 0
    encoder = BackboneLayer(Siglip(name=str(model_folder("siglip"))), None, torch.device("cpu"))
    for photo in Sample(limit=4).photos():
        assert len(encoder.encoded(Picture.of(photo), Cache(run_task.workdir / "cache")).tokens)


def test_a_set_that_cannot_fit_is_refused_after_one_batch(run_task, tmp_path_factory):
    run = run_task("task=extract", *on_disk(tmp_path_factory), "task.batch_size=2", "cache_limit_gb=0.0001")
    assert run.status == 2 and "raise cache_limit_gb" in run.output
    assert len(list((run_task.workdir / "cache" / "visual_tokens").iterdir())) == 2


@pytest.mark.parametrize(
    ("given", "status", "said"),
    [
        (["task.shards=2", "task.shard=2"], 2, "give 0 to 1"),
        (["vlm=smolvlm", "backbone=dinov2"], 0, "a vlm is encoded in its place"),
        (["plant=code"], 0, "the audit has no such setting"),
    ],
)
def test_mistakes_and_idle_settings_are_named(bodhi, given, status, said):
    run = bodhi("task=extract", *given, "dry_run=true")
    assert run.status == status and said in run.output
