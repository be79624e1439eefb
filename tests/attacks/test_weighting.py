from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import norm

from benchmarks.coverage import null_scenario
from bodhi_exp.attacks import reidentify
from bodhi_exp.attacks.gallery.weighting import combine
from bodhi_exp.attacks.goals import gallery


def noise(count, rules, seed):
    """Scores of shape (messages, rules, candidates) that say nothing. Some candidates resemble everything."""
    rng = torch.Generator().manual_seed(seed)
    return torch.randn(count, rules, count, generator=rng) + torch.randn(rules, count, generator=rng)


def guesses(scores, seed):
    """Message i shows candidate i. Return each one's guess, and whether that is a victim's, over two folds."""
    order = torch.randperm(len(scores), generator=torch.Generator().manual_seed(seed))
    found, among_victims = torch.empty_like(order), torch.empty(len(order))
    for public, victims in ((order[::2], order[1::2]), (order[1::2], order[::2])):
        found[victims] = combine(scores[victims], scores[public], public.tolist()).argmax(dim=1)
        among_victims[victims] = torch.isin(found[victims], victims).float()
    return found, among_victims


@pytest.mark.parametrize("count", [8, 32])
def test_with_nothing_to_find_half_of_the_guesses_are_of_the_victims_half(count):
    shares = [guesses(noise(count, 100, seed), seed)[1].mean() for seed in range(800 // count)]
    assert sum(shares) / len(shares) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("other_rules", [0, 100])
def test_a_leak_of_the_group_finds_one_in_each_group(other_rules):
    groups, hits = torch.arange(16) % 4, []
    for seed in range(40):
        scores = noise(16, 1 + other_rules, seed)
        scores[:, 0] = groups[:, None] == groups
        found, _ = guesses(scores, seed)
        hits.append(torch.stack([groups[found] == groups, found == torch.arange(16)]).float().mean(dim=1))
    right_group, right_picture = sum(hits) / len(hits)
    assert right_group > 0.95 and right_picture == pytest.approx(1 / 4, abs=0.06)


def test_two_weak_rules_among_many_useless_ones_come_near_the_best_possible():
    count, lead, rates = 128, 2.0, []
    best = quad(lambda x: norm.pdf(x - lead * 2**0.5) * norm.cdf(x) ** (count - 1), -10, 10)[0]
    for seed in range(4):
        scores = noise(count, 30, seed)
        scores[:, :2] += lead * torch.eye(count)[:, None]
        rates.append((guesses(scores, seed)[0] == torch.arange(count)).float().mean())
    assert sum(rates) / len(rates) == pytest.approx(best, abs=0.06)  # 0.59, and one rule alone gives 0.30


def test_a_strong_leak_of_the_group_does_not_silence_a_weak_leak_within_it():
    groups, lead, rates = torch.arange(128) // 8, 1.2, []
    best = quad(lambda x: norm.pdf(x - lead) * norm.cdf(x) ** 7, -10, 10)[0]
    for seed in range(4):
        scores = noise(128, 30, seed)
        scores[:, 0] = groups[:, None] == groups
        scores[:, 1] += lead * torch.eye(128)
        rates.append((guesses(scores, seed)[0] == torch.arange(128)).float().mean())
    assert sum(rates) / len(rates) == pytest.approx(best, abs=0.08)  # the group alone gives 0.125


def test_a_rule_that_is_always_right_by_a_narrow_margin_is_followed():
    scores = noise(32, 30, 0)
    scores[:, 0] = torch.rand(32, 32, generator=torch.Generator().manual_seed(0)) + 2 * torch.eye(32)
    scores[:, 0].clamp_(max=1.001)
    assert guesses(scores, 0)[0].tolist() == list(range(32))


def test_one_public_image_teaches_nothing_and_the_rules_then_count_alike():
    scores = 0.1 * noise(4, 5, 0) + torch.eye(4)[:, None]
    assert combine(scores[1:], scores[:1], [0]).argmax(dim=1).tolist() == [1, 2, 3]


@given(seed=st.integers(0, 1000), unit=st.floats(1e-3, 1e3))
def test_neither_the_order_of_the_candidates_nor_the_unit_of_a_rule_matters(seed, unit):
    scores = noise(12, 6, seed) + torch.eye(12)[:, None]
    order = torch.randperm(12, generator=torch.Generator().manual_seed(seed))
    other = (scores * torch.tensor([unit, 1, 1, 1, 1, 1])[:, None])[..., order]
    expected = combine(scores[6:], scores[:6], range(6))[:, order]
    torch.testing.assert_close(
        combine(other[6:], other[:6], order.argsort()[:6].tolist()), expected, atol=5e-3, rtol=0
    )


def test_with_many_photographs_of_each_person_the_attacker_practises_on_several_people(monkeypatch):
    """Among one person's photographs alone, a rule that tells people apart would look useless."""
    scenario, practised = null_scenario(0), []

    def watched(scores, practice, answers):
        practised.append({answer // 10 for answer in answers})
        return combine(scores, practice, answers)

    monkeypatch.setattr(gallery, "_PRACTICE_IMAGES", 10)
    monkeypatch.setattr(gallery, "combine", watched)
    people = {image.content: str(number // 10) for number, image in enumerate(scenario.images)}
    reidentify.Reidentify(regions=False).run(replace(scenario, identities=people))
    assert list(map(len, practised)) == [2, 2]  # both of each fold's public people
