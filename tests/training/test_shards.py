from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodhi_exp.core.errors import InputError
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.training.shards import deal, example, hold_out, with_other_images
from tests.training.small import questions

DATA = [replace(q, attributes={"organ": "ab"[n // 2 % 2]}) for n, q in enumerate(questions(40, each=2))]


@given(st.integers(1, 40), st.none() | st.floats(0.01, 100), st.integers(0, 99))
def test_shards_divide_the_images_whatever_their_order(clients, dirichlet, seed):
    shards = deal(DATA, clients, dirichlet, seed)
    assert len(shards) == clients and all(shards)
    assert sorted(q.id for shard in shards for q in shard) == sorted(q.id for q in DATA)
    assert sum(len({q.content for q in shard}) for shard in shards) == 40
    assert [{q.id for q in s} for s in deal(DATA[::-1], clients, dirichlet, seed)] == [
        {q.id for q in s} for s in shards
    ]


def test_a_small_dirichlet_skews_the_kinds():
    def purity(dirichlet):
        shards = [shard for seed in range(10) for shard in deal(DATA, 4, dirichlet, seed)]
        return sum(max(Counter(q.attributes["organ"] for q in s).values()) for s in shards) / (10 * len(DATA))

    assert purity(0.05) > 0.8 > 0.7 > max(purity(None), purity(100))
    with pytest.raises(InputError, match="more than the 40 training images"):
        deal(DATA, 41, None, 0)


@given(st.integers(2, 40), st.integers(0, 99))
def test_held_out_images_are_apart_and_the_control_never_shows_the_right_one(count, seed):
    train, test = hold_out(data := DATA[: 2 * count])
    assert train and test and len(train + test) == len(data)
    assert not {q.content for q in train} & {q.content for q in test}
    for before, after in zip(data, with_other_images(data, seed), strict=True):
        assert before.content != after.content and (before.text, before.answers) == (
            after.text,
            after.answers,
        )


@given(st.integers(1, 9), st.integers(9, 50))
def test_steps_are_shared_out_and_each_epoch_covers_the_shard(clients, steps):
    shares = [Schedule(steps=steps).steps_of(rank, clients) for rank in range(1, clients + 1)]
    assert sum(shares) == steps and max(shares) - min(shares) <= 1
    assert {example(DATA[:steps], 0, clients, steps + n).id for n in range(steps)} == {
        q.id for q in DATA[:steps]
    }
