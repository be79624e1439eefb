"""`audit_mechanism` on NaN, infinity and the largest numbers."""

import math

import pytest
import torch

import bodhi_exp

NAN, INF, LARGEST = math.nan, math.inf, 3e38


def noised(values):
    return values + torch.distributions.Laplace(0.0, 8.0).sample(values.shape)


def clamped_sum(values):
    return noised(values.clamp(-1, 1).sum(dim=1))


def sanitised(values):
    return clamped_sum(values.nan_to_num())


def overflowing(values):
    return noised(2 * values / values.abs().sum(dim=1, keepdim=True).clamp(min=2))


def checking(values):
    if not values.isfinite().all():
        raise ValueError("not finite")
    return clamped_sum(values)


def audit(mechanism, first, second, width=4):
    pair = torch.zeros(2, width)
    pair[:, -1] = torch.tensor([first, second])
    return bodhi_exp.audit_mechanism(mechanism, pairs=[pair], trials=1000)


@pytest.mark.parametrize(
    ("mechanism", "first", "second", "cause"),
    [
        (clamped_sum, 0, NAN, "gets through"),
        (clamped_sum, NAN, INF, "gets through"),
        (lambda x: clamped_sum(x).int(), NAN, 0, "gets through"),
        (lambda x: clamped_sum(x).nan_to_num(), 0, NAN, "gets through"),
        (overflowing, 0, INF, "gets through"),
        (overflowing, 0, LARGEST, "overflow"),
        (noised, INF, -INF, "gets through"),
        (noised, NAN, INF, "gets through"),
        (noised, LARGEST, -LARGEST, ""),
        (noised, 0, 1e25, ""),
        (checking, 0, NAN, "raises an error"),
    ],
)
@pytest.mark.parametrize("width", [4, 50])
def test_an_extreme_input_that_shows_is_a_violation(mechanism, first, second, cause, width):
    result = audit(mechanism, first, second, width)
    assert result.verdict == "violated" and result.epsilon_lower > 4 and cause in result.findings[1]


@pytest.mark.parametrize(("first", "second"), [(0, NAN), (INF, -INF), (NAN, NAN), (LARGEST, -LARGEST)])
def test_a_mechanism_that_replaces_such_values_is_not_refuted(first, second):
    result = audit(sanitised, first, second)
    assert result.verdict == "not_refuted" and result.epsilon_lower <= 0.25


def test_a_mechanism_that_takes_neither_input_raises_its_own_error():
    with pytest.raises(ValueError, match="not finite"):
        audit(checking, NAN, INF)


def test_the_default_search_tries_the_largest_number_and_tells_of_nan():
    passing, replacing, refusing, overflown = (
        bodhi_exp.audit_mechanism(mechanism, 4, trials=1000)
        for mechanism in (clamped_sum, sanitised, checking, overflowing)
    )
    assert passing.verdict == replacing.verdict == refusing.verdict == "not_refuted"
    assert "holds NaN shows in the output" in passing.findings[0]
    assert not replacing.findings and not refusing.findings
    assert overflown.verdict == "violated" and overflown.inputs[1].min() > LARGEST
