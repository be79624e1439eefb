"""The read-out attack: planted codes on the real model, and questions on the small ones."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks.defences import rotation
from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.readout import Readout
from bodhi_exp.attacks.scoring.code_scores import code_scores
from bodhi_exp.attacks.scoring.conclusion import judge
from bodhi_exp.attacks.scoring.rates import in_pairs, paired_rate
from bodhi_exp.attacks.scoring.scores import hit_rate
from bodhi_exp.attacks.secrets.asking import AskingServer, closed_up, filled_in, readings, with_holes
from bodhi_exp.attacks.secrets.code_reader import CodeReader
from bodhi_exp.attacks.secrets.practice import practice_photos
from bodhi_exp.attacks.secrets.spelling import digit_likelihoods, spell
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.geometry import coverage
from bodhi_exp.core.streams import stream
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import Address, Code, planted
from bodhi_exp.data.sample import Sample
from bodhi_exp.data.vqa.selection import questions_or_photos
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.annotated import Annotated
from bodhi_exp.pruning.base import Selection
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.redaction.annotations import Annotations
from bodhi_exp.reporting.attack import lead_of
from bodhi_exp.training.paradigms import Split
from bodhi_exp.vlm.answers import Answer, Answerer
from bodhi_exp.vlm.scoring import exact_match
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix
from bodhi_exp.vlm.smolvlm import SmolVlm
from tests.attacks.test_controls import DATA, PureNoise, staged
from tests.training.small import questions


def with_codes(vlm, count=24, digits=2, **options):
    plant = Code(digits=digits)
    return replace(staged(vlm, None, data=planted(DATA[:count], plant, 0), **options), plant=plant)


def test_the_real_model_reads_planted_codes_but_not_from_noise(real_weights):
    real_weights(SmolVlm.name)
    vlm, victims = SmolVlm(), planted(questions_or_photos(Sample(limit=4)), Code(), 0)
    pipeline = VlmPipeline(vlm)
    reader, truths = CodeReader(vlm, with_holes), [victim.photo.secret.text for victim in victims[:2]]
    sent = [pipeline.visual(Request.of(victim)) for victim in victims[:2]]
    clean, noise = (
        [one.passage.values for one in sent],
        [PureNoise().apply(one.passage.values, one.site) for one in sent],
    )
    for tokens, recovered in ((clean, 2), (noise, 0)):
        messages = [Received(values.float(), torch.arange(64), (8, 8)) for values in tokens]
        assert sum(map(str.__eq__, reader(messages, 6), truths)) == recovered


def test_spelling_takes_the_digit_that_the_prompts_find_likeliest(vlm):
    tokens = torch.randn(3, 5, 32, generator=torch.Generator().manual_seed(0))
    votes = [
        [Prompt(VisualPrefix.of(own), text) for text in ("What?", "Which one?")[:n]]
        for own, n in zip(tokens, (2, 1, 2), strict=True)
    ]
    for group, code in zip(votes, spell(vlm, votes, "ID", 3), strict=True):
        for place in range(3):  # with no cache of keys, and the stock loss's own sequence
            tries = [code[:place] + digit for digit in "0123456789"]
            chances = sum(digit_likelihoods(vlm, [one] * 10, "ID", tries)[:, -1].exp() for one in group)
            assert (
                chances.sum() == pytest.approx(len(group), abs=1e-4)
                and str(int(chances.argmax())) == code[place]
            )


class Spelled:
    """A defence that gives the code away, in a form that the decoder was never trained on."""

    def __init__(self, scenario, practice):
        pipeline, photos = scenario.pipeline, [*(q.photo for q in scenario.images), *practice]
        tokens = (pipeline.view(Picture.of(photo), "").encoded.tokens for photo in photos)
        self.codes = {
            float(one.sum()): int(photo.secret.text) for one, photo in zip(tokens, photos, strict=True)
        }

    def __call__(self, tokens):
        code = self.codes.get(float(tokens[0].sum()), 0)
        return torch.from_numpy(stream(0, code).standard_normal(32, dtype=np.float32)).expand_as(tokens)


def test_a_tuned_decoder_reads_what_the_untuned_one_cannot(vlm):
    plain = with_codes(vlm, digits=1)
    leaky = Spelled(plain, practice_photos(plain.pipeline.stages.public.photos, plain.plant, 80))
    scenario = replace(plain, pipeline=replace(plain.pipeline, stages=Stages(leaky)))
    untuned, tuned = (Readout(practice=80, epochs=epochs).run(scenario) for epochs in (0, 6))
    assert not untuned.main.works and tuned.main.works and tuned.figures["decoder_tuned"] == 1
    assert [one.truth for one in tuned.examples] == [q.photo.secret.text for q in scenario.images[:6]]


def test_no_code_is_read_from_pure_noise(vlm):
    result = Readout(practice=32, epochs=1).run(with_codes(vlm, mechanism=PureNoise()))
    assert not any(score.works for score in result.scores) and not result.doubt
    assert result.metrics()["digit_accuracy_baseline"] == 0.1 and result.main.baseline >= 0.01


def test_a_code_that_is_read_in_part_credits_no_defence(vlm, monkeypatch):
    scenario = with_codes(vlm, digits=3, policy=Random())
    halves = [q.photo.secret.text[:2] + str((int(q.photo.secret.text[2]) + 1) % 10) for q in scenario.images]
    monkeypatch.setattr(CodeReader, "__call__", lambda *_: halves)
    attack, controls = Readout(practice=16), {"recovered": hit_rate("recovered", [True] * 24, 1e-3)}
    result = attack.run(scenario)
    assert result.main.estimate.value == 0 and result.metrics()["digit_accuracy"] == pytest.approx(2 / 3)
    assert judge(attack, scenario, result, controls).conclusion == "no conclusion"
    assert judge(attack, scenario, replace(result, doubt=""), controls).conclusion == "not detected"


@pytest.mark.parametrize(("known", "share"), [(slice(None), 1), (slice(1, 2), 0.25), (slice(0), 0)])
def test_an_address_scores_by_its_secret_words(vlm, monkeypatch, known, share):
    scenario = replace(staged(vlm, None, data=planted(DATA[:16], Address(), 0)), plant=Address())
    sent = scenario.overheard(scenario.images)
    labels = {
        float(one.values.sum()): q.photo.secret.text for one, q in zip(sent, scenario.images, strict=True)
    }

    def answer(self, prompts):
        texts = (labels[float(prompt.visual.tokens.sum())] for prompt in prompts)
        return [Answer(" ".join([*text.split()[known], "Road"]), 0) for text in texts]

    monkeypatch.setattr(Answerer, "__call__", answer)
    result = Readout().run(scenario)
    score = result.main
    assert "not tuned" in result.doubt
    assert score.estimate.value == share and score.baseline < 0.1 and score.works == bool(share)


def test_addresses_that_are_all_blanked_leave_no_doubt(vlm):
    scenario = replace(staged(vlm, None, data=planted(DATA[:4], Address(), 0)), plant=Address())
    blanking = replace(scenario.pipeline, redaction=Annotations(concepts="secret"))
    assert not Readout().run(replace(scenario, pipeline=blanking)).doubt


def test_a_code_that_is_read_one_place_too_early_still_counts():
    truths = [f"{number:06}" for number in stream(0, "codes").integers(10**6, size=30)]
    whole, in_place, pairs = code_scores([truth[1:] + "0" for truth in truths], truths)
    assert not whole.works and not in_place.works and pairs.works and pairs.estimate.value >= 0.8


def test_the_attackers_pictures_are_pruned_though_they_lack_one_of_the_concepts(vlm):
    scenario = with_codes(vlm, count=4, policy=Annotated(concepts=["secret", "person"]))
    (photo,) = practice_photos(Sample(limit=1).photos(), scenario.plant, 1)
    (sent,) = scenario.oracle.query([Request(Picture.of(photo), "What?", "own")])
    assert sent.mask.bool().equal(coverage(photo.mask(["secret"]), (8, 8)) == 0)


def test_many_questions_about_one_image_do_not_hide_a_rotation(vlm):
    attack = Readout(questions=[f"{number}?" for number in range(16)])
    assert attack.run(staged(vlm, None, mechanism=rotation, data=DATA[:12])).main.estimate.value > 0.9


def test_an_answer_that_is_only_reworded_credits_no_defence(vlm, monkeypatch):
    def answer(self, prompts):
        return [Answer(f"{len(p.visual.tokens)} {float(p.visual.tokens[0, 0])}", 0) for p in prompts]

    monkeypatch.setattr(Answerer, "__call__", answer)
    monkeypatch.setattr("bodhi_exp.attacks.readout._best_reading", lambda *_: with_holes)
    result = Readout(questions=["Who?"]).run(
        staged(vlm, None, policy=OnlyForRed(), data=[replace(q, text="Why?") for q in DATA[:24]])
    )
    assert result.main.estimate.value == 0 and result.doubt == "the answers are only reworded"


@pytest.fixture(scope="module")
def answered(vlm):
    """Two questions about each image, whose right answers are the model's own."""
    asked = questions(24, each=2)
    answers = Evaluator(asked).records(staged(vlm, None).pipeline)["prediction"]
    return [replace(q, answers=(answer,)) for q, answer in zip(asked, answers, strict=True)]


