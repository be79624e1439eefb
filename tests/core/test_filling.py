import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.filling import Filler


def squares(cache, computed, batch_size, read=int):
    def compute(numbers):
        computed.extend(numbers)
        return [{"square": torch.tensor(number**2)} for number in numbers]

    # All keys share one lock file.
    return Filler(cache, "squares", lambda number: f"{number:032x}", read, compute, batch_size)


@given(
    numbers=st.lists(st.integers(0, 9), max_size=20),
    batch_size=st.integers(1, 4),
    held=st.sets(st.integers(0, 9)),
)
def test_each_missing_entry_is_computed_once_and_stored(tmp_path_factory, numbers, batch_size, held):
    cache, computed = Cache(tmp_path_factory.mktemp("cache")), []
    squares(cache, [], 10).fill(held)
    found = [int(entry["square"]) for entry in squares(cache, computed, batch_size).entries(numbers)]
    assert found == [number**2 for number in numbers]
    assert sorted(computed) == sorted(set(numbers) - held)
    assert squares(Cache(cache.folder), [], 1).fill(numbers) == 0


def test_reading_and_writing_go_on_while_a_batch_is_computed(tmp_path, monkeypatch):
    cache, read_ahead, computing_next = Cache(tmp_path), threading.Event(), threading.Event()
    put = cache.put

    def compute(numbers):
        assert read_ahead.wait(30)
        if numbers == [1]:
            computing_next.set()
        return [{"value": torch.tensor(numbers)}]

    def slow_put(*arguments):
        assert computing_next.wait(30)
        return put(*arguments)

    monkeypatch.setattr(cache, "put", slow_put)
    filler = Filler(
        cache, "kind", lambda n: str(n) * 32, lambda n: read_ahead.set() or n if n else n, compute, 1
    )
    assert filler.fill([0, 1]) == 2


def test_a_damaged_entry_is_computed_again(tmp_path):
    squares(cache := Cache(tmp_path), computed := [], 2).fill([1, 2])
    next((tmp_path / "squares").glob("*2.safetensors")).write_bytes(b"cut short")
    assert [int(entry["square"]) for entry in squares(cache, computed, 2).entries([1, 2])] == [1, 4]
    assert computed == [1, 2, 2]


def test_an_error_on_another_thread_reaches_the_caller_and_loses_nothing(tmp_path):
    def read(number):
        if number == 3:
            raise InputError("unreadable")
        return number

    with pytest.raises(InputError, match="unreadable"):
        squares(Cache(tmp_path), [], 1, read).fill(range(5))
    assert squares(Cache(tmp_path), [], 1).fill(range(5)) == 2
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "squares").touch()
    with pytest.raises(InputError, match="Cannot write to the cache"):
        squares(Cache(tmp_path / "full"), [], 1).fill([1])
