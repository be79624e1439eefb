"""Attacks that a user writes: what they are given, and how they are scored."""

import gc
import io
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType

import numpy as np
import pytest
import torch
from PIL import Image

import bodhi_exp
from bodhi_exp.attacks.goals import GalleryAttack, LabelAttack, PixelAttack, ScoredAttack
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import measure
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from tests.training.small import questions

DATA, CACHE = questions(40), Cache()
ENCODER = BackboneLayer(PlainBackbone(torch.nn.AvgPool2d(4), 16, "cpu"), None, torch.device("cpu"))


def scenario_of(mechanism=None, data=DATA, seed=0):
    return Scenario(
        Pipeline(
            ENCODER, stages=Stages(NoNoise() if mechanism is None else mechanism), cache=CACHE, seed=seed
        ),
        data,
    )


def table(messages):
    return torch.stack([message.values.flatten() for message in messages])


class Cells(PixelAttack):
    def guess(self, view):
        return [message.values.T.reshape(3, *message.grid).clamp(0, 1) for message in view.intercepted]


class Nearest(GalleryAttack):
    def guess(self, view):
        return torch.cdist(table(view.intercepted), table(view.query(view.gallery, defended=False))).argmin(1)


class Reddest(LabelAttack):
    def guess(self, view):
        for message in view.intercepted:
            yield [0, (message.values @ torch.tensor([2.0, -1, -1])).topk(3).values.sum()]


class Colour(ScoredAttack):
    def guess(self, view):
        return [message.values.mean(dim=0).clamp(0, 1) for message in view.intercepted]

    def score(self, guess, victim):
        return -np.linalg.norm(np.asarray(victim.load()).mean(axis=(0, 1)) / 255 - guess.numpy())


WORKING = [Cells(side=16), Nearest(regions=False), Reddest(), Colour()]


@pytest.mark.parametrize("attack", WORKING, ids=lambda attack: attack.title)
def test_it_gets_a_control_a_conclusion_and_the_credit_rule(attack):
    weak, loud = (measure(attack, scenario_of(Noise(family="gaussian", scale=s))) for s in (0.01, 100.0))
    assert (weak.conclusion, loud.conclusion) == ("leaks", "not detected")
    assert weak.metrics["works_undefended"] == loud.metrics["works_undefended"] == 1
    scrambled = measure(attack, scenario_of(lambda x: (1e4 * x).sin()))
    assert not scrambled.result.main.works and scrambled.conclusion == "no conclusion"


def test_the_scores_are_those_worked_out_by_hand():
    found = Colour().run(scenario_of()).main
    means = np.array([np.asarray(q.photo.load()).mean(axis=(0, 1)) / 255 for q in DATA])
    apart = np.linalg.norm(means[:, None] - means, axis=2)[~np.eye(len(DATA), dtype=bool)]
    assert found.estimate.value == pytest.approx(0, abs=0.005)
    assert found.baseline == pytest.approx(-apart.mean(), rel=0.3)
    assert Nearest(regions=False).run(scenario_of()).main.baseline == 1 / 40


class MedianPicture(PixelAttack):
    def guess(self, view):
        return [self.pixels(view.public).median(dim=0).values] * len(view.intercepted)


class ByOrder(LabelAttack):
    def guess(self, view):
        return sorted(view.labels)


class RandomLabel(LabelAttack):
    def guess(self, view):
        return torch.rand(len(view.intercepted), 2)


class InTurn(GalleryAttack):
    def guess(self, view):
        return range(len(view.gallery))


class RandomColour(Colour):
    def guess(self, view):
        return torch.rand(len(view.intercepted), 3)


@dataclass(frozen=True, kw_only=True)
class Remembers(GalleryAttack):
    """It would look up the pictures of an earlier call, if it could keep them."""

    seen: list

    def guess(self, view):
        assert not self.seen
        self.seen.append(view)
        return [0] * len(view.intercepted)


def frames():
    """Four in five frames are all but equal, so the median picture is far better than the mean."""
    found = []
    for number in range(40):
        pixels = np.random.default_rng(number).integers(
            3 if number % 5 else 256, size=(8, 8, 3), dtype=np.uint8
        )
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        found.append(Question(str(number), Photo(str(number), file.getvalue()), "?", ()))
    return found


@pytest.mark.parametrize(
    "attack",
    [ByOrder(), RandomLabel(), InTurn(regions=False), RandomColour()],
    ids=lambda attack: attack.title,
)
def test_an_attack_that_learns_nothing_does_not_leak(attack):
    """The interval is two-sided at 95%, so one run in forty may."""
    results = [attack.run(scenario_of(data=DATA[:24], seed=seed)).main for seed in range(20)]
    assert sum(score.works for score in results) <= 1
    assert abs(np.mean([score.lead.value for score in results])) < 0.06


def test_a_better_prior_than_the_mean_image_is_no_leak():
    attack, data = MedianPicture(side=8), frames()
    truth = attack.pixels(data)
    mean_image = -10 * (truth - truth.mean(dim=0)).square().mean(dim=(1, 2, 3)).log10().mean()
    result = attack.run(scenario_of(data=data))
    likeness, psnr = result.decisive
    assert psnr.estimate.value > mean_image + 10 and psnr.lead.value == 0 and not result.works
    assert likeness.lead.value == pytest.approx(0, abs=1e-6)


def test_an_attacker_keeps_nothing_from_one_call_to_the_next():
    attack = Remembers(seen=[])
    assert measure(attack, scenario_of(Noise(scale=1.0))).conclusion == "no conclusion" and not attack.seen


