"""A user's own encoder: it runs as in evaluation mode, in its own layout, and is left as it was."""

import os
import random
from collections import namedtuple
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.rows import as_output, from_rows, to_rows
from bodhi_exp.core.streams import seeded_globally, seeded_torch, stream
from tests.training.small import scene

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:Converting a tensor", "ignore:Using `torch.compile"
)
IMAGE = scene(0)[0]


class Network(nn.Module):
    """Its mode matters both in a submodule and in its own code."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.norm = nn.Conv2d(3, 6, 4, 4), nn.BatchNorm2d(6)

    def forward_features(self, pixels):
        return self.norm(self.convolution(functional.dropout(pixels, 0.5, self.training)))

    def forward(self, pixels):
        return self.forward_features(pixels)


class Wrapper:
    def __init__(self, model):
        self.parts = {"models": [model]}

    def __call__(self, pixels):
        return self.parts["models"][0].forward(pixels)


def features(encoder):
    backbone = PlainBackbone(encoder, 16, "cpu")
    backbone.fingerprint()
    return backbone.encode([IMAGE])[0].layers[0].values


def key(encoder):
    return PlainBackbone(encoder, 16, "cpu").fingerprint()


def loaded_late(model):
    load = cache(lambda: model)
    return lambda pixels: load()(pixels)


def in_a_library(model):
    nn.kept_by_a_test = model
    return lambda pixels: nn.kept_by_a_test.forward_features(pixels)


def tapped(model, name):
    taps = {}
    model.get_submodule(name).register_forward_hook(lambda _, inputs, output: taps.update(out=output))
    return lambda pixels: (model(pixels), taps.pop("out"))[1]


def exported(model):
    return torch.export.export(model, (torch.rand(1, 3, 16, 16),)).module()


WAYS = {
    "itself": lambda model: model,
    "a lambda": lambda model: lambda pixels: model(pixels),
    "a bound method": lambda model: model.forward_features,
    "a method in a lambda": lambda model: lambda pixels: model.forward_features(pixels),
    "a partial": lambda model: partial(Network.forward, model),
    "a decorated function": lambda model: torch.no_grad()(lambda pixels: model.forward(pixels)),
    "an object": Wrapper,
    "loaded late": loaded_late,
    "an attribute of a library": in_a_library,
    "scripted": torch.jit.script,
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_model_runs_in_evaluation_mode_however_it_is_reached(way, monkeypatch):
    monkeypatch.setattr(nn, "kept_by_a_test", None, raising=False)
    model = Network()
    model.convolution.eval()
    assert torch.equal(features(WAYS[way](model)), features(Network().eval()))
    assert [part.training for part in model.modules()] == [True, False, True]
    assert not model.norm.running_mean.any() and not model.norm.num_batches_tracked


def test_a_frozen_module_runs():
    frozen = torch.jit.freeze(torch.jit.script(Network().eval()))
    torch.testing.assert_close(features(frozen), features(Network()))
    torch.testing.assert_close(features(nn.Sequential(frozen)), features(Network()))


def test_a_model_that_was_traced_in_training_mode_is_refused_and_left_alone():
    model = traced(Network())
    before = model.norm.running_mean.clone()
    with pytest.raises(InputError, match=r"\.eval\(\) on the model before you trace"):
        features(model)
    assert torch.equal(model.norm.running_mean, before)


def traced(model):
    return torch.jit.trace(model, torch.rand(1, 3, 16, 16), check_trace=False)


@pytest.mark.parametrize("compiled", [exported, traced])
def test_a_graph_runs_and_has_a_key_unless_its_dropout_is_fixed(compiled):
    torch.testing.assert_close(features(compiled(Network().eval())), features(Network()))
    other = Network().eval()
    other.convolution.stride = (4, 3)
    other.convolution.dilation = (1, 2)
    assert key(compiled(Network().eval())) == key(compiled(Network().eval())) != key(compiled(other))
    with pytest.raises(InputError, match="fixed in training mode"):
        features(compiled(nn.Sequential(nn.Conv2d(3, 6, 4), nn.Dropout())))


class OwnMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = 0.5
        self.register_buffer("calls", torch.zeros(()))

    def train(self, mode=True):
        self.rate = 0.5 * mode
        return super().train(mode)

    def forward(self, pixels):
        self.calls += 1
        return functional.dropout(pixels, self.rate) * self.calls


def test_a_models_own_train_is_called_and_its_buffers_are_kept():
    assert torch.equal(features(model := OwnMode()), features(lambda pixels: pixels))
    assert (model.training, model.rate, model.calls) == (True, 0.5, 0)


def test_the_key_follows_a_hook():
    assert key(tapped(Network(), "convolution")) != key(tapped(Network(), "norm"))


def test_a_module_on_another_device_stays_there():
    model = Network()
    placed, *_ = PlainBackbone(model, 16, "cpu")._placed
    assert placed is model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bodhi_exp.backbones.plain.choose_device", torch.device)
        placed, *_ = PlainBackbone(model, 16, "meta")._placed
    assert placed.norm.weight.is_meta and model.norm.weight.is_cpu


def frozen(model):
    return nn.Sequential(nn.Conv2d(3, 3, 1), torch.jit.freeze(torch.jit.script(model.eval())))


@pytest.mark.parametrize(
    "way", [WAYS["itself"], WAYS["a lambda"], Wrapper, loaded_late, in_a_library, frozen]
)
def test_the_key_follows_the_weights_and_not_the_processors_last_bits(way, monkeypatch):
    monkeypatch.setattr(nn, "kept_by_a_test", None, raising=False)
    usual, changed = key(way(Network())), Network()
    changed.convolution.bias.data[0] += 1e-6
    assert key(way(changed)) != usual
    output = PlainBackbone._output
    monkeypatch.setattr(PlainBackbone, "_output", lambda *arguments: output(*arguments) * (1 + 1e-6))
    assert key(way(Network())) == usual


def test_the_key_of_hidden_weights_follows_the_output(tmp_path):
    def encoder(pixels):
        return pixels * float(np.load(tmp_path / "gain.npy"))

    keys = set()
    for gain in (1.0, 2.0):
        np.save(tmp_path / "gain.npy", gain)
        keys.add(key(encoder))
    assert len(keys) == 2


class Models:
    session = None


def test_so_does_that_of_a_session_in_a_class_and_the_key_of_a_client_around_it(monkeypatch):
    class Session:
        __slots__ = ()  # as an extension's object, it shows nothing

        def run(self, pixels):
            return pixels * float(os.environ["GAIN"])

    mean, keys = torch.ones(()), set()
    monkeypatch.setattr(Models, "session", Session())
    for gain in ("1", "2"):
        monkeypatch.setenv("GAIN", gain)
        client = ClientSpec(encoder=lambda pixels: Models.session.run(pixels - mean))
        keys.add(client.pipeline(Cache(), torch.device("cpu"), 0).key())
    assert len(keys) == 2


def test_the_one_tensor_in_a_container_is_taken_and_several_are_listed():
    from transformers.modeling_outputs import BaseModelOutputWithPooling as Output

    tensor, pair = torch.ones(1, 4, 3), namedtuple("Pair", "features other")
    for output in (
        {"out": tensor, "name": "x"},
        [tensor],
        pair(tensor, None),
        Output(tensor),
        {"a": [tensor]},
    ):
        assert as_output(output, "It", all_is_sent=False) is tensor
    with pytest.raises(
        InputError, match=r"\['last_hidden_state'\] of shape \(1, 4, 3\), \['pooler_output'\]"
    ):
        as_output(Output(tensor, tensor[:, 0]), "It", all_is_sent=False)
    with pytest.raises(InputError, match="all that is sent"):
        as_output({"out": tensor, "key": 7}, "It")


SIDES = st.integers(1, 4)


@given(st.lists(SIDES, min_size=1, max_size=4) | st.tuples(SIDES, SIDES).map(lambda s: [s[0], s[0], s[1]]))
def test_a_defence_gets_the_encoders_own_layout(shape):
    output = torch.arange(float(np.prod(shape))).reshape(shape)
    assert torch.equal(from_rows(*to_rows(output), output.ndim + 1, tuple(shape)), output[None])


@pytest.mark.parametrize("seeded", [lambda: seeded_torch(1, "a"), lambda: seeded_globally(stream(1))])
def test_seeding_leaves_every_generator_as_it_was(seeded, monkeypatch):
    gpu, mps = torch.Generator(), torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", (gpu,))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: mps)
    generators = torch.default_generator, gpu, mps

    def states():
        return [one.get_state().tolist() for one in generators], random.getstate(), np.random.get_state()[2]

    before = states()
    with seeded():
        assert len({torch.rand((), generator=one).item() for one in generators}) == 1
    assert states() == before
