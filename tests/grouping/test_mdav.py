import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bodhi_exp
from bodhi_exp.grouping import mdav as module
from tests.oracles import plain_mdav


@pytest.mark.parametrize(("k", "loss"), [(3, 5.692), (4, 7.495), (5, 9.088), (10, 14.156)])
def test_the_census_figures(real_data, k, loss):
    x = np.loadtxt(real_data / "microaggregation/census.csv", delimiter=",", skiprows=1)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    labels = bodhi_exp.mdav(x, k)
    within = sum(((x[labels == g] - x[labels == g].mean(axis=0)) ** 2).sum() for g in np.unique(labels))
    assert 100 * within / (x**2).sum() == pytest.approx(loss, abs=1e-3)


@given(st.integers(1, 60), st.integers(2, 6), st.integers(2, 8), st.integers(0, 99))
def test_it_equals_plain_mdav_and_ignores_order_scale_and_shift(n, dim, k, seed):
    rng = np.random.default_rng(seed)
    x, order = rng.standard_normal((2, n, dim)), rng.permutation(n)
    labels = bodhi_exp.mdav(x, k)
    assert (labels == [plain_mdav(vectors, k) for vectors in x]).all()
    assert (bodhi_exp.mdav(7 * x[0, order] + 1e4, k) == labels[0, order]).all()


@given(st.integers(1, 60), st.integers(1, 8), st.integers(1, 3))
def test_groups_have_k_to_2k_minus_1_members_even_among_duplicates(n, k, distinct):
    sizes = bodhi_exp.mdav(torch.arange(n).remainder(distinct)[:, None].half(), k).bincount()
    assert min(k, n) <= sizes.min() and sizes.max() <= 2 * k - 1


@pytest.mark.parametrize("limit", [100, 2000])
def test_large_sets_take_another_path_to_the_same_groups(monkeypatch, limit):
    x = np.random.default_rng(0).standard_normal((3, 40, 5))
    monkeypatch.setattr(module, "_GRAM_VALUES", limit)
    assert (bodhi_exp.mdav(x, 4) == [plain_mdav(vectors, 4) for vectors in x]).all()


@pytest.mark.parametrize(
    ("x", "k"), [([[1.0, np.nan]], 1), ([1.0, 2.0], 1), ([[1.0]], 0), (np.zeros((0, 3)), 2)]
)
def test_bad_arguments(x, k):
    with pytest.raises(ValueError):
        bodhi_exp.mdav(x, k)


@pytest.mark.gpu
def test_a_gpu_gives_the_same_groups():
    x = torch.randn(4, 100, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.equal(bodhi_exp.mdav(x.cuda(), 8).cpu(), bodhi_exp.mdav(x, 8))
