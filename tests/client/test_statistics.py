"""Intervals, baselines and probes."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from bodhi_exp.client import probes, summary
from bodhi_exp.client.evaluator import exclusion_ratio
from bodhi_exp.client.guessing import first_word_guesses
from bodhi_exp.core.intervals import clustered_mean, clustered_ratio
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from tests.vlm.tiny import noise_image


def test_one_question_an_image_gives_students_interval_and_repeats_do_not_narrow_it():
    values, images = np.random.default_rng(0).random(15), list("abcdefghijklmno")
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert clustered_mean(values, images)[1:] == pytest.approx(expected)
    assert clustered_mean(np.tile(values, 7), images * 7)[1:] == pytest.approx(expected)


def test_intervals_cover_the_truth_when_questions_share_images():
    random, covered = np.random.default_rng(0), 0
    for _ in range(600):
        images = np.repeat(np.arange(80), random.integers(1, 9, 80))
        totals = random.integers(1, 6, len(images))
        estimate = clustered_ratio(random.binomial(totals, random.beta(1, 1, 80)[images]), totals, images)
        covered += estimate.low < 0.5 < estimate.high
    assert 0.92 < covered / 600 < 0.975


def test_what_is_undefined_is_nan():
    assert all(map(math.isnan, clustered_ratio([0, math.nan], [0, math.nan], ["a", "b"])))
    value, low, _ = clustered_mean([1, 0, math.nan], ["a", "a", "b"])
    assert value == 0.5 and math.isnan(low)


def test_a_lead_is_paired():
    random = np.random.default_rng(0)
    first = pd.DataFrame({"score": random.random(30), "image_digest": list(map(str, range(30)))})
    second = first.assign(score=first["score"] - 0.05 * random.random(30))
    lead = summary.gain("lead", first, second)
    expected = stats.ttest_rel(first["score"], second["score"]).confidence_interval()
    assert (lead["lead_low"], lead["lead_high"]) == pytest.approx(expected)


def test_the_exclusion_ratio():
    sensitivity = torch.tensor([0.9, 0.1, 0.1, 0.1])
    assert exclusion_ratio(sensitivity, sensitivity < 0.5) == pytest.approx(3)
    assert math.isnan(exclusion_ratio(sensitivity, sensitivity > 0))


def test_mask_overlap_compares_questions_about_one_image():
    records = pd.DataFrame(
        {"image_digest": list("aab"), "question": list("xyx"), "kept": ["1 2 3", "2 3 4", "9"]}
    )
    assert summary.mask_overlap(records) == 0.5


@pytest.fixture
def photos(tmp_path):
    for seed in range(30):
        noise_image(seed, (4, 4)).save(tmp_path / f"{seed}.png")
    return [Photo(str(seed), tmp_path / f"{seed}.png") for seed in range(30)]


def test_guesses_use_the_first_word_and_never_the_images_own_answers(photos):
    asked = [("Is it?", "yes"), ("IS that?", "yes"), ("How many?", "2")]
    questions = [Question("", photo, text, (answer,)) for photo in photos for text, answer in asked]
    assert first_word_guesses(questions) == ["yes", "yes", "2"] * 30
    private = [Question("", photo, f"word{photo.name}?", (f"answer{photo.name}",)) for photo in photos * 3]
    assert all(guess not in q.answers for guess, q in zip(first_word_guesses(private), private, strict=True))


def test_off_topic_questions_never_come_from_the_same_image(photos):
    asked = probes.off_topic_questions(
        [Question("", photo, photo.name, ("x",)) for photo in photos[:3]], seed=0
    )
    borrowed = [question for question in asked if question.kind == "other image"]
    assert (len(asked), len(borrowed)) == (9, 3) and all(q.text != q.photo.name for q in borrowed)


def test_refusals_and_empty_answers_are_not_hallucinations():
    replies = ["I can\u2019t tell.", "There is no unicorn.", "Brown.", "", "No."]
    records = pd.DataFrame(
        {"policy": "p", "kind": "k", "prediction": replies, "image_digest": list("abcde"), "tokens": 1}
    )
    rates = probes.off_topic_rates(records).iloc[-1]
    assert (rates["refusal"], rates["hallucination"]) == (0.4, 0.4)
