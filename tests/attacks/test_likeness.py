"""Optimising the pixels, the judge of the result, and what an effort pays for."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional

import bodhi_exp
from bodhi_exp.attacks import effort
from bodhi_exp.attacks.generated import scenes, with_codes
from bodhi_exp.attacks.goals import PixelAttack
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.learning import train
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels import gradients, judge, optimisation, reconstruction
from bodhi_exp.attacks.pixels.reconstruction import Fold
from bodhi_exp.attacks.pixels.scorer import Scorer
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.backbones.timm_models import Timm
from bodhi_exp.backbones.towers import Dinov2
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.core import progress
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import render
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.sample import Sample
from tests.shortcuts import REAL_BUDGETS, SmallJudge
from tests.training.small import questions, scene

IMAGES, CPU = [scene(seed)[0] for seed in range(24)], torch.device("cpu")


def small_network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Conv2d(16, 48, 3, 2, 1))


def inverted(encoder, defence=None, **options):
    return bodhi_exp.measure_leakage(encoder, IMAGES, defence, "inversion", size=32, **options)["inversion"]


def test_gradients_sharpen_the_pictures_behind_a_rotation_too_and_leave_the_model_alone(monkeypatch):
    monkeypatch.setitem(effort.BUDGETS, "standard", effort.Budget(16, 0, 5, 0, 40, 12, 0, encoder_gflops=1))
    model, rotation = small_network(), torch.linalg.qr(torch.randn(48, 48))[0]
    queried = inverted(lambda pixels: model(pixels).detach().numpy())
    optimised = inverted(model, lambda features: torch.einsum("ij,njhw->nihw", rotation, features))
    assert (
        "only queried the encoder" in queried.result.log.attacker
        and "40 steps" in optimised.result.log.attacker
    )
    assert optimised.metrics["psnr_undefended"] > queried.metrics["psnr"] + 1
    assert optimised.metrics["psnr"] == pytest.approx(optimised.metrics["psnr_undefended"], abs=0.5)
    assert model.training and all(weight.grad is None for weight in model.parameters())
    assert len(optimised.reconstructions) == 12
    for position, picture in optimised.reconstructions.items():
        errors = [(render(picture, (32, 32)).float() - render(one, (32, 32))).abs().mean() for one in IMAGES]
        assert np.argmin(errors) == position


@pytest.mark.parametrize("defence", [torch.randn_like, torch.zeros_like])
def test_noise_alone_and_a_constant_score_the_baseline(defence):
    found = inverted(small_network(), defence)
    assert "too little to optimise for" in found.result.log.attacker and found.conclusion == "not detected"
    assert found.metrics["likeness_lead_low"] <= 0 <= found.metrics["likeness_lead_high"]


def test_smoothing_changes_gradients_and_no_output():
    model, pixels = small_network().eval(), torch.rand(2, 3, 16, 16, requires_grad=True)
    with gradients._Smoothed(0.0):
        smoothed = model(pixels)
    plain = model(pixels)
    ours, true = (torch.autograd.grad(one.square().sum(), pixels)[0].flatten() for one in (smoothed, plain))
    assert (
        torch.allclose(smoothed, plain, atol=1e-6) and 0.3 < torch.cosine_similarity(ours, true, dim=0) < 0.99
    )


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [(Siglip, "siglip", {}), (Dinov2, "dinov2", {"size": 32}), (Timm, "resnet", {})],
)
def test_every_layer_of_a_backbone_has_gradients(model_folder, kind, name, options):
    backbone = kind(name=str(model_folder(name)), **options)
    costs = []
    for layer in [*dict.fromkeys(layer.name for layer in backbone.encode(IMAGES[:1])[0].layers), None]:
        encoder, gflops = gradients.examine(BackboneLayer(backbone, layer, CPU))
        assert encoder and encoder.is_fast
        costs.append(gflops)
    assert costs == sorted(costs) and costs[0] < costs[-2] == costs[-1]  # the later layers are spared


def test_a_vlms_tokens_have_gradients(vlm):
    assert gradients.examine(vlm)[0].grid == vlm.grid


@pytest.mark.parametrize(
    ("function", "is_fast"),
    [
        (lambda x: x.view(1, 12, 4, 4), False),
        (lambda x: x - x.mean(), False),  # its batch would change the result
        (lambda x: (x * 255).round(), None),
        (lambda x: x.detach(), None),
    ],
)
def test_a_function_runs_only_in_a_way_that_gives_its_own_tokens(function, is_fast):
    encoder, _ = gradients.examine(BackboneLayer(PlainBackbone(function, 8), None, CPU))
    assert (encoder and encoder.is_fast) is is_fast


def pictures(rng, count):
    return list(torch.from_numpy(rng.integers(256, size=(count, 3, 8, 8), dtype=np.uint8)))


def test_likeness_is_the_mean_cosine_and_a_guess_that_ignores_its_victim_has_no_lead():
    rng, stand_in = np.random.default_rng(0), SmallJudge()
    truths, guesses = pictures(rng, 6), pictures(rng, 6)
    cosines = np.array([[float(stand_in.embed(g) @ stand_in.embed(t)) for t in truths] for g in guesses])
    score = judge.likeness(stand_in, truths, guesses, [0] * 6, range(6))
    assert (score.estimate.value, score.baseline) == pytest.approx(
        (cosines.trace() / 6, (cosines.sum() - cosines.trace()) / 30), abs=1e-6
    )
    assert judge.likeness(stand_in, truths, truths[:1] * 6, [0] * 6, range(6)).lead.value == pytest.approx(
        0, abs=1e-6
    )
    alarms = [
        judge.likeness(stand_in, pictures(rng, 12), pictures(rng, 12), [0] * 12, range(12)).works
        for _ in range(100)
    ]
    assert sum(alarms) <= 2


def test_a_regions_likeness_owes_nothing_to_its_outline_or_to_the_rest():
    rng, region = np.random.default_rng(0), np.tri(8, dtype=bool)
    truths, others = pictures(rng, 12), pictures(rng, 12)
    inside, outside = (
        [
            torch.where(torch.from_numpy(where), truth, other)
            for truth, other in zip(truths, others, strict=True)
        ]
        for where in (region, ~region)
    )
    assert judge.region_likeness(SmallJudge(), truths, inside, [region] * 12).estimate.value == pytest.approx(
        1
    )
    assert not judge.region_likeness(SmallJudge(), truths, outside, [region] * 12).works
    assert judge.region_likeness(SmallJudge(), truths, inside, [None] * 12) is None


@dataclass(frozen=True, kw_only=True)
class Harsh(PixelAttack):
    """Gives each picture back in eight colours."""

    def guess(self, view):
        for message in view.intercepted:
            yield (message.values.T.unflatten(1, message.grid) > 0.5).float()


def test_the_conclusion_finds_a_leak_that_psnr_misses_and_without_a_judge_says_so(monkeypatch, capsys):
    found = bodhi_exp.measure_leakage(nn.Identity(), IMAGES, attacks=Harsh(side=16), size=16)["harsh"]
    assert found.metrics["psnr_lead"] < 0 and found.conclusion == "leaks"

    monkeypatch.setattr(reconstruction, "judge_named", lambda *_: judge.Judge("/no/such/judge"))
    progress.warn_once.cache_clear()
    found = inverted(small_network(), torch.zeros_like)
    assert (
        found.metrics["works_undefended"]
        and found.metrics["judge"] == "none"
        and "likeness" not in found.metrics
    )
    assert found.conclusion == "no conclusion" and "no judge" in found.doubt
    assert "likeness is not scored" in capsys.readouterr().err
    with pytest.raises(InputError, match="does not exist"):
        bodhi_exp.measure_leakage(nn.Identity(), IMAGES, attacks=Inversion(judge="/no/such/judge"), size=16)


def test_dinov2_is_not_its_own_judge(model_folder):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(model_folder("dinov2"))
    backbones = (
        Dinov2(),
        PlainBackbone(lambda x: model(x).last_hidden_state, 32),
        PlainBackbone(small_network()),
    )
    judges = [judge.judge_for(BackboneLayer(backbone, None, CPU)) for backbone in backbones]
    assert judges == [judge.OTHER, judge.OTHER, judge.USUAL]


def test_the_real_judge_knows_a_picture_in_false_colours(real_weights):
    real_weights(judge.USUAL)
    images = [photo.load() for photo in Sample().photos()[2:5]]
    false = [Image.merge("RGB", ImageOps.equalize(image).split()[::-1]) for image in images]
    truths, guesses = ([render(image, (224, 224)) for image in side] for side in (images, false))
    score = judge.likeness(judge.Judge(judge.USUAL), truths, guesses, [0] * 3, range(3))
    assert score.estimate.value > 0.7 and abs(score.baseline) < 0.15


@pytest.mark.parametrize("steps", [8, 400])
def test_training_is_flagged_only_while_it_still_improves(steps):
    line = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(line.weight)
    optimiser = torch.optim.Adam(line.parameters(), 0.2)

    def error():
        return functional.mse_loss(line.weight, torch.ones(1, 1))

    improving = train(line, error, lambda: 1 - float(error()), steps=steps, optimisers=[optimiser], title="")
    assert improving == (steps == 8)


def test_an_attacker_that_fails_while_improving_credits_nothing():
    @dataclass(frozen=True, kw_only=True)
    class Unfinished(Harsh):
        def guess(self, view):
            view.log.describe("cut short", still_improving=True)
            return super().guess(view)

    result = bodhi_exp.measure_leakage(
        nn.Identity(), IMAGES, torch.zeros_like, [Harsh(), Unfinished()], size=16
    )
    assert [one.conclusion for one in result.values()] == ["not detected", "no conclusion"]
    assert result["unfinished"].metrics["still_improving"] == 1


def test_nor_does_one_that_is_improving_only_when_the_defence_is_checked(monkeypatch):
    is_checked = []

    @dataclass(frozen=True, kw_only=True)
    class Late(Harsh):
        def guess(self, view):
            view.log.describe("cut short", still_improving=bool(is_checked))
            return super().guess(view)

    def doubt(scenario, still_fails):
        assert still_fails(scenario)
        is_checked.append(True)
        return "" if still_fails(scenario) else "it may yet succeed"

    monkeypatch.setattr("bodhi_exp.attacks.scoring.conclusion.doubt", doubt)
    result = bodhi_exp.measure_leakage(nn.Identity(), IMAGES, torch.zeros_like, [Late()], size=16)
    assert (result["late"].conclusion, result["late"].doubt) == ("no conclusion", "it may yet succeed")


@given(st.sampled_from(list(REAL_BUDGETS.values())), st.floats(0, 1e4))
def test_a_costly_encoder_is_optimised_through_less(whole, gflops):
    budget = whole.for_encoder(gflops)
    allowed = whole.victims * whole.pixel_steps * whole.encoder_gflops
    assert budget.victims * budget.pixel_steps * gflops <= 1.06 * allowed
    assert budget.victims >= 12 and whole.pictures / 4 <= budget.pictures <= whole.pictures
    assert (budget == whole) or gflops > whole.encoder_gflops


def test_a_log_gets_progress_only_for_long_work(monkeypatch, capsys):
    clock = iter(range(10**6))
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    assert list(progress.track(range(3), "Short", 3)) == [0, 1, 2] and not capsys.readouterr().err
    assert sum(progress.track(range(30), "Long", 30)) == 435
    assert capsys.readouterr().err.splitlines() == [f"Long: {n - 1} of 30 after {n} s" for n in (5, 10, 20)]


def test_a_constant_encoder_leaks_nothing_even_under_inference_mode():
    with torch.inference_mode():
        result = bodhi_exp.measure_leakage(lambda x: torch.zeros(len(x), 8, 4, 4), IMAGES[:4], size=32)
    assert set(result.table.conclusion) == {"no conclusion"} and result["inversion"].metrics["psnr_lead"] <= 0


def test_the_victims_that_are_paid_for_show_every_identity(monkeypatch):
    monkeypatch.setitem(effort.BUDGETS, "standard", replace(effort.BUDGETS["standard"], victims=4))
    people = [number // 6 for number in range(24)]
    found = inverted(small_network(), identities=people)
    assert {people[position] for position in found.reconstructions} == {0, 1, 2, 3}


def test_frames_of_one_person_are_no_baseline_for_each_other():
    truths = [picture for picture in pictures(np.random.default_rng(0), 4) for _ in range(5)]
    score = judge.likeness(SmallJudge(), truths, truths, [0] * 20, [number // 5 for number in range(20)])
    assert len(score.outcomes) == 4 and abs(score.baseline) < 0.1


def test_a_region_that_is_redrawn_withholds_the_credit():
    victims, attack = questions(24)[1::2], Inversion(side=32)
    scorer, truths = (
        Scorer(attack, Scenario(Pipeline(BackboneLayer(PlainBackbone(nn.Identity()), None, CPU)), victims)),
        attack.pixels(victims),
    )
    regions = [torch.from_numpy(one.photo.mask(["person"])[::2, ::2]) for one in victims]
    guesses = [
        torch.where(region, truth, 1 - truth.round()) for region, truth in zip(regions, truths, strict=True)
    ]
    scorer.add_fold(
        Fold(victims, victims, victims, truths), guesses, [Received(torch.zeros(1, 1), None, (1, 1))] * 12
    )
    result = scorer.result()
    assert not result.works and result.region.works and "regions are still redrawn" in result.doubt


def test_a_generated_view_keeps_its_annotation():
    picture = Image.new("RGB", (64, 48), "black")
    picture.paste("white", (10, 5, 40, 30))
    marked = Picture("one", lambda: picture, lambda concepts: np.asarray(picture)[..., 0] > 0)
    for source, view, _ in scenes([Request.of_picture(marked, "one")], 20, (32, 32), "test"):
        mask = with_codes(source, view, []).picture.mask(["person"])
        assert (mask == (np.asarray(view.convert("L")) > 128)).mean() > 0.93


@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_channel_that_is_nearly_always_off_does_not_outweigh_the_others(noise):
    torch.manual_seed(0)
    tokens = torch.randn(2000, 16).relu()
    tokens[:, 0] = 0
    tokens[[3, 900], 0] = 1e-3
    weights = optimisation._SharedSpace.fit(tokens, tokens + noise * torch.randn_like(tokens)).of_tokens.norm(
        dim=1
    )
    assert weights[0] < 10 * weights[1:].median()
