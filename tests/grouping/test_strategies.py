import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from bodhi_exp.core.layers import Layer
from bodhi_exp.core.streams import stream
from bodhi_exp.grouping.base import Group, Scene
from bodhi_exp.grouping.grouper import selector
from bodhi_exp.grouping.localisation import Localisation, auroc
from bodhi_exp.grouping.ncp import certainty_penalty, robust_ranges
from bodhi_exp.grouping.strategies import Both, Bua, Random, Tda
from bodhi_exp.grouping.threshold import Threshold, quantile_cutoff


def scene_of(grids, scores=None, tau=0.75, values=None):
    generator = torch.Generator().manual_seed(0)
    values = values or [torch.randn(rows * columns, 6, generator=generator) for rows, columns in grids]
    scores = scores or [torch.rand(len(v), generator=generator) for v in values]
    layers = [Layer(str(n), grid, v) for n, (grid, v) in enumerate(zip(grids, values, strict=True))]
    return Scene(layers, scores, selector(Threshold(tau=tau)), lambda: stream(0))


@pytest.mark.parametrize("grouping", [Bua(), Tda(), Both(), Random(), Tda(mdav=False), Tda(ncp=False)])
def test_contract(grouping):
    scene = scene_of([(40, 35), (10, 10), (10, 10), (2, 2)])
    for layer, group, again in zip(scene.layers, grouping.group(scene), grouping.group(scene), strict=True):
        assert group.scores.shape == group.sensitive.shape == (len(layer.values),)
        assert group.scores.min() >= 0 and group.scores.max() <= 1
        assert torch.equal(group.sensitive, again.sensitive)
        assert len(layer.values) < 8 or 0.15 < group.sensitive.float().mean() < 0.6


def test_tdas_links_change_the_lower_partition():
    lower = torch.tensor([[0.3, 0.3, 0, 0], [0.3, 0.6, 0, 0], [0, 0, 0.5, 0.5], [0, 0, 0.5, 0]]).flatten()
    scene = scene_of([(4, 4), (2, 2)], [lower, torch.tensor([0.9, 0.1, 0.1, 0.2])])
    cells = {
        type(g): g.group(scene)[0].sensitive.nonzero().flatten().tolist()
        for g in (Bua(mdav=False), Tda(mdav=False), Both(mdav=False))
    }
    assert cells == {Bua: [5, 10, 11, 14], Tda: [0, 1, 4, 5], Both: [0, 1, 4, 5, 10, 11, 14]}
    assert Tda(mdav=False).group(scene)[0].links == 0.25


def test_a_linked_vector_stays_sensitive_where_the_blend_alone_would_drop_it():
    scene = scene_of(
        [(1, 4), (1, 4)], [torch.tensor([0.9, 0.5, 0, 0.4]), torch.tensor([0.4, 0.5, 0, 0.49])], tau=0.5
    )
    scene = Scene(scene.layers, scene.scores, lambda i, s: s >= (0.5 if i else 0.45), scene.stream)
    lower = Tda(mdav=False, link_weight=1).group(scene)[0]
    assert lower.sensitive.tolist() == [False, True, False, True]
    strict = Scene(
        scene.layers,
        [torch.tensor([0, 0.9, 0, 0]), scene.scores[1]],
        lambda i, s: s >= (0.5 if i else 0.8),
        scene.stream,
    )
    assert Tda(mdav=False).group(strict)[0].sensitive.tolist() == [False, True, False, False]


def test_clusters_share_a_score_unless_ncp_finds_them_dispersed():
    tight = torch.tensor([[1.0, 0.0]]) + 0.001 * torch.arange(4)[:, None]
    loose = torch.tensor([[-1, 1.0], [-1, -1], [-0.1, 1], [-0.1, -1]])
    scores = torch.tensor([0.8, 0.4, 0.8, 0.4, 0.3, 0.1, 0.3, 0.1])
    scene = scene_of([(2, 4)], [scores], values=[torch.cat([tight, loose])])
    shared = {ncp: Bua(k=4, ncp=ncp, max_ncp=0.5).group(scene)[0].scores.tolist() for ncp in (True, False)}
    assert shared[False] == pytest.approx([0.6] * 4 + [0.2] * 4)
    assert shared[True] == pytest.approx([0.6] * 4 + [0.3, 0.1] * 2)


def test_random_groups_are_as_large_as_tdas_and_overlap_them_only_by_chance():
    scene = scene_of([(40, 40), (20, 20)])
    for blind, model in zip(Random(mdav=False).group(scene), Tda(mdav=False).group(scene), strict=True):
        size, shared = int(model.sensitive.sum()), int((blind.sensitive & model.sensitive).sum())
        low, high = stats.hypergeom(len(model.sensitive), size, size).interval(0.999)
        assert blind.sensitive.sum() == size and low <= shared <= high < size
    clustered = scene_of([(10, 10), (5, 5)])
    sizes = [[int(one.sensitive.sum()) for one in kind().group(clustered)] for kind in (Random, Tda)]
    assert sizes[0] == sizes[1]


def test_ncp_follows_equations_3_and_4():
    values = torch.stack([torch.arange(101.0), torch.ones(101)], dim=1)
    assert robust_ranges(values).tolist() == [90, 0]
    assert float(certainty_penalty(values[10:56], robust_ranges(values))) == pytest.approx(45 / 90 / 2)


@pytest.mark.parametrize(
    ("scores", "selected"),
    [
        (range(100), 10),
        ([0] * 100, 0),
        ([0] * 97 + [1, 2, 3], 3),
        ([0] * 70 + [1] * 30, 30),
        ([0] + [1] * 95 + [2] * 4, 4),
    ],
)
def test_ties_never_make_everything_sensitive(scores, selected):
    scores = torch.tensor(list(scores), dtype=torch.float32)
    assert (scores >= quantile_cutoff(scores, 0.9)).sum() == selected


@given(st.integers(0, 99))
def test_auroc_equals_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    scores, labels = rng.integers(5, size=60).astype(np.float32), np.arange(60) % 3 == 0
    assert auroc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))


def test_localisation_pools_images():
    tally = Localisation()
    tally.add(
        Group(torch.tensor([0.9, 0.8, 0.1, 0]), torch.tensor([1, 1, 0, 0]).bool()),
        torch.tensor([1, 0, 1, 0]).bool(),
    )
    tally.add(Group(torch.tensor([0.5, 0, 0, 0]), torch.tensor([1, 0, 0, 0]).bool()), torch.zeros(4).bool())
    expected = {
        "localization_auroc": 10 / 12,
        "precision": 1 / 3,
        "recall": 0.5,
        "random_precision": 1 / 3,
        "random_recall": 0.5,
    }
    assert tally.figures() == pytest.approx(expected)
