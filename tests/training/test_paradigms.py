import math
from dataclasses import replace

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from bodhi_exp.client.stages import Stages
from bodhi_exp.core.errors import InputError
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.training.checkpoints import Checkpoints
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import run_in_process
from bodhi_exp.training.members import read_members
from bodhi_exp.training.paradigms import Centralized, Federated, Split, UShaped
from bodhi_exp.training.server import Server
from bodhi_exp.training.shards import example
from bodhi_exp.vlm.adapters import Adapter, adapted, assign
from tests.training.small import final_weights, questions, small_run, trained
from tests.vlm.tiny import tiny_vlm

CPU = torch.device("cpu")
ALONE = [Federated(clients=1), Split(clients=1), UShaped(clients=1), UShaped(clients=1, cut=2, second_cut=4)]


def stock_model(vlm, folder):
    return peft.PeftModel.from_pretrained(
        hf.AutoModelForImageTextToText.from_pretrained(vlm.name), folder, is_trainable=True
    )


def stock_loss(model, vlm, question):
    """The oracle: transformers' own forward pass, from pixels, and its own loss."""
    prompt = vlm.prompt_text(question.text)
    whole, asked = (
        vlm.processor(text=text, images=question.photo.load(), return_tensors="pt")
        for text in (f"{prompt} {question.answer.capitalize()}</s>", prompt)
    )
    labels = whole.input_ids.clone()
    labels[:, : asked.input_ids.shape[1]] = -100
    return model(**whole, labels=labels).loss


@pytest.fixture(scope="module")
def centralized(vlm, tmp_path_factory):
    return trained(vlm, tmp_path_factory.mktemp("run"), Centralized())


@pytest.mark.parametrize("paradigm", [Centralized(), *ALONE[1:]])
def test_gradients_are_those_of_the_stock_model(vlm, centralized, tmp_path, paradigm):
    centralized.adapters(2)[""].save(tmp_path)
    model, run = stock_model(vlm, tmp_path), small_run(vlm, tmp_path, paradigm, accumulation=1, batch_size=3)
    (sum(stock_loss(model, vlm, example(run.shards[0], 0, 1, n)) for n in range(3)) / 3).backward()
    expected = {n.replace(".default", ""): p.grad for n, p in model.named_parameters() if p.requires_grad}

    client, server = Client(run.plan, 1, run.shards[0], CPU), Server(run.plan, CPU)
    learners = [learner for learner in (client.learner, server.learner) if learner]
    for learner in learners:
        assign(learner.adapters, {name: final_weights(centralized)[name] for name in learner.adapters})
    serving = {0: lambda channel: server.accumulate(channel, 1, "")} if server.learner else {}
    run_in_process({**serving, 1: lambda channel: client.accumulate(channel, 0, 0)})
    found = {name: p.grad for learner in learners for name, p in learner.adapters.items()}
    assert len(found) == 4 * 7 * 2 and all(gradient.any() for gradient in found.values())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_a_whole_run_equals_a_plain_peft_loop(vlm, tmp_path):
    run = trained(vlm, tmp_path, Centralized(), warmup=0.2, clip=0.05)
    learner = Client(run.plan, 1, [], CPU).learner
    Adapter(run.plan.lora.config(vlm.name), learner.weights()).save(tmp_path / "start")
    model = stock_model(vlm, tmp_path / "start")
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for step in range(6):
        progress = (step + 0.5) / 6
        share = progress / 0.2 if progress < 0.2 else math.cos(math.pi / 2 * (progress - 0.2) / 0.8) ** 2
        optimiser.param_groups[0]["lr"] = 1e-3 * share
        (
            sum(stock_loss(model, vlm, example(run.shards[0], 0, 1, 4 * step + n)) for n in range(4)) / 4
        ).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.05
        optimiser.step()
        optimiser.zero_grad()
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(final_weights(run), expected, rtol=0, atol=3e-5)


