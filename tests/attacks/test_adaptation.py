"""The contract of every attack: a defence that loses little earns no credit, and overwhelming noise leaves chance."""

from dataclasses import replace

import pytest
import torch

from benchmarks import defences
from bodhi_exp.app.config.sources import CONF
from bodhi_exp.attacks.attribute import Attribute
from bodhi_exp.attacks.fora import Fora
from bodhi_exp.attacks.fsha import Fsha
from bodhi_exp.attacks.identity import Identity
from bodhi_exp.attacks.idlg import Idlg
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.pixels.reconstruction import Reconstruction
from bodhi_exp.attacks.readout import Readout
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import judge, main_scores
from bodhi_exp.attacks.span import Span
from bodhi_exp.attacks.text import Text
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.backbones.timm_models import Timm
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.streams import stream
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.vqa.selection import questions_or_photos
from bodhi_exp.training.paradigms import Centralized, Federated, Split
from tests.attacks.test_controls import DATA, PLAIN_MEMBERSHIP, staged
from tests.attacks.worded import worded
from tests.training.small import shaded
from tests.vlm.tiny import tiny_vlm

CANARIES = [replace(q, text=f"{q.id}?", answers=(f"{stream(0, q.id).integers(100)}",)) for q in DATA[:40]]
MEMORISING = {"data": CANARIES, "rounds": 1, "steps": 30, "batch_size": 10, "learning_rate": 5e-3}
SHADES = [
    replace(q, photo=shaded(n % 4, n), attributes={"folder": str(n % 4)}) for n, q in enumerate(DATA[:24])
]
ATTACKS = {
    "readout": (Readout(questions=["What?"]), Centralized(), {"data": DATA[:32]}),
    "text": (Text(strings=4, shortlist=4), Split(), {"data": worded(DATA[:8])}),
    "span": (Span(), Federated(clients=1), {"data": worded(DATA[:11]), "steps": 1, "batch_size": 1}),
    "identity": (Identity(), Centralized(), {"data": SHADES}),
    "reidentify": (Reidentify(), Centralized(), {"data": DATA[:20]}),
    "inversion": (Inversion(side=32), Centralized(), {"data": DATA[:32]}),
    "attribute": (Attribute(), Centralized(), {}),
    "fora": (Fora(side=32, steps=10), Split(), {"data": DATA[:24]}),
    "fsha": (Fsha(side=32, steps=4), Split(), {"data": DATA[:24]}),
    "idlg": (Idlg(side=32, steps=10, images=8, candidates=1, earlier_steps=0), Federated(), {}),
    "membership": (PLAIN_MEMBERSHIP, Centralized(), MEMORISING),
}
# Noise on the tokens leaves the words, so these have controls of their own.
OF_THE_TEXT = ("membership", "text", "span")
USUAL = [defences.rotation, defences.projection, defences.token_shuffle, defences.int8]


def behind(plain, defence):
    return replace(plain, pipeline=replace(plain.pipeline, stages=Stages(defence)), control=plain)


def is_at_chance(score):
    """A 95% interval misses one time in forty, and these tests are many: allow half as much again."""
    return score.lead.value <= score.margin + 1.5 * (score.lead.value - score.lead.low)


@pytest.fixture(scope="module")
def against(tmp_path_factory):
    """Return a function from an attack's name and a defence to the finding."""
    controls = {}

    def run(name, defence):
        attack, paradigm, options = ATTACKS[name]
        # Undoing a message of one row takes the cube of its size, so that defence gets the model with few tokens.
        kind = (
            "coarse"
            if name in ("idlg", "span", "membership") or defence is defences.scrambled_vector
            else "deep"
        )
        if (name, kind) not in controls:
            model = tiny_vlm(tmp_path_factory, kind)
            plain = staged(model, tmp_path_factory.mktemp(name), paradigm, **options)
            controls[name, kind] = plain, main_scores(attack.run(plain))
        plain, scores = controls[name, kind]
        assert next(iter(scores.values())).works, scores
        scenario = behind(plain, defence)
        return judge(attack, scenario, attack.run(scenario), scores)

    return run


def test_the_contract_covers_every_attack():
    # The small models' pictures are too small for print, so test_legibility.py holds that attack to the same.
    assert {*ATTACKS, "legibility"} == {path.stem for path in (CONF / "attack").glob("*.yaml")}


@pytest.mark.parametrize("defence", USUAL)
@pytest.mark.parametrize("name", ATTACKS)
def test_a_defence_that_loses_little_is_never_credited(against, name, defence):
    finding = against(name, defence)
    # These tokens do not carry their positions, so a shuffle stops a reconstruction; and gradient matching is weak.
    # A random decoder's answers turn on every channel and on the order.
    may_fail = (
        name == "idlg"
        or (name == "readout" and defence in (defences.projection, defences.token_shuffle))
        or (defence is defences.token_shuffle and isinstance(ATTACKS[name][0], Reconstruction))
    )
    assert finding.conclusion == "leaks" or (may_fail and finding.conclusion == "no conclusion"), finding


@pytest.mark.parametrize("name", [name for name in ATTACKS if name not in OF_THE_TEXT])
def test_overwhelming_noise_leaves_the_baseline(against, name):
    finding = against(name, defences.overwhelming_noise)
    assert is_at_chance(finding.result.main) and finding.restored_share < 0.05 and not finding.doubt, finding


@pytest.mark.parametrize("defence", [d for d in defences.LOSE_LITTLE if d not in USUAL])
@pytest.mark.parametrize("name", ["reidentify", "inversion", "attribute"])
def test_nor_is_any_other_change_of_form(against, name, defence):
    finding = against(name, defence)
    allowed = ["leaks"] if name == "reidentify" else ["leaks", "no conclusion"]
    assert finding.conclusion in allowed, finding


@pytest.mark.parametrize("name", ["reidentify", "inversion", "attribute"])
def test_a_cipher_stops_the_attack_and_earns_nothing(against, name):
    finding = against(name, defences.cipher)
    assert not finding.result.main.works and finding.conclusion == "no conclusion"
    assert "may only encode" in finding.doubt


def test_no_credit_while_decoding_restores_what_the_attack_needs(vlm):
    attack, scenario = Inversion(side=32), behind(staged(vlm, None, data=DATA[:32]), defences.rotation)
    controls = main_scores(attack.run(scenario.undefended))
    failure = attack.run(behind(scenario.undefended, defences.overwhelming_noise))
    finding = judge(attack, scenario, failure, controls)
    assert finding.conclusion == "no conclusion" and "restores" in finding.doubt
    assert finding.restored_share > 0.99


@pytest.fixture(scope="module")
def resnet(real_data, real_weights):
    real_weights("timm/resnet18.a1_in1k")
    photos = questions_or_photos(Coco(root=str(real_data / "coco"), limit=24, regions="none"))
    encoder = BackboneLayer(Timm(name="timm/resnet18.a1_in1k", device="cpu"), None, torch.device("cpu"))
    return Scenario(Pipeline(encoder), photos)


@pytest.mark.parametrize("defence", [*USUAL, defences.overwhelming_noise])
def test_a_real_resnets_features_are_found_behind_all_but_noise(resnet, defence):
    score = Reidentify().run(behind(resnet, defence)).main
    assert score.estimate.value >= 0.9 if defence in USUAL else is_at_chance(score)
