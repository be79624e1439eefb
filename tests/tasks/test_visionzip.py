"""VisionZip's class token on its way through the client, the training and the attacks."""

import json

import pandas as pd
import pytest
import torch

from bodhi_exp.attacks.messages.received import read
from bodhi_exp.attacks.secrets.asking import filled_in, with_holes
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.pruning.peers import VisionZip
from tests.training.small import on_disk, questions
from tests.vlm.tiny import tiny_vlm

BYTES = 26 * 32 * 4 + 8
TUNING = [
    "task=finetune", "task.channel=in_process", "paradigm=split", "paradigm.clients=1", "schedule.rounds=1",
    "schedule.steps=1", "lora.rank=2", "task.round_questions=0", "task.record=true",
]  # fmt: skip


@pytest.mark.parametrize("cut", [0, 1])
@pytest.mark.parametrize("keep_positions", [True, False])
@torch.no_grad()
def test_a_server_gets_the_class_token_and_only_true_cells(tmp_path_factory, cut, keep_positions):
    vlm = tiny_vlm(tmp_path_factory, "deep")
    pipeline = VlmPipeline(vlm, VisionZip(adapted=None, keep_positions=keep_positions), cut=cut)
    sent = pipeline.send([Request.of(questions(1)[0])])
    seen, pruned = read(pipeline, sent), sent.visuals[0].pruned
    assert len(seen.values) == 26 and pruned.mask.sum() == 25
    if not keep_positions:
        assert seen.cells is None
        return
    assert seen.cells.tolist() == [-1, *pruned.mask.nonzero()[:, 0].tolist()]
    assert with_holes(seen).positions.equal(pruned.prompt.visual.positions)
    assert filled_in(seen).tokens[seen.cells + 1].equal(seen.values)


def test_it_counts_in_the_bytes_and_in_the_peers_budget(run_task, tmp_path_factory):
    peer = ["+pruning@task.peers.visionzip=visionzip", "task.peers.visionzip.adapted=true"]
    result = run_task("task=prune", *on_disk(tmp_path_factory), "pruning=visionzip", *peer, "task.examples=1")
    rows = pd.read_csv(result.folder / "comparison.csv")[:3]
    assert rows["policy"].tolist() == ["visionzip", "random", "visionzip (adapted)"]
    assert rows["tokens"].tolist() == [26] * 3 and result.metrics["bytes"] == BYTES


def test_a_run_is_resumed_and_replayed_only_under_its_own_rule(run_task, tmp_path_factory):
    options = [*on_disk(tmp_path_factory), "pruning=visionzip"]
    tuned = run_task(*TUNING, *options)
    assert tuned.metrics["tokens"] == 26
    replay = ["task=attack", *options, f"recording='{tuned.folder}'"]
    assert run_task(*replay).status == 0
    for path in (
        *tuned.folder.glob("checkpoint/*/run.json"),
        *tuned.folder.glob("recording/*/recording.json"),
    ):
        manifest = json.loads(path.read_text())
        del manifest["settings"]["pruning.adapted"]  # as the first release wrote it
        path.write_text(json.dumps(manifest))
    for command in (replay, [*TUNING, *options, f"task.resume='{tuned.folder}'"]):
        assert "pruning.adapted=True (now False)" in run_task(*command).output
    assert run_task(*command, "pruning.adapted=true").status == 0