@pytest.mark.parametrize("paradigm", ALONE)
def test_with_one_client_every_paradigm_is_centralized(vlm, centralized, tmp_path, paradigm):
    run = trained(vlm, tmp_path, paradigm)
    torch.testing.assert_close(final_weights(run), final_weights(centralized), rtol=0, atol=1e-6)
    assert [row["loss"] for row in run.history()] == pytest.approx(
        [row["loss"] for row in centralized.history()]
    )


@pytest.mark.parametrize("kind", ["smolvlm", "deep"])
def test_the_adapter_gives_the_same_loss_in_stock_transformers(tmp_path_factory, tmp_path, kind):
    vlm, (question,) = tiny_vlm(tmp_path_factory, kind), questions(1)
    trained(vlm, tmp_path, Split(clients=2), learning_rate=0.02).adapters(2)[""].save(tmp_path / "adapter")
    batch = vlm.batch([Pruner(Random(), vlm)(question.photo, question.text).prompt], ["Yes"])
    untuned = vlm.model(**batch.inputs(), labels=batch.labels).loss
    model = hf.AutoModelForImageTextToText.from_pretrained(vlm.name)
    model.load_adapter(str(tmp_path / "adapter"))
    with adapted(vlm, Adapter.load(tmp_path)):
        ours = vlm.answer_loss(vlm.hidden_states(batch), batch.labels)[0]
    assert ours == pytest.approx(model(**batch.inputs(), labels=batch.labels).loss.item(), rel=1e-5)
    assert abs(ours - untuned) > 0.05
    assert vlm.model(**batch.inputs(), labels=batch.labels).loss == untuned  # and the model is as it was


def test_a_party_holds_only_its_own_layers(vlm, tmp_path):
    def held(party):
        names = [name for name, _ in party.learner.vlm.model.named_parameters()]
        layers = {int(name.split(".")[3]) for name in names if "language_model.layers" in name}
        return layers, {
            part for part in ("vision", "embed_tokens", "lm_head") if any(part in n for n in names)
        }

    for paradigm, client, server in [
        (Split(clients=1), ({0, 1}, {"vision", "embed_tokens"}), ({2, 3}, {"lm_head"})),
        (UShaped(clients=1), ({0, 3}, {"vision", "embed_tokens", "lm_head"}), ({1, 2}, set())),
    ]:
        run = small_run(vlm, tmp_path, paradigm)
        assert held(Client(run.plan, 1, [], CPU)) == client
        assert held(Server(run.plan, CPU)) == server


def test_default_cuts_are_the_papers_and_bad_ones_are_refused():
    assert Split().layout(32).cuts == (16,) and UShaped().layout(32).cuts == (8, 24)
    assert UShaped().layout(30).cuts == (8, 22) and UShaped().layout(2).cuts == (1, 2)
    for paradigm in (Split(cut=0), Split(cut=4), UShaped(cut=3, second_cut=3), UShaped(second_cut=5)):
        with pytest.raises(InputError, match="cut"):
            paradigm.layout(4)


@pytest.mark.parametrize("exact", [False, True])
def test_fedavg_is_weighted_by_samples_and_exact_on_request(vlm, tmp_path, exact):
    run = trained(vlm, tmp_path, Federated(clients=2, exact=exact), data=questions(5), rounds=1, record=True)
    updates = [load_file(file) for file in sorted(tmp_path.glob("recording/server/*/*-adapters-*"))]
    result, sizes = final_weights(run), [len(shard) for shard in run.shards]
    assert sizes == [3, 2] and len(result) == 56 and len(updates[0]) == (28 if exact else 56)
    for name in (name for name in result if "lora_B" in name):
        a = name.replace("lora_B", "lora_A")
        products = [update[f"adapters/{name}"] @ update.get(f"adapters/{a}", result[a]) for update in updates]
        error = (result[name] @ result[a] - 0.6 * products[0] - 0.4 * products[1]).abs().max()
        torch.testing.assert_close(
            result[name], 0.6 * updates[0][f"adapters/{name}"] + 0.4 * updates[1][f"adapters/{name}"]
        )
        assert (error < 1e-9) == exact
    assert not any(
        "exp_avg" in name for file in tmp_path.glob("recording/server/*/*") for name in load_file(file)
    )


