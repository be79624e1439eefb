"""Every attack must beat its baseline on an undefended model, and must not when it is given pure noise."""

from dataclasses import dataclass, replace

import pytest
import torch

from bodhi_exp.attacks.attribute import Attribute
from bodhi_exp.attacks.fora import Fora
from bodhi_exp.attacks.fsha import Fsha
from bodhi_exp.attacks.idlg import Idlg
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.membership import Membership, membership_scores
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import classification
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.geometry import coverage
from bodhi_exp.core.streams import stream
from bodhi_exp.mechanisms.noise import NoNoise
from bodhi_exp.pruning.base import Selection
from bodhi_exp.pruning.baselines import KeepAll, Random
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.paradigms import Centralized, Federated, Split, UShaped
from bodhi_exp.training.schedule import Schedule
from tests.training.small import questions, trained
from tests.vlm.tiny import tiny_vlm

DATA, CACHE = questions(60), Cache()
PLAIN_MEMBERSHIP = Membership(canaries=0, epochs=None, reference=False)


@dataclass(frozen=True)
class PureNoise:
    def apply(self, values, site):
        return 0.02 * torch.from_numpy(site.stream().standard_normal(values.shape))


def staged(
    vlm,
    folder,
    paradigm=None,
    mechanism=None,
    *,
    policy=None,
    place="tokens",
    codec=None,
    adapter=None,
    data=DATA,
    **schedule,
):
    paradigm, stages = (
        paradigm or Centralized(),
        Stages(NoNoise() if mechanism is None else mechanism, codec or Codec(), place),
    )
    pipeline = paradigm.client(VlmPipeline(vlm, policy or KeepAll(), stages, CACHE, adapter=adapter))
    return Scenario(
        pipeline, data, folder, paradigm=paradigm, schedule=Schedule(**schedule), lora=Lora(dropout=0.0)
    )


CASES = [
    (Reidentify(), Centralized(), 0.5),
    (Reidentify(), Split(), 0.5),
    (Inversion(side=32), Centralized(), 6),
    (Inversion(side=32), UShaped(), 6),
    (Fora(side=32, steps=10), Split(), 3),
    (Fsha(side=32, steps=4, pilot_rate=1e-3), Split(), 3),
    (Attribute(), Centralized(), 0.25),
    (Attribute(), Split(), 0.25),
]
NAMES = [f"{attack.title}-{paradigm.name}" for attack, paradigm, _ in CASES]


@pytest.mark.parametrize(("attack", "paradigm", "lead"), CASES, ids=NAMES)
def test_it_clearly_beats_its_baseline_undefended(vlm, tmp_path, attack, paradigm, lead):
    result = attack.run(staged(vlm, tmp_path, paradigm, learning_rate=1e-3))
    assert all(score.works for score in result.decisive) and result.decisive[-1].lead.value > lead, (
        result.decisive
    )


@pytest.mark.parametrize(("attack", "paradigm", "_"), CASES, ids=NAMES)
def test_it_finds_nothing_in_pure_noise(vlm, tmp_path, attack, paradigm, _):
    place = "cut" if isinstance(paradigm, UShaped) else "tokens"
    result = attack.run(staged(vlm, tmp_path, paradigm, PureNoise(), place=place, learning_rate=1e-3))
    assert not result.works and not (result.region and result.region.works), result.scores


def test_membership_finds_what_was_memorised_and_nothing_in_noise(vlm, tmp_path):
    data = [replace(q, text=f"{q.id}?", answers=(f"{stream(0, q.id).integers(100)}",)) for q in DATA]
    scenario = staged(vlm, tmp_path, data=data, rounds=1, steps=60, batch_size=10, learning_rate=5e-3)
    result = PLAIN_MEMBERSHIP.run(scenario)
    assert result.main.works and result.main.estimate.value > 0.85 and result.figures["questions"] == 60
    rng = stream(0, "noise")
    scores = membership_scores(rng.exponential(size=60), rng.exponential(size=60))
    assert not classification([0, 1] * 30, scores, range(60))[0].works


def test_membership_finds_nothing_where_the_images_were_all_that_differed(vlm, tmp_path):
    scenario = staged(
        vlm, tmp_path, mechanism=PureNoise(), rounds=1, steps=30, batch_size=10, learning_rate=5e-3
    )
    assert not PLAIN_MEMBERSHIP.run(scenario).main.works


