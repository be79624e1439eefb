import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bodhi_exp.core.geometry import correspondence, coverage
from bodhi_exp.core.intervals import binomial_interval, t_interval
from bodhi_exp.core.parallel import map_on_cores
from bodhi_exp.core.sampling import Reservoir
from bodhi_exp.core.streams import stream

SIDES = st.integers(1, 9)


@given(SIDES, SIDES, SIDES, SIDES)
def test_coverage_is_the_exact_share_of_each_cell(height, width, rows, columns):
    mask = np.random.default_rng(height).random((height, width)) < 0.5
    fine = np.kron(mask, np.ones((rows, columns)))
    expected = fine.reshape(rows, height, columns, width).mean(axis=(1, 3))
    np.testing.assert_allclose(coverage(mask, (rows, columns)), expected.ravel(), atol=1e-5)


def test_each_cell_corresponds_to_the_one_over_its_centre():
    assert correspondence((1, 2), (2, 4)).tolist() == [0, 0, 1, 1, 0, 0, 1, 1]
    assert correspondence((3, 3), (1, 1)).tolist() == [4]


@pytest.mark.parametrize("successes", [0, 7, 200])
def test_intervals_agree_with_scipy(successes):
    np.testing.assert_allclose(
        binomial_interval(successes, 200), stats.binomtest(successes, 200).proportion_ci()
    )
    values = [1.0, 2.5, float(successes)]
    np.testing.assert_allclose(t_interval(values), stats.ttest_1samp(values, 0).confidence_interval())


def test_streams_depend_on_every_label_and_nothing_else():
    draws = [
        stream(*labels).random() for labels in [(0, "a", 1), (0, "a", 1), (1, "a", 1), (0, "a1"), (0, "a", 2)]
    ]
    assert draws[0] == draws[1] and len(set(draws)) == 4


def test_neighbouring_streams_are_uniform_and_uncorrelated():
    draws = np.array([[stream(seed, "noise", layer).random() for layer in range(20)] for seed in range(20)])
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.001
    for table in (draws, draws.T):
        assert stats.pearsonr(table[1:].ravel(), table[:-1].ravel()).pvalue > 0.001


def test_the_reservoir_is_uniform_however_the_items_arrive():
    counts = np.zeros(10)
    for seed in range(300):
        reservoir, first = Reservoir(20, stream(seed)), 0
        for size in (700, 3, 97, 200):
            reservoir.offer(size, lambda rows, first=first: [rows + first])
            first += size
        (kept,) = reservoir.columns()
        assert len(set(kept)) == 20
        counts += np.bincount(kept // 100, minlength=10)
    assert stats.chisquare(counts).pvalue > 0.01


def test_parallel_work_keeps_its_order_and_the_thread_count():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert map_on_cores(lambda n: (n, torch.get_num_threads()), range(5)) == [(n, 1) for n in range(5)]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
