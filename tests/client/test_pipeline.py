from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from bodhi_exp.attacks.messages.replay import replaying
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.codecs import Codec, Pca
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.settings import defence_settings, differences
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.recording import ServerRecording
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.mechanisms.stage import Stage
from bodhi_exp.pruning.peers import DivPrune
from bodhi_exp.training.channel import payload_of
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import run_in_process
from bodhi_exp.training.paradigms import Centralized, Federated, Split, UShaped
from bodhi_exp.training.server import Server
from bodhi_exp.training.shards import example
from bodhi_exp.vlm.adapters import Adapter
from tests.training.small import CACHE, questions, small_run, trained

CPU, DATA = torch.device("cpu"), questions(6)
ONE_STEP = {"rounds": 1, "steps": 1, "batch_size": 1, "accumulation": 1}


class Bottleneck(Stage):
    def __init__(self, weight=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.down, self.decoder, self.weight = nn.Linear(32, 6), nn.Linear(6, 32), weight

    def forward(self, values, site):
        return self.down(values)

    def loss(self, before, after):
        return self.weight * after.square().mean()


class Turned(Stage):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Linear(32, 32, bias=False).requires_grad_(False)
        nn.init.orthogonal_(self.decoder.weight)

    def forward(self, values, site):
        values @= self.decoder.weight
        return (1e3 * values).round() / 1e3


@pytest.mark.parametrize("paradigm", [Split(clients=1), UShaped(clients=1)], ids=["split", "u_shaped"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"codec": Codec(bits=2)},
        {"mechanism": Noise(scale=0.1), "codec": Pca(bits=4)},
        {"mechanism": lambda x: (x + torch.randn_like(x))[..., :9].half(), "noise_at": "cut"},
    ],
    ids=["plain", "int2", "noise and pca", "a function at the cut"],
)
def test_an_attack_sees_byte_for_byte_what_a_training_client_sends(
    vlm, tmp_path, monkeypatch, paradigm, settings
):
    run = trained(
        vlm,
        tmp_path,
        paradigm,
        policy=DivPrune(),
        stages=Stages(**settings),
        data=DATA,
        record=True,
        **ONE_STEP,
    )
    (arrived,) = tmp_path.glob("recording/server/*/*-activations-*")
    scenario = Scenario(
        paradigm.client(VlmPipeline(vlm, DivPrune(), Stages(**settings), CACHE)), DATA, paradigm=paradigm
    )
    victim, send, attacked = example(run.shards[0], 0, 1, 0), VlmPipeline.send, {}

    def with_the_clients_draws(self, requests):
        sent = send(self, [replace(one, noise_key="1 0 0 0") for one in requests], "1 0 0")
        attacked[requests[0].picture.content] = payload_of("activations", sent.message.parts)
        return sent

    monkeypatch.setattr(VlmPipeline, "send", with_the_clients_draws)
    (live,) = scenario.intercept([victim])
    assert attacked[victim.content] == arrived.read_bytes()
    (replayed,) = replaying(scenario, ServerRecording(str(tmp_path))).intercept([victim])
    assert torch.equal(live.values, replayed.values) and torch.equal(live.cells, replayed.cells)
    monkeypatch.undo()
    assert Evaluator([victim]).records(scenario.pipeline).bytes[0] == live.nbytes == replayed.nbytes


def test_the_channel_carries_the_packed_size(vlm, tmp_path):
    def bytes_up(name, codec):
        (row,) = trained(
            vlm, tmp_path / name, Split(clients=1), stages=Stages(codec=codec), rounds=1, steps=1
        ).history()
        return row["cut_bytes_up"] / (row["positions"] * row["examples"])

    layout = 4 + 1 + 4  # a position, whether it is visual, and a label
    for codec, values in [
        (Codec(), 128),
        (Codec(bits=8), 34),
        (Codec(bits=4), 18),
        (Codec(bits=2), 10),
        (Pca(), 32),
    ]:
        assert 0 < bytes_up(codec.label, codec) - values - layout < 3  # and the headers


def gradients(vlm, folder, paradigm, stages):
    run = small_run(vlm, folder, paradigm, stages=stages, accumulation=1)
    run.plan.pipeline.fit()
    client, server = Client(run.plan, 1, run.shards[0], CPU), Server(run.plan, CPU)
    serving = {0: lambda end: server.accumulate(end, 1, "")} if server.learner else {}
    run_in_process({**serving, 1: lambda end: client.accumulate(end, 0, 0)})
    return {
        name: p.grad
        for party in (client, server)
        if party.learner
        for name, p in party.learner.trained.items()
    }