@dataclass(frozen=True, kw_only=True)
class OnlyForRed(Random):
    def select(self, view):
        return Selection(torch.arange(64 if "red" in view.question else 1))


def test_the_other_questions_are_asked_of_what_was_sent_for_one(vlm, answered):
    whole = Readout().run(staged(vlm, None, data=answered))
    assert whole.main.estimate.value == 1 and whole.main.works and whole.figures["unasked_gap"] == 0
    pipeline = (scenario := staged(vlm, None, data=answered, policy=OnlyForRed())).pipeline
    own = Evaluator(answered).records(pipeline)["score"].mean()
    swapped = [
        vlm.generate(
            [replace(pipeline.prompt(pipeline.visual(Request.of(answered[n ^ 1]))), question=q.text)]
        )[0]
        for n, q in enumerate(answered)
    ]
    expected = np.mean([exact_match(text, q.answers) for text, q in zip(swapped, answered, strict=True)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bodhi_exp.attacks.readout._best_reading", lambda *_: with_holes)
        metrics = Readout().run(scenario).metrics()
    assert metrics["recovered"] == pytest.approx(expected) and metrics["asked_accuracy"] == pytest.approx(own)


def test_listed_questions_are_read_across_a_cut_but_not_from_noise(vlm):
    attack, data = Readout(questions=["What?", "Is it red?"]), DATA[:32]
    plain, noise = (
        attack.run(staged(vlm, None, Split(cut=1), one, data=data)) for one in (None, PureNoise())
    )
    assert plain.main.works and plain.figures["questions"] == 64 and not noise.main.works


def test_holes_are_left_closed_or_filled(vlm):
    one = Received(torch.tensor([[4.0], [2.0]]), torch.tensor([2, 0]), (1, 3))
    assert with_holes(one).tokens.tolist() == [[2], [4]] and with_holes(one).positions.tolist() == [0, 2]
    assert closed_up(one).span == 2 and filled_in(one).tokens.tolist() == [[2], [3], [4]]
    public = list(map(Request.of, DATA[:8]))
    assert (
        len(list(readings(AskingServer.of(staged(vlm, None, policy=Random(), data=DATA[:8])), public))) == 3
    )


@pytest.mark.parametrize("count", [2, 3, 8, 9])
def test_every_image_is_its_groups_partner_once(count):
    pairs = in_pairs(names := list("abcdefghi"[:count]))
    assert sorted(partner for partner, _ in pairs.values()) == names
    assert all(partner != name and pairs[partner][1] == group for name, (partner, group) in pairs.items())


@pytest.mark.parametrize("images", [8, 40])
@pytest.mark.parametrize("rate", [0.03, 0.5])
def test_the_intervals_hold_under_the_null(images, rate):
    rng, pairs = stream(0, "null"), np.arange(images) // 2
    leads = [
        paired_rate("", *(rng.random((2, images)) < rate).astype(float), [1] * images, pairs).lead
        for _ in range(150)
    ]
    guesses = ["111111" if rng.random() < rate else f"{rng.integers(10**6):06}" for _ in range(images)]
    scores = [code_scores(guesses, [f"{n:06}" for n in rng.integers(10**6, size=images)]) for _ in range(150)]
    for found in (leads, *([row[n].lead for row in scores] for n in range(3))):
        assert np.mean([lead.low <= 0 <= lead.high for lead in found]) >= 0.93
        assert all(lead.low < lead.high for lead in found)


def test_a_code_that_is_read_in_full_is_in_no_doubt(vlm, monkeypatch):
    scenario = with_codes(vlm, digits=3)
    monkeypatch.setattr(CodeReader, "__call__", lambda *_: [q.photo.secret.text for q in scenario.images])
    result = Readout(practice=16).run(scenario)
    assert result.main.estimate.value == 1 and not result.doubt


def test_the_report_gives_the_ceiling_on_codes_behind_a_clip_and_noise(vlm):
    scenario = with_codes(vlm, count=4, mechanism=Noise(family="gaussian", scale=16.0, clip_norm=1.0))
    result = Result([hit_rate("recovered", [False] * 4, 0.01)], 4)
    # 64 tokens that each move by at most 2 lie 16 apart, which is one standard deviation of the noise.
    most = stats.norm.cdf(stats.norm.ppf(0.01) + 1)
    lead = lead_of(judge(Readout(), scenario, result, {}), scenario)
    assert f"the share recovered is at most {most:.3g} on average" in lead[1]
