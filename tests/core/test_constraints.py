"""Constraints in annotations hold from Python as they do on the command line."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from bodhi_exp.core.constraints import Checked, Count, Fraction, Positive, at_least, checked
from bodhi_exp.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    steps: Count = 1
    gallery: Annotated[int, at_least(16)] | None = None
    shares: Sequence[Fraction] = ()
    rate: Positive = 1.0
    side: Literal["left", "right"] = "left"
    model: object = None

    def conditions(self):
        return [(self.steps > len(self.shares), "steps must exceed the number of shares.")]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"steps": 0}, "steps=0 must be a whole number, 1 or more."),
        ({"steps": 1.5}, "steps=1.5 must be a whole number, 1 or more."),
        ({"steps": True}, "steps=true is not valid: it is not a switch."),
        ({"gallery": 3}, "gallery=3 must be a whole number, 16 or more."),
        ({"shares": [0.5, 1]}, "shares=[0.5, 1] must lie strictly between 0 and 1."),
        ({"side": "up"}, "side=up is not known: choose from left, right."),
        ({"shares": [0.5]}, "steps must exceed the number of shares."),
    ],
)
def test_a_broken_constraint_is_named(settings, said):
    with pytest.raises(InputError) as error:
        replace(Settings(), **settings)
    assert str(error.value) == said


def test_all_problems_come_at_once_and_numpys_numbers_serve():
    with pytest.raises(InputError, match=r"steps=0 .*\nrate=-1 "):
        Settings(steps=0, rate=-1)
    settings = Settings(steps=np.int64(3), rate=np.float32(0.5), shares=(0.5,))
    assert settings == Settings(steps=3, rate=0.5, shares=(0.5,)) and type(settings.steps) is int


@given(st.floats())
def test_a_function_takes_exactly_the_numbers_that_its_annotation_allows(value):
    @checked
    def halved(rate: Positive, other=None):
        return rate / 2

    if 0 < value < float("inf"):
        assert halved(value) == halved(rate=value) == value / 2
    else:
        with pytest.raises(InputError, match="must be a finite number above 0"):
            halved(value)


@dataclass(frozen=True, kw_only=True)
class Range(Checked):
    low: Count = 1
    high: Annotated[Count, Field(description="be a count, such as 9")] = 9


def test_a_field_that_is_given_another_default_keeps_its_constraint():
    @dataclass(frozen=True, kw_only=True)
    class Later(Range):
        low: int = 5

    with pytest.raises(InputError, match="low=0 must be a whole number"):
        Later(low=0)


def test_the_description_that_was_added_last_is_given():
    with pytest.raises(InputError, match="high=0 must be a count, such as 9"):
        Range(high=0)
