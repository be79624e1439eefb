import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.arrays import Arrays

LAYERS = {f"block{n}": np.full((2, 3, 4), n, dtype=np.float32) for n in (10, 2)}


def read(folder, clean, observed, **options):
    return Arrays(clean=str(folder / clean), observed=str(folder / observed), **options).pairs(0)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8"])
def test_layers_are_paired_by_name_across_formats(tmp_path, dtype):
    np.savez_compressed(
        tmp_path / "a.npz", **{k: np.asfortranarray(v.astype(dtype)) for k, v in LAYERS.items()}
    )
    save_file(dict(reversed(LAYERS.items())), tmp_path / "b.safetensors")
    pairs = read(tmp_path, "a.npz", "b.safetensors")
    assert [(p.name, float(p.clean.max()), float(p.observed.max())) for p in pairs] == [
        ("block2", 2, 2),
        ("block10", 10, 10),
    ]


def test_a_single_array_pairs_with_a_single_named_one(tmp_path):
    np.save(tmp_path / "a.npy", LAYERS["block2"])
    np.savez(tmp_path / "b.npz", features=LAYERS["block2"])
    np.save(tmp_path / "m.npy", np.array([[1, 0, 0], [0, 0, 1]]))
    (pair,) = read(tmp_path, "a.npy", "b.npz", sensitive=str(tmp_path / "m.npy"))
    _, _, sensitive, origins = next(pair.blocks())
    assert origins[sensitive].tolist() == [[0, 0], [1, 2]]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: np.savez(file, block2=np.array([{}], dtype=object)), "Object arrays"),
        (lambda file: torch.save({"block2": torch.zeros(2)}, file), "pickle"),
        (lambda file: file.write(b"1,2,3\n"), "Cannot read"),
        (lambda file: np.savez(file, block2=LAYERS["block2"], other=LAYERS["block2"]), "other"),
        (lambda file: np.savez(file, block2=np.zeros((2, 3, 5)), block10=LAYERS["block10"]), "Layer block2"),
    ],
)
def test_unusable_files_are_refused_with_the_cause(tmp_path, write, message):
    np.savez(tmp_path / "a.npz", **LAYERS)
    with (tmp_path / "b.npz").open("wb") as file:
        write(file)
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.npz", "b.npz")


def test_the_limit_applies_to_the_unpacked_size(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((1000, 1000)))
    with pytest.raises(InputError, match=r"unpacks.*dataset\.max_file_gb"):
        read(tmp_path, "a.npz", "a.npz", max_file_gb=1e-3)