def test_a_stages_parameters_and_loss_get_the_gradient_of_an_uncut_model(vlm, tmp_path):
    found = gradients(vlm, tmp_path, Split(clients=1), Stages(Bottleneck(), noise_at="cut"))
    run, stage, codes = small_run(vlm, tmp_path, Centralized(), accumulation=1), Bottleneck(), []
    whole = Client(run.plan, 1, run.shards[0], CPU)
    requests = [Request.of(example(run.shards[0], 0, 1, row)) for row in range(2)]
    batch = whole.pipeline.batch(requests, list(map(whole.pipeline.visual, requests)))

    def through_it(layer, inputs, output):
        codes.append(stage.down(output))
        return stage.decoder(codes[0])

    model = whole.learner.vlm
    model.decoder.layers[1].register_forward_hook(through_it)
    task = model.answer_loss(model.hidden_states(batch), batch.labels).mean()
    (task + codes[0][batch.attention_mask.bool()].square().mean()).backward()
    expected = {name: p.grad for name, p in whole.learner.trained.items()}
    expected |= {f"stages.cut.steps.mechanism.stage.{name}": p.grad for name, p in stage.named_parameters()}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"codec": Codec(bits=8)},
        {"mechanism": lambda x: (x * 1e3).round() / 1e3},
        {"mechanism": lambda x: (x * 1e3).round().int()},
        {"mechanism": lambda x: (x / (step := x.abs().amax(-1, keepdim=True) / 127)).round() * step},
        {"mechanism": Turned()},
        {"mechanism": lambda x: x.numpy()[..., [*range(32), 0]]},
    ],
    ids=["int8", "rounding", "integers", "scaled rounding", "a rounded rotation", "numpy"],
)
def test_a_gradient_passes_a_faithful_stage_that_has_none(vlm, tmp_path, settings):
    plain, found = (
        torch.cat(
            [
                g.flatten()
                for name, g in gradients(vlm, tmp_path, Split(clients=1), s).items()
                if "layers.0." in name
            ]
        )
        for s in (Stages(), Stages(**settings, noise_at="cut"))
    )
    assert (found - plain).norm() < 0.1 * plain.norm()


@pytest.mark.parametrize(
    "paradigm", [Centralized(), Federated(clients=2), Split(clients=2), UShaped(clients=2, per_client=True)]
)
def test_trained_stages_are_saved_and_used_with_their_adapter(vlm, tmp_path, paradigm):
    own = Bottleneck(weight=0.0)
    stages = Stages(own, noise_at="cut" if paradigm.layout(4).cuts else "tokens")
    run = trained(vlm, tmp_path, paradigm, stages=stages, rounds=1, accumulation=1)
    name = next(iter(run.save([])))
    adapter, pipeline = Adapter.load(tmp_path / "adapter" / name), run.plan.pipeline
    start = dict(own.named_parameters())
    assert len(adapter.stages) == 4 and torch.equal(own.down.weight, Bottleneck().down.weight)
    assert all(
        not torch.equal(values, start[key.partition(".stage.")[2]]) for key, values in adapter.stages.items()
    )
    torch.testing.assert_close(replace(pipeline, adapter=adapter).links.trainable(), adapter.stages)
    with pytest.raises(InputError, match="tuned with other stages"):
        replace(pipeline, adapter=adapter, stages=Stages()).fit()


def test_a_random_function_repeats_for_its_key_and_leaves_the_global_generators_alone(vlm):
    pipeline = VlmPipeline(vlm, stages=Stages(lambda x: x + torch.randn_like(x) + np.random.normal()))
    pipeline.send([request := Request.of(DATA[0])])
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (pipeline.send([replace(request, noise_key=k)]).passage.values for k in "aab")
    assert torch.equal(first, again) and (first - other).std() == pytest.approx(2**0.5, rel=0.1)
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()


class Shaken(nn.Module):
    def __init__(self, sigma):
        super().__init__()
        self._sigma = sigma

    def forward(self, x):
        return x.add_(self._sigma * torch.randn_like(x))


def test_a_private_setting_is_neither_answered_from_the_cache_nor_resumed_from(vlm):
    plain = VlmPipeline(vlm, cut=2)
    faint, heavy = (replace(plain, stages=Stages(Shaken(sigma), noise_at="cut")) for sigma in (0.0, 50.0))
    evaluator = Evaluator(DATA[:2])
    assert evaluator.losses(faint) == pytest.approx(evaluator.losses(plain), rel=1e-5)
    assert evaluator.losses(heavy) == evaluator.losses(replace(heavy, cache=Cache()))
    assert differences(defence_settings(faint), defence_settings(heavy)) == "mechanism.content"
    passage = heavy.send([Request.of(DATA[0])]).passage
    assert (passage.noised - passage.clean).std() == pytest.approx(50, rel=0.1)


def test_a_stage_that_learns_in_its_buffers_is_refused_and_left_as_it_was(vlm, tmp_path):
    norm = nn.BatchNorm1d(64)
    with pytest.raises(InputError, match="running_mean"):
        trained(vlm, tmp_path, Centralized(), stages=Stages(norm))
    assert not norm.running_mean.any()
