"""Stored features find their pictures by name."""

import numpy as np
import pytest
import torch

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.feature_files import features_of

PICTURES = ["photos/a/1.jpg", "photos/a/10.jpg", "photos/a/2.jpg", "photos/b/1.jpg"]


def numbers(stored, pictures=PICTURES):
    found = features_of(stored, pictures)
    assert {one.shape for one in found} == {(4, 3)}
    return [int(one[0, 0]) for one in found]


def test_files_and_keys_pair_by_name_in_any_order(tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    np.save(tmp_path / "a/1.npy", np.full((4, 3), 0.0))
    np.savez(tmp_path / "a/10.npz", out=np.full((4, 3), 1.0))
    np.save(tmp_path / "a/2.jpg.npy", np.full((1, 4, 3), 2.0))
    torch.save(torch.full((4, 3), 3.0), tmp_path / "b/1.PT")
    files = sorted(tmp_path.glob("*/*"), reverse=True)
    by_name = {name: np.full((4, 3), number) for number, name in reversed(list(enumerate(PICTURES)))}
    assert numbers(tmp_path) == numbers(files) == numbers(by_name) == [0, 1, 2, 3]


def test_names_pair_however_the_system_spelled_them(tmp_path):
    for number, name in enumerate(["cafe\u0301.npy", ".ipynb_checkpoints/café.npy"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, np.full((4, 3), number))
    assert numbers(tmp_path, ["café.jpg"]) == [0]
    from_windows = {rf"C:\out\{folder}\1.npy": np.full((4, 3), n) for n, folder in enumerate("ab")}
    assert numbers(from_windows, ["b/1.jpg", "a/1.jpg"]) == [1, 0]


@pytest.mark.parametrize(
    ("names", "pictures", "said"),
    [
        (["1", "2"], ["1.jpg", "3.jpg"], "no features for 3.jpg"),
        (["x/1.npy", "y/1.npy"], ["1.jpg"], "may be any of x/1.npy, y/1.npy"),
        (["b/1.npy", "b/2.npy"], ["a/1.jpg", "b/2.jpg"], "no features for a/1.jpg"),
        (["1"], ["a/1.jpg", "b/1.jpg"], "Several pictures"),
    ],
)
def test_a_doubtful_pairing_is_refused(names, pictures, said):
    with pytest.raises(InputError, match=said):
        features_of(dict.fromkeys(names, np.ones(3)), pictures)
