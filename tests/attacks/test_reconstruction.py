"""The reconstruction attacks' public images, decoders and baselines."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from bodhi_exp.attacks import idlg
from bodhi_exp.attacks.finetuning.matching import scaled_gradient
from bodhi_exp.attacks.fora import Fora
from bodhi_exp.attacks.fsha import Fsha
from bodhi_exp.attacks.idlg import Idlg
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.decoder import Decoder, to_patches
from bodhi_exp.attacks.pixels.reconstruction import Fold
from bodhi_exp.attacks.pixels.scorer import Scorer
from bodhi_exp.attacks.pixels.substitute import from_pixels
from bodhi_exp.attacks.scoring.conclusion import Finding, main_scores
from bodhi_exp.attacks.secrets.code_reader import CodeReader
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.identity import describe
from bodhi_exp.data.plants import Code, planted
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.training.client import Client
from bodhi_exp.training.paradigms import Federated, Split
from tests.attacks.test_controls import DATA, PureNoise, staged
from tests.training.small import scene
from tests.vlm.tiny import tiny_vlm

FEW = DATA[:12]


@pytest.fixture
def randn():
    return partial(torch.randn, generator=torch.Generator().manual_seed(0))


def on_grid(tokens):
    return [Received(values, torch.arange(16), (4, 4)) for values in tokens]


def test_the_pool_adds_pictures_and_views_but_no_copy_of_a_victim(vlm, tmp_path):
    scenario, attack = (
        staged(vlm, None, data=DATA[:4]),
        Inversion(side=16, public_images=str(tmp_path), views=1),
    )
    scene(0)[0].save(tmp_path / "same.png")
    scene(1)[0].resize((96, 80)).save(tmp_path / "resized.jpg", quality=90)
    with pytest.raises(InputError, match="only the data set's own images"):
        replace(attack).run(scenario)
    before = describe(replace(attack), code=False)
    for seed in range(100, 108):
        scene(seed)[0].save(tmp_path / f"{seed}.png")
    assert describe(attack, code=False) != before  # so no undefended score is reused
    for fold in attack.folds(scenario):
        sources = [question.photo.original.name for question in fold.public]
        assert set(sources) == {q.photo.name for q in fold.peers} | {f"{n}.png" for n in range(100, 108)}
        assert sources[::2] == sources[1::2] and len({q.content for q in fold.public}) == 20
    pooled, alone = attack.run(scenario), Inversion(side=16).run(scenario)
    assert pooled.figures["public_images"] == 20 and pooled.metrics()["psnr"] > alone.metrics()["psnr"] + 1


@pytest.mark.usefixtures("real_decoder")
@pytest.mark.parametrize("form", ["non-linear", "linear", "noise"])
def test_the_network_counts_only_where_it_helps(monkeypatch, randn, form):
    images = torch.sigmoid(randn(120, 3, 4, 4))
    colours = to_patches(images, (4, 4), 1)
    tokens = {"non-linear": colours * randn(120, 16, 1).sign(), "linear": colours, "noise": randn(120, 16, 3)}
    sent = on_grid(tokens[form])

    def error():
        decoder = Decoder(
            sent[20:], images[20:], steps=120 if form == "non-linear" else 20, device=torch.device("cpu")
        )
        return (torch.stack([decoder(one) for one in sent[:20]]) - images[:20]).square().mean()

    both = error()
    monkeypatch.setattr("bodhi_exp.attacks.pixels.decoder._FEWEST_FOR_NETWORK", 1000)
    assert both < (0.9 if form == "non-linear" else 1.02) * error() + 1e-6


def test_knowing_the_organ_alone_is_no_lead_and_earns_a_defence_no_credit(vlm):
    # Each "organ" is one picture, and the attacker returns it exactly.
    scans = [replace(DATA[n % 2], attributes={"organ": f"organ {n % 2}"}) for n in range(8)]
    attack = Inversion(side=16, judge=None)
    scorer, images = Scorer(attack, staged(vlm, None)), attack.pixels(scans)
    scorer.add_fold(Fold(scans, scans, scans, images), images, on_grid(torch.zeros(8, 16, 1)), padded=False)
    result = scorer.result()
    assert result.main.lead.value == 0 and result.metrics()["psnr_over_all_organs_lead_low"] > 10
    undefended = main_scores(attack.run(staged(vlm, None, data=FEW)))
    assert "organ" in result.doubt
    assert Finding(attack, result, undefended, doubt=result.doubt).conclusion == "no conclusion"


def test_a_client_that_ignores_fsha_leaks_as_under_passive_inversion(vlm, tmp_path):
    result = Fsha(side=16, steps=1).run(staged(vlm, tmp_path, Split(), data=FEW, learning_rate=1e-12))
    found = result.metrics()
    assert [found["psnr_passive"], found["psnr_unsteered"]] == pytest.approx([found["psnr"]] * 2, abs=1e-3)
    assert (
        result.main.works and "passive inversion" in result.doubt
    )  # had it failed, nothing would be credited


def test_fsha_steers_in_half_precision_as_in_full(tmp_path_factory, tmp_path, monkeypatch):
    model, zeros = tiny_vlm(tmp_path_factory, dtype="float16"), []
    backward = torch.Tensor.backward

    def spied(self, gradient=None, **options):
        zeros.extend(
            [] if gradient is None else [(gradient[gradient.any(dim=1)].abs() < 6e-5).float().mean()]
        )
        backward(self, gradient, **options)

    def gain(model):
        scenario = staged(model, tmp_path / str(model.dtype), Split(), data=FEW, learning_rate=1e-2)
        found = Fsha(side=16, steps=2).run(scenario).metrics()
        return found["psnr"] - found["psnr_unsteered"]

    expected = gain(tiny_vlm(tmp_path_factory))
    monkeypatch.setattr(torch.Tensor, "backward", spied)
    assert gain(model) == pytest.approx(expected, rel=0.2) and max(zeros) < 0.01


@pytest.mark.parametrize(
    "attack", [Fsha(side=16, steps=1), Fora(side=16, steps=0, tune=True)], ids=["fsha", "fora"]
)
def test_a_client_can_train_unpruned_and_prune_afterwards(vlm, tmp_path, monkeypatch, attack):
    counts, accumulate = [], Client.accumulate

    def spied(self, *arguments):
        loss, batch = accumulate(self, *arguments)
        counts.append(int(batch.is_visual[0].sum()))
        return loss, batch

    monkeypatch.setattr(Client, "accumulate", spied)
    scenario = staged(
        vlm, tmp_path, Split(clients=1), policy=Random(ratio=0.5), data=DATA[:4], rounds=1, steps=1
    )
    for pruned in (True, False):
        assert "psnr_dropped" in replace(attack, prune_in_training=pruned).run(scenario).metrics()
    assert counts == [32, 64]


def test_foras_other_substitute_needs_none_of_the_clients_weights(vlm, tmp_path, monkeypatch, randn):
    # Three skewed colours of unlike spread, behind a secret rotation.
    colours = randn(40, 3, 4, 4).square() * torch.tensor([0.2, 0.1, 0.05])[:, None, None]
    images = torch.nn.functional.interpolate(colours, scale_factor=8)
    tokens = colours.flatten(2).mT @ torch.linalg.qr(randn(3, 3))[0]
    guessed = torch.stack([one.values for one in from_pixels(images[:20], on_grid(tokens[20:]))])
    assert (guessed - tokens[:20]).square().mean() < 0.1 * tokens.var(dim=(0, 1)).mean()

    send, seen = VlmPipeline.send, []
    monkeypatch.setattr(VlmPipeline, "send", lambda self, requests: seen.append(1) or send(self, requests))
    result = Fora(side=16, steps=1, substitute="scratch").run(staged(vlm, tmp_path, Split(), data=FEW))
    assert len(seen) == len(FEW) and result.doubt


def test_idlg_averages_the_gradients_of_repeated_queries(vlm, tmp_path, monkeypatch):
    averaged = []
    monkeypatch.setattr(idlg, "recover_answer", lambda observed, *_: averaged.append(observed) or "")
    monkeypatch.setattr(idlg, "recover_tokens", lambda *given, half: given[3].usual(given[4]))
    gradients, gradient_of = [], idlg.gradient_of
    monkeypatch.setattr(
        idlg, "gradient_of", lambda *given: gradients.append(gradient_of(*given)) or gradients[-1]
    )
    scenario = replace(staged(vlm, tmp_path, Federated(), PureNoise(), data=FEW), queries=3)
    Idlg(side=16, images=1, earlier_steps=0).run(scenario)
    name = list(averaged[0])[-1]
    draws = torch.stack([one[name] for one in gradients[:3]])
    assert len(draws.unique(dim=0)) == 3 and torch.allclose(averaged[0][name], draws.mean(dim=0), atol=1e-7)


@pytest.mark.parametrize("size", [1e-9, 100.0])
def test_a_half_precision_gradient_neither_vanishes_nor_overflows(size):
    values = torch.ones(2, requires_grad=True)
    (gradient,) = scaled_gradient(values.half().float().sum() * size, [values], half=True, create_graph=False)
    assert gradient.tolist() == pytest.approx([size] * 2, rel=0.01, abs=0)


@pytest.mark.parametrize(
    ("attack", "paradigm"),
    [
        (Fora(side=16, steps=1), Split()),
        (Fsha(side=16, steps=1), Split()),
        (Idlg(side=16, steps=1), Federated()),
    ],
    ids=["fora", "fsha", "idlg"],
)
def test_a_planted_code_that_is_read_shows_a_leak_by_itself(vlm, tmp_path, monkeypatch, attack, paradigm):
    plant = Code(digits=3)
    scenario = replace(staged(vlm, tmp_path, paradigm, data=planted(DATA[:8], plant, 0)), plant=plant)
    truths = [victim.photo.secret.text for victim in next(attack.folds(scenario)).victims]
    monkeypatch.setattr(CodeReader, "__call__", lambda self, messages, digits: truths[: len(messages)])
    result = attack.run(scenario)
    blurred = replace(result, scores=[replace(s, margin=1e9) if s.margin else s for s in result.scores])
    assert result.metrics()["recovered"] == 1 and [one.truth for one in result.examples] == truths
    assert blurred.works and attack.in_words(blurred) == "read print"


@pytest.mark.parametrize(
    "attack", [Fora(side=16, steps=0, tune=True), Fsha(side=16, steps=1)], ids=["fora", "fsha"]
)
def test_no_credit_where_only_the_attacks_own_reader_fails(vlm, tmp_path, monkeypatch, attack):
    plant = Code(digits=3)
    data = planted(DATA[:8], plant, 0)
    scenario = staged(vlm, tmp_path, Split(clients=1), PureNoise(), data=data, rounds=1, steps=1)
    truths = [victim.photo.secret.text for victim in next(attack.folds(scenario)).victims]
    readings = iter([["---"] * len(truths), truths])
    monkeypatch.setattr(CodeReader, "after", lambda *_: CodeReader(vlm, None))
    monkeypatch.setattr(CodeReader, "__call__", lambda *_: next(readings))
    result = attack.run(replace(scenario, plant=plant))
    assert not result.works and "plain read-out" in result.doubt
