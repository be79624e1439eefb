from pathlib import Path

import pytest
import torch

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.vqa.content import fold_of, pixel_digest
from bodhi_exp.pruning.checkpoint import Checkpoint
from bodhi_exp.pruning.training import trainer as training
from bodhi_exp.vlm.base import Vlm
from tests.pruning.small_run import context, make_data, picture, train, trained


def weights(folder):
    return (Path(folder) / "model.safetensors").read_bytes()


def forbid(monkeypatch, *targets):
    def fail(*_, **__):
        raise AssertionError("this work should have been skipped")

    for owner, name in targets:
        monkeypatch.setattr(owner, name, fail)


def test_a_stopped_run_resumes_to_the_same_checkpoint(tmp_path_factory, tmp_path, monkeypatch):
    data, distil, calls = make_data(tmp_path), training.distil, []

    def stop_at_the_second(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return distil(*arguments)

    stop_at_the_second.__module__ = distil.__module__
    monkeypatch.setattr(training, "distil", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path_factory, context(tmp_path), data, folds=2)
    assert not (tmp_path / "checkpoint").exists()

    expected = weights(trained(tmp_path_factory)[0])
    before = len(calls)
    forbid(monkeypatch, (Vlm, "encode"), (Vlm, "generate"), (Vlm, "batch"))
    outcome = train(tmp_path_factory, context(tmp_path), data, folds=2)
    assert weights(outcome.metrics["checkpoint"]) == expected
    assert len(calls) - before == 2
    assert {"head_loss", "mask_loss", "ratio_loss"} <= set(outcome.series)


def test_no_stage_of_a_fold_learns_from_its_own_images(tmp_path_factory, tmp_path):
    """Training without those images at all must give that fold's network, weight for weight."""
    others = [seed for seed in range(10) if fold_of(pixel_digest(picture(seed)), 2) != 0]
    alone = Checkpoint.load(
        train(tmp_path_factory, context(tmp_path), make_data(tmp_path, others)).metrics["checkpoint"]
    )
    fold = Checkpoint.load(trained(tmp_path_factory)[0]).members[1]
    torch.testing.assert_close(
        fold.network.state_dict(), alone.members[0].network.state_dict(), atol=1e-4, rtol=1e-3
    )


def test_smolvlm_trains_with_the_gradient_teacher(tmp_path_factory, tmp_path):
    outcome = train(
        tmp_path_factory,
        context(tmp_path),
        make_data(tmp_path, range(3)),
        "smolvlm",
        teacher="gradient",
        max_questions=5,
    )
    checkpoint = Checkpoint.load(tmp_path)
    assert (outcome.metrics["questions"], checkpoint.description.vlm_type) == (5, "idefics3")
    assert checkpoint.has_seen(pixel_digest(picture(0))) and not checkpoint.has_seen(pixel_digest(picture(3)))


def test_faults_and_dry_runs_load_no_model(tmp_path_factory, tmp_path, monkeypatch):
    forbid(monkeypatch, (Vlm, "encode"))
    data = make_data(tmp_path, [1, 3])
    with pytest.raises(InputError, match=r"(?s)folds=0.*oracle_ratios"):
        train(tmp_path_factory, context(tmp_path), data, folds=0, oracle_ratios=[70])
    with pytest.raises(InputError, match="Every labelled image is sensitive"):
        train(tmp_path_factory, context(tmp_path), data)
    metrics = train(tmp_path_factory, context(tmp_path), make_data(tmp_path), dry=True).metrics
    assert metrics["questions"] == 20 and "checkpoint" not in metrics
