"""The memory budget's arithmetic, against the bytes that small models really hold."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu import models
from benchmarks.gpu.sizes import Decoder, Sizes, Tower
from bodhi_exp.client.pipeline import Request
from bodhi_exp.training.budget import PROCESS_BYTES, MemoryBudget
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import run_in_process
from bodhi_exp.training.paradigms import Centralized, Federated, Split, UShaped
from bodhi_exp.training.server import Server
from bodhi_exp.vlm.llava import Llava
from bodhi_exp.vlm.memory import tokens_for
from tests.training.small import on_disk, questions, scene, small_run, trained
from tests.vlm.tiny import tiny_vlm

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A LLaVA with the real one's proportions, at a 64th of its width."""
    sizes = Sizes(llava=(Tower(16, 32, 2, 2, 32, 8), Decoder(64, 172, 4, 2, 2, 64)))
    models.save_random("LLaVA", sizes, folder := tmp_path_factory.mktemp("narrow"), CPU)
    return Llava(name=str(folder), dtype="bfloat16", instruction="")


def planned(vlm, folder, paradigm, dropout=0.05, batch_size=16):
    data = [replace(question, answers=("yes",)) for question in questions(3)]  # so that no row is padded
    run = small_run(vlm, folder, paradigm, data=data, dropout=dropout, batch_size=batch_size, accumulation=1)
    return run, MemoryBudget(run, "in_process", 1)


def parties(run):
    return [Client(run.plan, n, run.shards[n - 1], CPU) if n else Server(run.plan, CPU) for n in run.ranks]


class Allocations(TorchDispatchMode):
    """Follows the bytes of the tensors that a thread makes, for as long as they live. Threads may share `live`."""

    def __init__(self, live):
        super().__init__()
        self.live, self.peak = live, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("kind", ["deep", "smolvlm"])
@pytest.mark.parametrize("paradigm", [Federated(clients=1), Split(clients=1), UShaped(clients=1)])
def test_weights_and_adapters_are_those_that_each_party_loads(tmp_path_factory, tmp_path, kind, paradigm):
    run, budget = planned(vlm := tiny_vlm(tmp_path_factory, kind), tmp_path, paradigm)
    for party, need in zip(parties(run), budget.needs, strict=True):
        held = list(party.learner.vlm.model.parameters()) if party.learner else []
        assert need.weights == sum(p.nbytes for p in held if not p.requires_grad)
        assert need.adapters == 4 * sum(p.nbytes for p in held if p.requires_grad)
    assert tokens_for(vlm, scene(0)[0]) == len(vlm.encode(scene(0)[0]).tokens)


@pytest.mark.parametrize(("dtype", "dropout"), [("bfloat16", 0.05), ("bfloat16", 0), ("float32", 0.05)])
def test_a_layer_saves_the_bytes_that_the_budget_says(narrow, tmp_path, dtype, dropout):
    run, budget = planned(replace(narrow, dtype=dtype), tmp_path, Centralized(), dropout, batch_size=3)
    (client,), saved = parties(run), {}
    requests = list(map(Request.of, run.shards[0]))
    batch = client.pipeline.batch(requests, list(map(client.pipeline.visual, requests)))
    batch.embeddings.requires_grad_()
    weights = {p.untyped_storage().data_ptr() for p in client.learner.vlm.model.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        client.learner.forward(range(4), batch, "")
    measured = sum(size for place, size in saved.items() if place not in weights)
    assert batch.embeddings.shape[1] == budget.positions
    assert 4 * 3 * budget.positions * budget.layer(CPU).saved == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize(
    ("paradigm", "batch_size"),  # nobody recomputes, the clients do, and everybody does
    [(Split(clients=2), 4), (Split(clients=3), 6), (Split(clients=3), 8), (UShaped(clients=2), 8)],
)
def test_a_round_comes_close_to_its_budget_and_stays_within_it(narrow, tmp_path, paradigm, batch_size):
    run, budget = planned(narrow, tmp_path, paradigm, batch_size=batch_size)
    everyone, live = parties(run), {}
    followers = [Allocations(live) for _ in everyone]
    for party in everyone:
        party.learner, [party.pipeline.visual(Request.of(q)) for q in getattr(party, "shard", ())]

    def play(rank, channel):
        with followers[rank]:
            (everyone[rank].train_round if rank else everyone[rank].serve_round)(channel, 0)

    run_in_process({rank: partial(play, rank) for rank in run.ranks})
    loaded = sum(need.weights + need.adapters / 4 for need in budget.needs) + PROCESS_BYTES
    assert 0.5 < max(one.peak for one in followers) / (budget.training(CPU) - loaded) < 1


def test_the_parent_holds_no_model_while_the_parties_train(vlm, tmp_path, monkeypatch):
    own, alive, train_round = replace(vlm), [], Client.train_round
    weight = weakref.ref(own.decoder.layers[0].mlp.up_proj.weight)
    monkeypatch.setattr(Client, "train_round", lambda *given: alive.append(weight()) or train_round(*given))
    trained(own, tmp_path, Split(clients=1), rounds=1, steps=1)
    assert alive == [None] and own.encode(scene(0)[0]).tokens.isfinite().all()


def test_finetune_paper_fits_one_card_of_80_gb(bodhi, tmp_path, tmp_path_factory):
    _, config, processor = models._PARTS["LLaVA"](Sizes())
    for part in (config, processor):
        part.save_pretrained(folder := tmp_path / "llava")
    (folder / "model.safetensors").touch()  # a dry run reads no weights
    # Its tokenizer has a token a word, so this and the system prompt make a text of 64.
    long = f"vlm.instruction='{' word' * 23}'"
    result = bodhi(
        "experiment=finetune_paper",
        f"vlm.name={folder}",
        long,
        *on_disk(tmp_path_factory)[-2:],
        "dry_run=true",
    )
    said = " ".join(result.output.split())
    assert 47 < result.metrics["estimated_memory_gb"] < 65 and "16 x 640 positions" in said
    # 16 layers of 202.4 million weights and the head; or those, the embeddings, the tower and its projector.
    assert "server on cpu: weights 6.7" in said and "client-5 on cpu: weights 7.4" in said
