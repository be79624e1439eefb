import errno
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.tensorfile import read_header, to_bytes

ENTRY = {
    "z": torch.arange(6.0).view(2, 3).T,
    "a": torch.tensor([True]),
    "half": torch.ones(3, dtype=torch.bfloat16),
}


def test_an_entry_comes_back_whole_and_in_order(tmp_path):
    Cache(tmp_path).put("kind", "key", ENTRY)
    found = Cache(tmp_path).get("kind", "key")
    assert list(found) == list(ENTRY) and all(torch.equal(found[name], ENTRY[name]) for name in ENTRY)


def test_no_cut_or_flipped_byte_yields_other_values(tmp_path):
    cache = Cache(tmp_path)
    cache.put("kind", "key", ENTRY)
    path = tmp_path / "kind" / "key.safetensors"
    whole = path.read_bytes()
    for index in range(len(whole)):
        for damaged in (whole[:index], whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :]):
            path.write_bytes(damaged)
            assert cache.get("kind", "key") is None
    assert torch.equal(cache.fetch("kind", "key", lambda: ENTRY)["z"], ENTRY["z"])


def test_the_least_recently_used_entries_go_first(tmp_path):
    cache = Cache(tmp_path, limit_gb=1.4e-3)
    for age, key in enumerate("abc"):
        cache.put("kind", key, {"x": torch.zeros(100_000)})
        os.utime(tmp_path / "kind" / f"{key}.safetensors", (age, age))
    cache.get("kind", "a")
    cache.put("kind", "d", {"x": torch.zeros(100_000)})
    assert [key for key in "abcd" if cache.get("kind", key)] == ["a", "c", "d"]
    assert cache.usage()["kind"][1] <= 1.4e6


def test_a_full_disk_is_a_clear_error_and_leaves_nothing(tmp_path, monkeypatch):
    def fill(path, content):
        path.write_text("part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", fill)
    with pytest.raises(InputError, match="disk is full"):
        Cache(tmp_path).put("kind", "key", ENTRY)
    assert not list((tmp_path / "kind").iterdir())


def test_only_what_the_cache_wrote_is_ever_removed(tmp_path):
    (cache := Cache(tmp_path)).put("x", "a" * 32, ENTRY)
    (tmp_path / "x/.env").write_text("mine")
    for name in ("model", "b" * 32):
        save_file({"weight": torch.ones(2)}, tmp_path / f"x/{name}.safetensors")
    for path in tmp_path.glob("x/*"):
        os.utime(path, (0, 0))
    cache.shrink(0)
    assert {path.stem for path in tmp_path.glob("x/*")} == {".env", "model", "b" * 32}


def test_equal_tensors_and_headers_give_equal_files(tmp_path):
    tensors, header = {"b": torch.ones(3), "a": torch.arange(2)}, {name: f'é "{name}"' for name in "abcde"}
    (content,) = {to_bytes(tensors, header) for _ in range(5)}
    (path := tmp_path / "file.safetensors").write_bytes(content)
    torch.testing.assert_close(load_file(path), tensors)
    assert read_header(path) == header
