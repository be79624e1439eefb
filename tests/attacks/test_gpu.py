"""Every attack runs on CUDA, and half precision does not make a client look safer than it is."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

from benchmarks import defences
from bodhi_exp.app.config.sources import CONF
from bodhi_exp.attacks.attribute import Attribute
from bodhi_exp.attacks.fora import Fora
from bodhi_exp.attacks.fsha import Fsha
from bodhi_exp.attacks.identity import Identity
from bodhi_exp.attacks.idlg import Idlg
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.legibility import Legibility
from bodhi_exp.attacks.readout import Readout
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scoring.conclusion import judge, main_scores
from bodhi_exp.attacks.span import Span
from bodhi_exp.attacks.text import Text
from bodhi_exp.data.plants import Code, Subject, planted
from bodhi_exp.training.paradigms import Centralized, Federated, Split
from tests.attacks.test_adaptation import MEMORISING, behind
from tests.attacks.test_controls import DATA, PLAIN_MEMBERSHIP, staged
from tests.attacks.test_text import worded
from tests.vlm.tiny import tiny_vlm

FEW, WORDED = {"data": DATA[:32]}, {"data": worded(DATA[:12])}
# Each attack, the kind of model, the paradigm, and the data and the schedule.
CASES = {
    "attribute": (Attribute(), "deep", Centralized(), {}),
    "fora": (Fora(side=32, steps=10), "deep", Split(), FEW),
    "fsha": (Fsha(side=32, steps=4, pilot_steps=4), "deep", Split(), FEW),
    "identity": (Identity(), "deep", Centralized(), FEW),
    "idlg": (Idlg(side=32, steps=20, images=8, candidates=2), "coarse", Federated(), {}),
    "inversion": (Inversion(side=32), "deep", Centralized(), FEW),
    "legibility": (Legibility(side=32), "deep", Centralized(), FEW),
    "membership": (PLAIN_MEMBERSHIP, "deep", Centralized(), MEMORISING),
    "readout": (Readout(practice=32, epochs=1), "deep", Centralized(), FEW),
    "reidentify": (Reidentify(), "deep", Centralized(), FEW),
    "span": (Span(), "coarse", Federated(clients=1), {**WORDED, "steps": 1, "batch_size": 1}),
    "text": (Text(strings=8, shortlist=8), "deep", Split(), WORDED),
}


def subjects(folder):
    for colour in ("red", "green", "blue"):
        (folder / colour).mkdir()
        for number in range(3):
            picture = Image.new("RGB", (16, 16), colour)
            picture.putpixel((number, 0), (255, 255, 255))
            picture.save(folder / colour / f"{number}.png")
    return Subject(root=str(folder), size=(0.6, 0.7))


def scenario_on(tmp_path_factory, name, device, dtype):
    _, kind, paradigm, options = CASES[name]
    vlm = tiny_vlm(tmp_path_factory, kind, dtype=dtype).to(torch.device(device))
    plain = staged(vlm, tmp_path_factory.mktemp(name), paradigm, **options)
    if name not in ("identity", "readout"):
        return plain
    plant = Code(digits=2) if name == "readout" else subjects(tmp_path_factory.mktemp("subjects"))
    return replace(plain, questions=planted(plain.questions, plant, 0), plant=plant)


def test_every_attack_has_a_case():
    assert set(CASES) == {path.stem for path in (CONF / "attack").glob("*.yaml")}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_an_attack_is_as_strong_on_a_gpu_as_on_the_cpu(tmp_path_factory, name):
    attack = CASES[name][0]
    expected = attack.run(scenario_on(tmp_path_factory, name, "cpu", "float32")).main
    for dtype in ("float32", "float16"):
        plain = scenario_on(tmp_path_factory, name, "cuda", dtype)
        result, rounded = attack.run(plain), behind(plain, defences.int8)
        assert result.main.estimate.value >= expected.estimate.low, (dtype, result.main, expected)
        finding = judge(attack, rounded, attack.run(rounded), main_scores(result))
        assert finding.conclusion != "not detected", (dtype, finding)
