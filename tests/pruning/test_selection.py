"""The selection rules against naive versions of their definitions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from bodhi_exp.pruning.peers import zip_tokens
from bodhi_exp.pruning.selection import (
    cosines,
    diverse_top,
    farthest_first,
    greedy_coverage,
    greedy_volume,
    representative_top,
)

quick = settings(derandomize=True, deadline=None, max_examples=25)
cases = given(st.integers(0, 1000), st.integers(1, 12))


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(12, 16, generator=generator), torch.rand(12, generator=generator)


def greedy(count, value, chosen=()):
    chosen = list(chosen)
    while len(chosen) < count:
        chosen.append(max((i for i in range(12) if i not in chosen), key=lambda i: value(chosen, i)))
    return sorted(chosen)


@quick
@cases
def test_volume_is_the_greedy_log_determinant(seed, count):
    vectors, relevance = drawn(seed)
    kernel = (relevance.diag() @ vectors @ vectors.T @ relevance.diag()).double()
    expected = greedy(count, lambda chosen, i: kernel[[*chosen, i]][:, [*chosen, i]].logdet())
    assert greedy_volume(vectors, relevance.log(), count).tolist() == expected


@quick
@cases
def test_divprune_adds_the_farthest_token(seed, count):
    vectors = drawn(seed)[0]
    distance = cdist(vectors, vectors, "cosine")
    first = max(range(12), key=lambda i: sorted(distance[i])[1])
    assert farthest_first(cosines(vectors), count).tolist() == greedy(
        count, lambda c, i: distance[i, c].min(), [first]
    )


@quick
@cases
def test_without_diversity_the_best_scores_win(seed, count):
    vectors, scores = drawn(seed)
    for rule in (diverse_top, representative_top):
        assert rule(scores, vectors, count, 1e-9).tolist() == greedy(count, lambda _, i: scores[i])


@quick
@given(st.integers(0, 1000), st.integers(1, 10))
def test_the_bonus_is_the_fall_in_a_weighted_regressions_error(seed, count):
    vectors, scores = (part.double() for part in drawn(seed))
    centred, weights = vectors - vectors.mean(dim=0), (4 * scores).exp()

    def error(chosen):
        fitted = centred @ torch.linalg.pinv(centred[chosen]) @ centred[chosen]
        return weights @ (centred - fitted).square().sum(dim=1)

    expected = greedy(count, lambda chosen, i: scores[i] + 0.5 * (error(chosen) - error([*chosen, i])).log())
    assert representative_top(scores, vectors, count, 0.5).tolist() == expected


@quick
@cases
def test_coverage_adds_the_column_that_most_raises_the_rows_maxima(seed, count):
    weights = drawn(seed)[0].T.double().abs()
    expected = greedy(count, lambda chosen, i: weights[:, [*chosen, i]].amax(dim=1).sum())
    assert greedy_coverage(weights, count).tolist() == expected


@pytest.mark.parametrize("rule", [diverse_top, representative_top])
def test_diversity_passes_over_a_duplicate(rule):
    vectors, scores = drawn(0)[0], torch.tensor([1.0, 0.99] + [0.5] * 10)
    vectors[1] = vectors[0]
    assert len({0, 1} & set(rule(scores, vectors, 6, 0.5).tolist())) == 1


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_flat_image_still_gives_distinct_tokens(value):
    flat, scores = torch.full((12, 4), value), torch.arange(12.0)
    for rule in (diverse_top, representative_top):
        assert rule(scores, flat, 5, 0.5).tolist() == [7, 8, 9, 10, 11]
    assert len(farthest_first(cosines(flat), 5).unique()) == 5


def test_visionzip_keeps_the_attended_and_averages_the_rest_by_key():
    keys = torch.eye(2)[[0, 1, 0, 1, 1, 0] + [0] * 11]
    selection = zip_tokens(torch.arange(17.0), keys, 13)
    assert selection.kept.tolist() == [0, 3, *range(6, 17)]
    torch.testing.assert_close(
        selection.mixing @ torch.arange(17.0), torch.tensor([7 / 3, 8 / 3, *range(6, 17)])
    )