def test_per_client_adapters_differ_and_never_travel(vlm, tmp_path):
    run = trained(vlm, tmp_path, Split(clients=2, per_client=True), record=True, rounds=1)
    first, second = final_weights(run, "client-1"), final_weights(run, "client-2")
    assert {name.split(".")[5] for name in first if not torch.equal(first[name], second[name])} == {"0", "1"}
    assert not list(tmp_path.glob("recording/server/*/*-adapters-*"))


@pytest.mark.parametrize("paradigm", [Split(clients=2), UShaped(clients=2)])
def test_bytes_are_those_that_arrive_and_follow_the_sequence_length(vlm, tmp_path, paradigm):
    whole, pruned = (
        trained(
            vlm, tmp_path / str(ratio), paradigm, policy=Random(ratio=ratio), rounds=1, record=True
        ).history()[0]
        for ratio in (0, 0.75)
    )
    files, u_shaped = list(tmp_path.glob("0/recording/server/*/*")), isinstance(paradigm, UShaped)
    assert whole["bytes_up"] == sum(8 + file.stat().st_size for file in files)
    assert any("activations/labels" in load_file(file) for file in files) != u_shaped
    assert (whole["tokens"], pruned["tokens"]) == (64, 16)
    values = 48 * whole["examples"] * 32 * 4 * (1 + u_shaped)
    assert whole["bytes_down"] - pruned["bytes_down"] == pytest.approx(values, rel=0.002)
    assert (
        values < whole["bytes_up"] - pruned["bytes_up"] < 1.08 * values
    )  # and a few bytes for each position