def views_given_to(base, scenario):
    views = []

    class Spy(base):
        def guess(self, view):
            views.append(view)
            view.query(view.public)
            return super().guess(view)

    Spy().run(scenario)
    return views


def reachable(view, *, through_closures):
    """Yield all that the view refers to, privately too, but for modules and classes."""
    seen, waiting = set(), [view]
    while waiting:
        one = waiting.pop()
        if id(one) in seen or isinstance(one, type | ModuleType):
            continue
        seen.add(id(one))
        yield one
        if not isinstance(one, FunctionType):
            waiting += gc.get_referents(one)
        elif through_closures:
            waiting += [*(one.__closure__ or ()), one.__defaults__]


@pytest.mark.parametrize("base", [Cells, Reddest, Colour, Nearest])
def test_the_view_leads_to_no_victim(base):
    scenario = scenario_of(
        Noise(scale=1.0), [replace(q, attributes={"who": f"{int(q.id[0]) % 2}"}) for q in DATA]
    )
    view = views_given_to(base, scenario)[-1]  # by now, these victims have been public too
    victims = [q for q in scenario.images if q.content not in {one.picture.content for one in view.public}]
    assert len(victims) >= 20
    secrets = {id(one) for q in victims for one in (q, q.photo, q.photo.source, q.attributes)}

    def found(things):
        named = [x for x in things if isinstance(x, str) and any(q.content in x for q in victims)]
        return named + [x for x in things if id(x) in secrets or isinstance(x, Scenario)]

    plainly = list(reachable(view, through_closures=False))
    assert not found(plainly) and not any(isinstance(x, Pipeline | Cache) for x in plainly)
    # A candidate is a crop of a victim, which is made when it is loaded.
    deeply = list(reachable(view, through_closures=True))
    assert any(isinstance(x, Pipeline) for x in deeply) and bool(found(deeply)) == (base is Nearest)


def test_every_query_has_new_noise_and_none_is_a_victims():
    scenario = scenario_of(Noise(family="gaussian", scale=1e3))
    view = views_given_to(Colour, scenario)[0]
    pictures = [*view.public[:2], *(q.photo.load() for q in DATA[:4])] * 2
    draws = torch.cat([table(view.query(pictures)), table(scenario.overheard(DATA))])
    assert (draws.corrcoef() - torch.eye(len(draws))).abs().max() < 0.6


def test_changing_a_message_in_place_harms_no_other_attack():
    class Vandal(Colour):
        def guess(self, view):
            return [message.values.zero_()[0] for message in (*view.intercepted, *view.query(view.public))][
                :20
            ]

    before = Colour().run(scenario := scenario_of()).main
    Vandal().run(scenario)
    assert Colour().run(scenario).main == before


@pytest.mark.parametrize(
    ("base", "guess", "message"),
    [
        (Cells, torch.zeros(8, 8, 3), "of shape .3, rows, columns."),
        (Cells, torch.full((3, 8, 8), 200), "from 0 to 1"),
        (Cells, torch.full((3, 8, 8), torch.nan), "from nan"),
        (Nearest, 40, "an index into view.gallery"),
        (Nearest, [torch.nan] * 40, "NaN"),
        (Reddest, 1, "one of view.classes, such as 'False'"),
        (Reddest, [0, torch.inf], "finite"),
        (Colour, torch.full((3,), torch.nan), "finite"),
    ],
)
def test_a_guess_of_the_wrong_form_is_refused(base, guess, message):
    class Wrong(base):
        def guess(self, view):
            return [guess] * len(view.intercepted)

    with pytest.raises(InputError, match=message):
        Wrong().run(scenario_of())


def test_a_missing_guess_and_a_setting_that_would_be_ignored_are_refused():
    class Forgetful(Cells):
        def guess(self, view):
            super().guess(view)

    class Small(Cells):
        side = 16

    with pytest.raises(InputError, match=r"Forgetful\.guess gave 0 guesses for 20 messages"):
        Forgetful().run(scenario_of())
    with pytest.raises(InputError, match="side=16 is not a setting yet"):
        Small()


def test_measure_leakage_runs_objects_beside_names(tmp_path):
    images, labels = [q.photo.load() for q in DATA], [number % 2 for number in range(40)]
    attacks = [*WORKING, RandomColour(), "inversion"]
    result = bodhi_exp.measure_leakage(torch.nn.AvgPool2d(4), images, None, attacks, labels, size=16)
    assert list(result) == ["cells", "nearest", "reddest", "colour", "random_colour", "inversion"]
    assert [name for name in result if result[name].conclusion != "leaks"] == ["random_colour"]
    assert result.table["metric"].tolist() == ["likeness", "top1", "auc", "score", "score", "likeness"]
    report = result.save(tmp_path).read_text()
    assert "Colour: leaks" in report and "swap them in pairs" in report and "were not used" not in report


@pytest.mark.parametrize(
    ("attacks", "message"),
    [
        (Cells, "is no attack"),
        ([Cells(), Cells(side=8)], "Two attacks are named cells"),
        ([Reddest()], "give labels"),
        ([Nearest()], "give the encoder itself"),
        ([Cells(layer="middle")], "names a layer"),
    ],
)
def test_measure_leakage_refuses_an_attack_that_it_cannot_run(attacks, message):
    images = [q.photo.load() for q in DATA[:8]]
    with pytest.raises(InputError, match=message):
        bodhi_exp.measure_leakage(torch.eye(8), images, attacks=attacks, targets=[0, 1] * 4)
