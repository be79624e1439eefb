"""A defence earns credit only on evidence that it destroys information, whatever an attack has missed."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from benchmarks import defences
from bodhi_exp.attacks.credit.evidence import doubt
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import measure
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.client.codecs import Codec, Pca
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.client.rounding import Quantiser
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.streams import stream
from bodhi_exp.data.given import given_photos
from bodhi_exp.mechanisms.faults import Broadcast, ReusedSeed, WrongScale
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.mechanisms.stage import Stage
from bodhi_exp.pruning.base import Selection
from bodhi_exp.pruning.baselines import KeepAll, Random
from bodhi_exp.redaction.base import Redaction
from tests.training.small import questions

DATA, CACHE = questions(12), Cache()
torch.manual_seed(0)
NETWORK = nn.Sequential(nn.Conv2d(3, 12, 8, 8), nn.ReLU(), nn.Conv2d(12, 12, 1))
MASK = torch.randn(16, 12)
ENCODERS = {
    "maps": NETWORK,
    "tokens": lambda x: NETWORK(x).flatten(2).mT,
    "vectors": lambda x: NETWORK(x).flatten(1),
    "channels last": lambda x: NETWORK(x).permute(0, 2, 3, 1),
    "bfloat16": lambda x: NETWORK(x).bfloat16(),
}
LAYERS = {
    name: BackboneLayer(PlainBackbone(encoder, 32, "cpu"), None, torch.device("cpu"))
    for name, encoder in ENCODERS.items()
}


def behind(defence, form="tokens", codec=None, policy=None):
    return Scenario(
        Pipeline(
            LAYERS[form],
            policy or KeepAll(),
            Stages(NoNoise() if defence is None else defence, codec or Codec()),
            CACHE,
        ),
        DATA,
    )


def restored_share(scenario):
    """An oracle for "the attack works": how much of the features a message shows as it stands."""
    sent, plain = (
        torch.stack([one.values for one in s.intercept(DATA)]) for s in (scenario, scenario.undefended)
    )
    return float(1 - (sent - plain).var(dim=0).sum() / plain.var(dim=0).sum())


def reason(*arguments, **options):
    """Return the doubt, had the attack failed behind the defence, and it needed 90% of the features."""
    return doubt(behind(*arguments, **options), lambda decoded: restored_share(decoded) < 0.9)


@pytest.mark.parametrize("defence", [*defences.DISGUISES, *defences.LOSE_LITTLE])
def test_what_loses_nothing_earns_nothing(defence):
    if defence is defences.projection:  # it does lose something, so the attack decides
        assert "restores" in doubt(behind(defence), lambda _: False)
    else:
        assert (said := reason(defence)) and "raised" not in said


class OwnNoise:
    def apply(self, values, site):
        return values + torch.from_numpy(site.stream().normal(0, 5, values.shape))


def laplace_by_hand(x):
    uniform = torch.rand_like(x) - 0.5
    return x - 5 * uniform.sign() * torch.log(1 - 2 * uniform.abs())


NOISES = {
    "randn_like": lambda x: x + 5 * torch.randn_like(x),
    "randn": lambda x: x + torch.randn(x.shape) * 1e6,
    "in place": lambda x: x.add_(torch.empty_like(x).normal_(0, 5)),
    "normal": lambda x: torch.normal(x, 5.0),
    "Laplace": lambda x: x + torch.distributions.Laplace(0.0, 5.0).sample(x.shape),
    "Laplace by a coin": lambda x: x + 5 * torch.empty(x.shape).exponential_() * (2 * torch.randint(2, x.shape) - 1),
    "Laplace by hand": lambda x: laplace_by_hand(x.float()),
    "uniform": lambda x: x + 1000 * torch.rand_like(x.float()) - 500,
    "half": lambda x: (x + 5 * torch.randn_like(x)).half(),
    "half and back": lambda x: (x + 5 * torch.randn_like(x)).half().float(),
    "int8": lambda x: (x.float() + 10 * torch.randn(x.shape)).round().to(torch.int8),
    "a grid": lambda x: ((x.float() + 5 * torch.randn(x.shape)) / 0.3).round() * 0.3,
    "rescaled": lambda x: (x + 5 * torch.randn_like(x)) / 7,
    "clamped first": lambda x: x.clamp(-0.1, 0.1) + 5 * torch.randn_like(x),
    "clipped first": lambda x: x / x.norm().clamp(min=1) + torch.randn_like(x),
    "pooled first": lambda x: (pooled := x.mean(dim=1, keepdim=True)) + 5 * torch.randn_like(pooled),
    "by channel": lambda x: x + torch.linspace(5, 50, x.shape[1]).view(-1, *[1] * (x.ndim - 2)) * torch.randn(x.shape),
    "NumPy": lambda x: x.float().numpy() + np.random.laplace(0, 5, x.shape),
    "Python": lambda x: x + torch.tensor([random.gauss(0, 5) for _ in range(x.numel())]).view(x.shape),
    "a mechanism": OwnNoise(),
    "a built-in of another scale": WrongScale(scale=5),
    "nothing but noise": torch.randn_like,
    "zeros": torch.zeros_like,
    "a constant": lambda x: torch.arange(x[0].numel()).view(x[:1].shape).expand_as(x),
}  # fmt: skip


@pytest.mark.parametrize("form", ENCODERS)
@pytest.mark.parametrize("name", NOISES)
def test_plain_noise_is_credited_however_it_is_written(name, form):
    if name == "by channel" and form in ("tokens", "channels last"):
        assert "not plain noise" in reason(NOISES[name], form)  # there the scale follows the cell
    else:
        assert reason(NOISES[name], form) == ""


@given(st.floats(-2, 7), st.sampled_from([torch.float32, torch.float64]), st.integers(0, 99))
def test_noise_of_any_scale_is_recognised_under_any_seed(exponent, dtype, seed):
    scenario = behind(lambda x: x.to(dtype) + 10**exponent * torch.randn_like(x, dtype=dtype))
    assert doubt(replace(scenario, pipeline=replace(scenario.pipeline, seed=seed)), lambda _: True) == ""


def test_features_that_are_scaled_and_noised_and_then_rounded_coarsely_are_recognised():
    assert doubt(behind(lambda x: (20 * x + 3 * torch.randn_like(x)).round()), lambda _: True) == ""


def test_a_huge_activation_does_not_hide_plain_noise():
    huge = PlainBackbone(lambda x: ENCODERS["tokens"](x) + 1e4 * (torch.arange(16) == 3)[:, None], 32, "cpu")
    layer = BackboneLayer(huge, None, torch.device("cpu"))
    assert doubt(Scenario(Pipeline(layer, stages=Stages(NOISES["randn_like"])), DATA), lambda _: True) == ""


def test_frames_that_are_nearly_alike_do_not_pass_a_scramble_off_as_drowned():
    pixels = np.asarray(DATA[0].photo.load()).clip(0, 254)
    frames = [
        Image.fromarray(pixels + stream(0, n).integers(2, size=pixels.shape, dtype=np.uint8))
        for n in range(32)
    ]
    video = [replace(DATA[0], photo=photo) for photo in given_photos(frames)]
    scenario = behind(lambda x: defences.mixed_cells(x) + 0.1 * torch.randn_like(x))
    assert "not one linear map" in doubt(replace(scenario, questions=[*video, *DATA]), lambda _: True)


def test_a_projection_is_credited_for_what_it_removes_alone():
    assert reason(lambda x: x[..., :1]) == "" and "restores" in reason(lambda x: x[..., 1:])


def test_the_decoder_is_the_wiener_filter():
    """With noise as loud as the features, the best linear estimate is found by regression too."""
    mixing, found = torch.randn(12, 9, generator=torch.Generator().manual_seed(0)), []
    scenario = behind(lambda x: x @ mixing + 0.1 * torch.randn(*x.shape[:2], 9))
    assert doubt(scenario, lambda decoded: not found.append(decoded)) == ""
    plain, sent, decoded = (
        torch.cat([one.values for one in s.intercept(DATA)]) for s in (scenario.undefended, scenario, *found)
    )
    inputs = torch.cat([sent, torch.ones(len(sent), 1)], dim=1)
    best = inputs @ torch.linalg.lstsq(inputs, plain).solution
    assert (decoded - plain).square().mean() < 1.1 * (best - plain).square().mean()


def own_generator():
    generator = np.random.default_rng(0)
    return lambda x: x + torch.from_numpy(generator.normal(0, 5, x.shape))


def one_image_only(x):
    (image,) = x
    return image + 5 * torch.randn_like(image)


@pytest.mark.parametrize(
    ("defence", "said"),
    [
        (own_generator(), "a generator or a state of its own"),
        (lambda x: x + 50 * x.std() * torch.randn_like(x), "not plain noise"),
        (lambda x: x if torch.rand(()) < 0.2 else torch.zeros_like(x), "not plain noise"),
        (lambda x: x[:, torch.rand(x.shape[1]) < 0.5], "size of the defence's message"),
        (lambda x: x - x.mean(dim=0), "statistics over a batch"),
        (lambda x: x.long() + 2**60, "too large"),
        (one_image_only, "raised ValueError"),
        (Broadcast(scale=5), "not plain noise"),
        (ReusedSeed(scale=300), "one pattern"),
        (lambda x: x + 300 * MASK + 0.01 * torch.randn_like(x), "one pattern"),
        (lambda x: x + torch.rand_like(x), "edges of uniform noise"),
        (lambda x: x.bfloat16() + 4096 * torch.rand_like(x.bfloat16()), "not plain noise"),
    ],
)
def test_anything_else_gets_a_reason(defence, said):
    assert said in reason(defence)


def test_a_check_that_cannot_run_withholds_the_credit(monkeypatch):
    def refuse(*_):
        raise TypeError("Cannot convert a MPS Tensor to float64")

    monkeypatch.setattr("bodhi_exp.attacks.credit.evidence.run_trials", refuse)
    assert "raised TypeError" in reason(NOISES["randn_like"])


class Scrambling(Stage):
    def forward(self, values, site):
        return defences.lattice(values)


class OwnCodec(Codec):
    def projection(self):
        return Scrambling()


class OwnRounding(Codec):
    def rounding(self):
        return type("Own", (Quantiser,), {})(8)


@dataclass(frozen=True, kw_only=True)
class Mixes(Random):
    def select(self, view):
        return Selection(torch.arange(16), torch.rand(16, 16, generator=torch.Generator().manual_seed(0)))


def test_a_users_codec_or_policy_needs_evidence_too_and_built_in_ones_none(monkeypatch):
    assert "not plain noise" in reason(None, codec=OwnCodec())
    assert "rounding is not the built-in one" in reason(None, codec=OwnRounding())
    assert "changes the tokens that it keeps" in reason(None, policy=Mixes())
    assert reason(NOISES["randn_like"], codec=Pca(bits=4, tokens_per_channel=0), policy=Random()) == ""
    monkeypatch.setattr("bodhi_exp.attacks.credit.evidence.run_trials", None)
    assert reason(Noise(scale=5), codec=Pca(bits=4, tokens_per_channel=0), policy=Random()) == ""


@dataclass(frozen=True, kw_only=True)
class Somewhere(Redaction):
    side: float

    def find(self, picture, cache):
        corner = torch.from_numpy(stream(0, picture.content).random(2)) * (1 - self.side)
        return torch.cat([corner, corner + self.side])[None]


@pytest.mark.parametrize(("side", "credited"), [(0.1, False), (1.0, True)])
def test_loud_noise_on_a_few_tokens_does_not_hide_the_others(side, credited):
    stages = Stages(Noise(scale=1e3), regions=Somewhere(side=side))
    finding = measure(Inversion(side=16), Scenario(Pipeline(LAYERS["maps"], stages=stages), questions(32)))
    assert (finding.conclusion == "not detected") == credited
    assert credited or finding.conclusion == "leaks" or "get no noise" in finding.doubt


@pytest.mark.parametrize("queries", [1, 2])
def test_an_attacker_that_sends_a_victims_image_gets_fresh_draws(queries):
    scenario = replace(behind(Noise(scale=1e6)), queries=queries)
    blank = replace(Request.of(DATA[1]), noise_key=DATA[0].key)
    (sent,) = scenario.intercept(DATA[:1])
    for own in scenario.oracle.query([Request.of(DATA[0]), blank]):
        assert abs(np.corrcoef(sent.values.flatten(), own.values.flatten())[0, 1]) < 0.3
