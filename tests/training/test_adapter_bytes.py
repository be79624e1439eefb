"""Adapters that travel rounded, or less often: what is counted, recorded and attacked is what is sent."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from bodhi_exp.attacks.finetuning.updates import FederatedVictim, examples_in
from bodhi_exp.client.codecs import Pca
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.errors import InputError
from bodhi_exp.training.checkpoints import Checkpoints
from bodhi_exp.training.client import Client
from bodhi_exp.training.common import CommonWeights
from bodhi_exp.training.paradigms import Federated, Split
from tests.attacks.test_controls import DATA, staged
from tests.training.small import final_weights, on_disk, small_run, trained

SHORT = {"steps": 2, "batch_size": 1, "accumulation": 1}


def flat(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def change_in(file):
    """Read a recorded message of 4 bits with NumPy alone."""
    parts = load_file(file)
    packed, scales = parts["adapters/values"].numpy(), parts["adapters/scales"].float().numpy()
    codes = np.stack([packed & 15, packed >> 4], axis=2).reshape(len(packed), -1)
    return torch.from_numpy((codes - 7.5) * scales[:, None]).float().flatten()


@given(st.sampled_from([1, 2, 3, 4, 8]), st.lists(st.integers(128, 400), min_size=1, max_size=3))
def test_only_the_change_is_rounded_and_it_takes_so_many_bits(bits, sizes):
    draws = torch.Generator().manual_seed(sum(sizes))
    start = {str(number): torch.randn(size, 2, generator=draws) for number, size in enumerate(sizes)}
    moved = {name: one + 1e-3 * torch.randn(one.shape, generator=draws) for name, one in start.items()}
    message = CommonWeights(start, bits).pack(moved)
    received = CommonWeights(dict(reversed(start.items())), bits).unpack(message)
    assert sum(part.nbytes for part in message.values()) == -(-2 * sum(sizes) // 128) * (16 * bits + 2)
    assert (flat(received) - flat(moved)).norm() < 2.5 / 2**bits * (flat(moved) - flat(start)).norm()


def test_the_recorded_bytes_are_those_counted_and_make_the_adapter(vlm, tmp_path):
    run = trained(vlm, tmp_path, Federated(clients=2, adapter_bits=4), record=True, **SHORT)
    files = sorted(tmp_path.glob("recording/server/round-0002/*"))
    assert run.history()[1]["bytes_up"] == sum(8 + file.stat().st_size for file in files)
    before, after = (flat(run.adapters(number)[""].weights) for number in (1, 2))
    mean = sum(change_in(file) for file in files if "adapters" in file.name)[: len(after)] / 2
    assert (after - before - mean).norm() < 0.12 * mean.norm()  # the way down is rounded too
    assert max(run.history()[1]["bytes_up"], run.history()[1]["bytes_down"]) < 2 * 0.2 * before.nbytes


@pytest.mark.parametrize("paradigm", [Federated(clients=2, exact=True), Split(clients=2)])
def test_all_parties_hold_one_adapter_which_is_close_to_the_unrounded_one(vlm, tmp_path, paradigm):
    options = {"stages": Stages(codec=Pca(trainable=True)), **SHORT}
    whole = trained(vlm, tmp_path / "whole", paradigm, **options).adapters(2)[""]
    rounded = trained(vlm, tmp_path, replace(paradigm, adapter_bits=8), **options).adapters(2)[""]
    weights = rounded.weights | rounded.stages
    for state, _ in (Checkpoints(tmp_path, rank).state(2) for rank in (1, 2)):
        own = state.keys() & weights
        assert own & rounded.stages.keys() and all(torch.equal(state[name], weights[name]) for name in own)
    ours, theirs = (flat({n: w for n, w in one.weights.items() if "_B" in n}) for one in (rounded, whole))
    assert 0 < (ours - theirs).norm() < 0.05 * theirs.norm()


def test_a_longer_interval_is_a_longer_round_that_resumes_in_its_middle(vlm, tmp_path):
    paradigm = Federated(clients=2, average_every=2, adapter_bits=8)
    run = trained(vlm, tmp_path, paradigm, rounds=4, record=True, **SHORT)
    sent = {file.parent.name for file in tmp_path.glob("recording/server/*/*-adapters-*")}
    assert sent == {"round-0002", "round-0004"} and not run.adapters(3)
    longer = trained(vlm, tmp_path / "long", replace(paradigm, average_every=1), **SHORT | {"steps": 4})
    torch.testing.assert_close(expected := final_weights(run), final_weights(longer), rtol=0, atol=1e-7)
    for state in tmp_path.glob("checkpoint/*/state-0004*"):
        state.unlink()
    again = trained(vlm, tmp_path, paradigm, rounds=4, record=True, **SHORT)
    torch.testing.assert_close(final_weights(again), expected, rtol=0, atol=0)


def test_the_span_test_gets_the_update_that_a_real_run_sends(vlm, tmp_path):
    paradigm, data = Federated(clients=1, adapter_bits=4, average_every=2), DATA[:1]
    run = trained(vlm, tmp_path, paradigm, data=data, record=True, **SHORT)
    scenario = replace(staged(vlm, None, paradigm), schedule=run.plan.schedule, lora=run.plan.lora)
    victim, (file,) = (
        FederatedVictim(scenario, "round", 2, []),
        tmp_path.glob("recording/server/*/*-adapters-*"),
    )
    change = flat(victim.send(data)) - flat(victim.start.weights)
    torch.testing.assert_close(change, change_in(file)[: len(change)], rtol=0, atol=1e-7)


def test_an_attacked_update_holds_each_question_once_even_if_its_interval_is_cut_short(vlm, monkeypatch):
    scenario = staged(vlm, None, Federated(clients=1, average_every=3), rounds=5, steps=1, batch_size=2)
    victim, seen, accumulate = FederatedVictim(scenario, "round", 5, DATA[:2]), [], Client.accumulate

    def spied(*given):
        loss, batch = accumulate(*given)
        seen.extend(
            row[visual].sum().item() for row, visual in zip(batch.embeddings, batch.is_visual, strict=True)
        )
        return loss, batch

    monkeypatch.setattr(Client, "accumulate", spied)
    assert examples_in("round", scenario, 5) == 4
    for _ in range(3):
        seen.clear()
        victim.send(DATA[:4])
        assert len(set(seen)) == 4


def test_a_checkpoint_from_before_these_settings_is_not_resumed_with_them(vlm, tmp_path):
    trained(vlm, tmp_path, Federated(clients=1), rounds=1, **SHORT)
    for manifest in tmp_path.glob("checkpoint/*/run.json"):
        lines = [line for line in manifest.read_text().splitlines() if "adapter_bits" not in line]
        manifest.write_text("\n".join(lines).replace('"version": 3', '"version": 2'))
    with pytest.raises(InputError, match=r"adapter_bits=None \(now 4\)"):
        small_run(vlm, tmp_path, Federated(clients=1, adapter_bits=4), rounds=1, **SHORT).prepare(
            "in_process"
        )


def test_the_task_scores_only_averaged_rounds_and_names_settings_that_do_nothing(bodhi, tmp_path_factory):
    options = ["task=finetune", "paradigm=split", "paradigm.clients=2", *on_disk(tmp_path_factory)]
    options += ["task.channel=in_process", "schedule.steps=2", "paradigm.adapter_bits=4"]
    result = bodhi(*options, "paradigm.average_every=2")
    assert pd.read_csv(result.folder / "rounds.csv")["accuracy"].notna().tolist() == [False, True, True]
    assert "in 4 bits a value" in (result.folder / "summary.html").read_text()
    assert "no adapter is sent" in bodhi(*options, "paradigm.per_client=true", "dry_run=true").output
    assert "paradigm.adapter_bits=5" in bodhi(*options, "paradigm.adapter_bits=5").output
