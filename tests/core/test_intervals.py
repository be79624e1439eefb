"""Intervals where the sample shows little or no variance."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bodhi_exp.attacks.scoring.rates import paired_rate
from bodhi_exp.attacks.scoring.scores import beside_rival, change, classification, paired_mean
from bodhi_exp.core import intervals
from bodhi_exp.core.intervals import clustered_change, clustered_fraction, clustered_rate, clustered_share


def unseen(images):
    """The greatest share of images that so many can all miss, 2.5% of the time."""
    return 1 - 0.025 ** (1 / images)


@pytest.mark.parametrize("images", [1, 8, 50, 1000])
@pytest.mark.parametrize("questions", [1, 3])
def test_with_no_differing_pair_the_interval_allows_for_the_number_of_images(images, questions):
    image = np.repeat(np.arange(images), questions)
    scores, doubt = (image % 2 == 0).astype(float), unseen(images)
    assert clustered_change(scores, scores, image) == pytest.approx((0, -doubt, doubt), rel=0.08)
    for floor in (None, np.zeros(len(image))):
        share = np.subtract(clustered_share(scores, scores, image, floor), 1) * scores.mean()
        assert share == pytest.approx((0, -doubt, doubt), rel=0.08)
    assert clustered_fraction(0 * scores, 5, image) == pytest.approx((0, 0, doubt))


def test_pairs_that_all_differ_alike_leave_doubt_too():
    assert clustered_change([0] * 20, [1] * 20, range(20)) == pytest.approx(
        (-1, -1, 2 * unseen(20) - 1), rel=0.05
    )
    low, high = clustered_rate([0, 1] * 20, np.arange(40) // 2)[1:]
    assert (low, high) == pytest.approx((0.5 - unseen(20) / 2, 0.5 + unseen(20) / 2), rel=0.02)


@pytest.mark.parametrize("images", [20, 200])
def test_rare_changes_are_covered(images):
    """Exact coverage, summed over the numbers of images that get better and worse."""
    most, image = min(images, 16), np.arange(images)
    found = {
        (up, down): clustered_change(image < up, image >= images - down, image)
        for up in range(most + 1)
        for down in range(min(3, images - up) + 1)
    }
    for better in (0.5, 1, 2, 3, 4, 5, 6, 8):
        for worse in (0, 0.3):
            rates, truth = (
                np.array([better, worse, images - better - worse]) / images,
                (better - worse) / images,
            )
            held = [
                (*key, images - sum(key)) for key, (_, low, high) in found.items() if low <= truth <= high
            ]
            assert stats.multinomial.pmf(held, images, rates).sum() > 0.94


@given(
    st.lists(st.tuples(st.sampled_from([0, 0.3, 1]), st.sampled_from([0, 1]), st.integers(0, 30)), min_size=1)
)
def test_no_interval_of_bounded_scores_is_a_point(rows):
    scores, others, images = np.transpose(rows)
    found = [clustered_rate(scores, images), clustered_change(scores, others, images)]
    if others.any():
        found.append(clustered_share(scores, others, images))
    for value, low, high in found:
        assert low <= value <= high and high - low > 0.02


def test_values_with_no_bounds_and_no_variance_get_no_interval():
    assert all(
        map(math.isnan, [*intervals.t_interval([0.1] * 3), *intervals.clustered_mean([2, 2], [0, 1])[1:]])
    )


def test_an_attack_that_only_repeats_its_baseline_may_still_lead_on_other_images():
    values = np.linspace(10, 14, 30)
    score, doubt = paired_mean("psnr", values, values), 4 * unseen(30)
    assert score.lead == pytest.approx((0, -doubt, doubt), rel=0.08) and change(score, score) == score.lead


def test_two_classifiers_that_agree_may_differ_on_other_images():
    labels = np.arange(40) % 2
    auc = classification(labels, np.eye(2)[labels], range(40))[0]
    assert change(auc, auc) == beside_rival(auc, auc).lead == pytest.approx((0, -unseen(20), unseen(20)))


def test_a_lead_with_one_miss_is_no_surer_than_the_exact_rate_and_a_small_leak_still_shows():
    def lead(hits):
        return paired_rate("read", np.arange(48) < hits, [0] * 48, [1] * 48, range(48)).lead

    assert 0.75 < lead(47).low < stats.binomtest(47, 48).proportion_ci().low
    assert lead(1).low < -0.05 and lead(5).low > 0