def test_a_gradient_at_the_cut_passes_through_the_clip(vlm, tmp_path):
    clip = Noise(family="gaussian", scale=1e-12, clip_norm=0.5)
    run = small_run(vlm, tmp_path, Split(clients=1), stages=Stages(clip, noise_at="cut"), accumulation=1)
    client, server = Client(run.plan, 1, run.shards[0], CPU), Server(run.plan, CPU)
    run_in_process(
        {0: lambda end: server.accumulate(end, 1, ""), 1: lambda end: client.accumulate(end, 0, 0)}
    )
    plain = small_run(vlm, tmp_path, Centralized(), accumulation=1)
    whole = Client(plain.plan, 1, run.shards[0], CPU)
    whole.learner.vlm.decoder.layers[1].register_forward_hook(
        lambda _, __, x: x * (0.5 / x.norm(dim=-1, keepdim=True)).clamp(max=1)
    )
    run_in_process({1: lambda end: whole.accumulate(end, 0, 0)})
    for name, parameter in client.learner.adapters.items():
        torch.testing.assert_close(parameter.grad, whole.learner.adapters[name].grad, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "paradigm", [Centralized(), Federated(clients=2), UShaped(clients=2, per_client=True)]
)
def test_a_resumed_run_equals_an_uninterrupted_one(vlm, tmp_path, monkeypatch, paradigm):
    options = {
        "dropout": 0.2,
        "rounds": 3,
        "steps": 2,
        "stages": Stages(Noise(scale=0.01)),
        "policy": Random(),
    }
    whole, save = trained(vlm, tmp_path / "whole", paradigm, **options), Checkpoints.save

    def interrupted(self, round_number, *state):
        if (self.rank, round_number) == (1, 2):  # the other parties may have saved this round
            raise KeyboardInterrupt
        save(self, round_number, *state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", interrupted)
        trained(vlm, tmp_path / "cut", paradigm, **options)
    first = (tmp_path / "cut/checkpoint/client-1/state-0001.safetensors").read_bytes()
    resumed = small_run(vlm, tmp_path / "resumed", paradigm, **options)
    resumed.prepare("in_process", resume=tmp_path / "cut")
    resumed.train("in_process")
    assert [row | {"seconds": 0} for row in resumed.history()] == [
        row | {"seconds": 0} for row in whole.history()
    ]
    assert (
        resumed.history()[0] == Checkpoints(tmp_path / "cut", whole.ranks[0]).state(1)[1][0]
    )  # not run again
    assert {n: a.fingerprint() for n, a in resumed.adapters(3).items()} == {
        n: a.fingerprint() for n, a in whole.adapters(3).items()
    }
    assert (tmp_path / "cut/checkpoint/client-1/state-0001.safetensors").read_bytes() == first


def test_a_damaged_checkpoint_is_passed_over_and_other_settings_are_refused(vlm, tmp_path):
    short = {"steps": 2, "accumulation": 1}
    expected = final_weights(trained(vlm, tmp_path, Split(clients=2), **short))
    state = tmp_path / "checkpoint/client-2/state-0002.safetensors"
    state.write_bytes(state.read_bytes()[:-4] + b"oops")
    assert Checkpoints(tmp_path, 2).rounds() == [0, 1]
    torch.testing.assert_close(
        final_weights(trained(vlm, tmp_path, Split(clients=2), **short)), expected, rtol=0, atol=0
    )
    other = small_run(vlm, tmp_path, Split(clients=2), learning_rate=0.5, **short)
    with pytest.raises(InputError, match=r"schedule.learning_rate=0.001 \(now 0.5\)"):
        other.prepare("in_process")
    other.prepare("in_process", fresh=True)
    assert Checkpoints(tmp_path, 1).rounds() == [0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_follows_single(vlm, centralized, tmp_path, dtype):
    run = trained(replace(vlm, dtype=dtype), tmp_path, Split(clients=1))
    ours, theirs = (
        torch.cat([v.flatten() for n, v in sorted(final_weights(r).items()) if "_B" in n])
        for r in (run, centralized)
    )
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.97


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["in_process", "processes"])
def test_a_gpu_follows_the_cpu(vlm, centralized, tmp_path, transport):
    run = trained(replace(vlm).to(torch.device("cuda")), tmp_path, UShaped(clients=1), transport=transport)
    assert run.history()[-1]["loss"] == pytest.approx(centralized.history()[-1]["loss"], rel=1e-2)


def test_resuming_again_keeps_the_newer_rounds_and_a_fresh_start_moves_them_aside(vlm, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    options = {"record": True, "accumulation": 1}
    trained(vlm, old, Split(clients=3), **options)
    for state in old.glob("checkpoint/*/state-0002*"):
        state.unlink()
    (run := small_run(vlm, new, Split(clients=3), **options)).prepare("in_process", resume=old)
    run.train("in_process")
    run.save([])
    run.prepare("in_process", resume=old)
    assert Checkpoints(new, 3).rounds() == [0, 1, 2]
    small_run(vlm, new, Split(clients=1)).prepare("in_process", fresh=True)
    assert {str(path.relative_to(new)) for path in new.rglob("*.*") if "earlier" not in path.parts} == {
        "checkpoint/server/run.json",
        "checkpoint/client-1/run.json",
    }
    assert Checkpoints(new / "earlier/2", 3).rounds() == [0, 1, 2]


def test_a_clients_own_adapter_has_only_its_own_members(vlm, tmp_path):
    (
        run := trained(
            vlm, tmp_path, Split(clients=2, per_client=True), batch_size=6, accumulation=1, rounds=1
        )
    ).save(questions(6))
    members = read_members(tmp_path / "adapter/client-2")
    assert all(map(members.holds, run.shards[1])) and not any(map(members.holds, run.shards[0]))


def test_recomputing_activations_changes_no_weight(vlm, tmp_path, monkeypatch):
    options = {"dropout": 0.2, "batch_size": 8, "rounds": 1, "steps": 4, "accumulation": 1}
    lean = trained(vlm, tmp_path / "lean", UShaped(clients=2), **options)
    assert lean.plan.low_memory
    monkeypatch.setattr("bodhi_exp.training.plan._MANY_EXAMPLES", 99)
    plain = trained(vlm, tmp_path / "plain", UShaped(clients=2), **options)
    torch.testing.assert_close(final_weights(lean), final_weights(plain), rtol=0, atol=1e-7)
    assert lean.history()[0]["bytes_down"] == plain.history()[0]["bytes_down"]