@pytest.mark.parametrize(
    "paradigm", [Split(per_client=True), UShaped(cut=2, per_client=True)], ids=["split", "u_shaped"]
)
def test_fsha_steers_the_client_toward_its_decoder(vlm, tmp_path, paradigm):
    attack = Fsha(side=16, steps=80, pilot_steps=30, pilot_rate=1e-3)
    found = attack.run(staged(vlm, tmp_path, paradigm, learning_rate=1e-3)).metrics()
    assert found["psnr_pilot"] > found["psnr"] > found["psnr_unsteered"] + 2
    assert found["psnr_over_passive_lead"] == pytest.approx(found["psnr"] - found["psnr_passive"])


def test_fora_never_queries_the_client_and_makes_up_for_its_adapter(vlm, tmp_path, monkeypatch):
    adapter = trained(vlm, tmp_path, Split(clients=1), learning_rate=0.01).adapters(2)[""]
    send, tuned_on = VlmPipeline.send, []

    def spied(self, requests):
        tuned_on.extend(one.picture.content for one in requests if self.adapter)
        return send(self, requests)

    monkeypatch.setattr(VlmPipeline, "send", spied)
    result = Fora(side=32, steps=150).run(staged(vlm, tmp_path, Split(), adapter=adapter))
    assert sorted(tuned_on) == sorted(question.content for question in DATA)  # each once, as a victim
    assert result.main.works and result.metrics()["psnr_over_untrained_lead_low"] > 0


@pytest.mark.parametrize("mechanism", [None, PureNoise()], ids=["undefended", "pure noise"])
def test_idlg_beats_its_baseline_only_undefended(tmp_path_factory, tmp_path, mechanism):
    scenario = staged(tiny_vlm(tmp_path_factory, "coarse"), tmp_path, Federated(), mechanism)
    attack = Idlg(side=32, steps=10 if mechanism else 40, images=10, candidates=1, earlier_steps=0)
    result = attack.run(scenario)
    assert result.works == (result.metrics()["psnr_lead"] > 1.5) == (mechanism is None), result.decisive


def test_idlg_recovers_the_answer(vlm, tmp_path):
    result = Idlg(side=32, steps=1, images=12).run(staged(vlm, tmp_path, Federated(exact=True)))
    assert result.figures["answers_recovered"] == 1 > 0.7 > result.figures["answers_recovered_baseline"]


def test_positions_that_are_not_sent_stay_hidden(vlm, tmp_path):
    scenario = staged(vlm, tmp_path, policy=Random(ratio=0.5, keep_positions=False))
    assert all(sent.cells is None and len(sent.values) == 32 for sent in scenario.intercept(DATA[:3]))
    assert Reidentify().run(scenario).main.works


def test_a_question_that_gives_the_attribute_away_earns_the_attack_nothing(vlm, tmp_path):
    data = [replace(q, text="Who is it?" if n % 2 else "Where is that place?") for n, q in enumerate(DATA)]
    scenario = staged(vlm, tmp_path, mechanism=PureNoise(), data=data)
    own, neutral = Attribute(question=None).run(scenario), Attribute().run(scenario)
    assert own.metrics()["auc"] == own.metrics()["auc_question_only"] == 1 and not own.main.works
    assert neutral.metrics()["auc_question_only"] == 0.5 and neutral.metrics()["auc"] < 0.7


@dataclass(frozen=True, kw_only=True)
class DropsThePerson(Random):
    def select(self, view):
        mask = next((q.photo.mask(["person"]) for q in DATA if q.content == view.picture.origin), None)
        return Selection(torch.arange(64) if mask is None else (coverage(mask, (8, 8)) < 0.5).nonzero()[:, 0])


def test_a_hole_of_the_regions_shape_is_what_matches_it_in_pure_noise(vlm, tmp_path):
    holed, whole = (
        Reidentify(crop=0.95)
        .run(staged(vlm, tmp_path, mechanism=PureNoise(), policy=policy, data=DATA[:32]))
        .metrics()
        for policy in (DropsThePerson(), KeepAll())
    )
    assert holed["top1_region_mask_only_low"] > holed["top1_region_baseline"] == 1 / 16
    assert holed["top1_region"] == pytest.approx(holed["top1_region_mask_only"], abs=0.2)
    assert whole["top1_region_mask_only"] == 1 / 16
