import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import bodhi_exp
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
        (lambda file: torch.save({"block2": np.zeros(2)}, file), "pickle"),
        (lambda file: torch.save(torch.zeros(1).expand(10**6, 10**6), file), "unpacks to 4e"),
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


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_and_hdf5_files_are_paired_by_their_nested_names(tmp_path, warned, zipped):
    tensors = {name: torch.tensor(values, requires_grad=True).bfloat16() for name, values in LAYERS.items()}
    saved = {"vision": tensors, "epoch": 3, "files": ["a.jpg", "b.jpg"]}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["names"] = ["a.jpg", "b.jpg"]
        for name, values in LAYERS.items():
            file.create_dataset(f"vision/{name}", data=(values + 1).astype(">f4"), compression="gzip")
    found = [
        (p.name, p.clean.dtype, float(p.clean.max()), float(p.observed.max()))
        for p in read(tmp_path, "a.pt", "b.h5")
    ]
    assert found == [("vision/block2", torch.bfloat16, 2, 3), ("vision/block10", torch.bfloat16, 10, 11)]
    assert "left out: epoch, files." in (text := warned()) and "left out: names." in text


@pytest.mark.parametrize("saved", [lambda x: x, lambda x: (x,), list, torch.Tensor.to_sparse])
def test_one_tensor_is_one_layer_however_torch_saved_it(tmp_path, saved):
    values = torch.arange(12.0).reshape(3, 4).bfloat16()
    torch.save(saved(values), tmp_path / "a.pt")
    (pair,) = read(tmp_path, "a.pt", "a.pt")
    assert torch.equal(pair.clean, values)


def test_a_torch_file_cannot_run_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"x": torch.zeros(2, 2), "y": Touches()}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="could run code"):
        read(tmp_path, "a.pt", "a.pt")
    assert not (tmp_path / "ran").exists()


def test_an_hdf5_file_is_refused_if_it_is_too_large_or_linked_or_lacks_its_extra(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "large.h5", "w") as large, h5py.File(tmp_path / "linked.h5", "w") as linked:
        large.create_dataset("x", (10**6, 10**6), "f4", chunks=(10, 10))
        linked["x"] = h5py.ExternalLink("large.h5", "x")
    for name, message in (("large.h5", r"dataset\.max_file_gb"), ("linked.h5", "x in other files")):
        with pytest.raises(InputError, match=message):
            read(tmp_path, name, name)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r"\[hdf5\]"):
        read(tmp_path, "large.h5", "large.h5")


@pytest.mark.parametrize("shape", [(10**6, 10**6), (10**30,), (-1, 4)])
def test_a_header_that_claims_more_than_its_file_holds_is_refused(tmp_path, shape):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.write(bytes(6))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "x.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(InputError, match=f"Cannot read .*{name}"):
            read(tmp_path, name, name)


@pytest.mark.parametrize("dtype", ["V2", "u2"])
def test_bfloat16_that_went_through_numpy_is_read_given_its_name(tmp_path, dtype):
    values = np.random.default_rng(0).normal(size=(6, 4)).astype("f4")
    bits = (values.view("u4") >> 16).astype("u2")  # bfloat16 is the upper half of float32
    np.save(tmp_path / "a.npy", bits.view(dtype))
    np.savez(tmp_path / "b.npz", x=np.asfortranarray(bits).view(dtype))
    (pair,) = read(tmp_path, "a.npy", "b.npz", precision="bfloat16")
    expected = (bits.astype("u4") << 16).view("f4")
    assert (pair.clean.float().numpy() == expected).all() and torch.equal(pair.clean, pair.observed)


def test_raw_bits_need_a_precision_and_then_give_the_verdict_of_the_tensors():
    noise = torch.from_numpy(np.random.default_rng(0).laplace(size=(256, 16))).bfloat16()
    tensors = torch.zeros_like(noise), noise
    arrays = [one.view(torch.int16).numpy().view("V2") for one in tensors]
    with pytest.raises(InputError, match="precision=bfloat16"):
        bodhi_exp.audit_features(*arrays, scale=1)
    raw, plain = (
        bodhi_exp.audit_features(*given, scale=1, replicates=0, precision="bfloat16")
        for given in (arrays, tensors)
    )
    assert raw.verdict == "consistent" and raw.metrics["scale_ratio"] == plain.metrics["scale_ratio"]
