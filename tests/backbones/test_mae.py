"""ViP and DP-Cap, on random tensors in their layout."""

import argparse
import math

import numpy as np
import pytest
import torch

from bodhi_exp.backbones.mae import DpCap, Vip
from bodhi_exp.core.errors import InputError
from tests.training.small import on_disk
from tests.vlm.tiny import noise_image

KINDS = {"vip": Vip, "dp_cap": DpCap}


def tensors(file):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(file)["model"]


def blocks(state, image, heads):
    """Yield the patches after each block of a pre-norm transformer."""

    def linear(name, x):
        return x @ state[f"{name}.weight"].flatten(1).T + state.get(f"{name}.bias", 0)

    def norm(name, x):
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-6).sqrt()
        return x * state[f"{name}.weight"] + state[f"{name}.bias"]

    pixels = torch.tensor((np.array(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    patches = pixels.reshape(14, 16, 14, 16, 3).permute(0, 2, 4, 1, 3).reshape(196, -1)
    x = torch.cat([state["cls_token"][0], linear("patch_embed.proj", patches)]) + state["pos_embed"][0]
    x = x + state.get("encoder_image_type_embedding", torch.zeros(1))[0]
    for at in (f"blocks.{index}" for index in range(12)):
        mixed = linear(f"{at}.attn.qkv", norm(f"{at}.norm1", x))
        q, k, v = mixed.reshape(197, 3, heads, -1).permute(1, 2, 0, 3)
        attended = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
        x = x + linear(f"{at}.attn.proj", attended.transpose(0, 1).flatten(1))
        hidden = linear(f"{at}.mlp.fc1", norm(f"{at}.norm2", x))
        x = x + linear(f"{at}.mlp.fc2", hidden * (1 + (hidden / math.sqrt(2)).erf()) / 2)
        yield x[1:]


@pytest.mark.parametrize(("kind", "heads"), [("vip", 12), ("dp_cap", 6)])
def test_the_features_are_those_of_the_authors_encoder(model_folder, tmp_path, kind, heads):
    # Small tokens, so that the norms' epsilon shows.
    small = ("patch_embed", "pos_embed", "cls_token", "encoder_image")
    state = {k: v / 1000 if k.startswith(small) else v for k, v in tensors(model_folder(kind)).items()}
    torch.save({"model": state}, file := tmp_path / "small.pth")
    (found,) = KINDS[kind](name=str(file), device="cpu").encode([image := noise_image(0, (224, 224))])
    for layer, expected in zip(found.layers, blocks(state, image, heads), strict=True):
        torch.testing.assert_close(layer.values, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "source", "changes", "said"),
    [
        ("vip", "dp_cap", {}, "use backbone=dp_cap"),
        ("dp_cap", "vip", {}, "use backbone=vip"),
        ("vip", "vip", {"blocks.11.mlp.fc2.bias": None}, "1 missing, such as blocks.11.mlp.fc2.bias"),
        ("dp_cap", "dp_cap", {"encoder_image_type_embedding": None}, "1 missing, such as encoder_image"),
        ("vip", "vip", {"blocks.0.ls1.gamma": torch.ones(192)}, "1 surplus, such as blocks.0.ls1.gamma"),
        ("vip", "vip", {"pos_embed": torch.ones(1, 50, 192)}, "1 misshapen, such as pos_embed"),
        ("vip", "vip", {"cls_token": torch.ones(1, 1, 200)}, "has width 200"),
        ("vip", "vip", {"cls_token": None}, "has no cls_token"),
    ],
)
def test_other_tensors_are_an_error(model_folder, tmp_path, kind, source, changes, said):
    state = {key: v for key, v in (tensors(model_folder(source)) | changes).items() if v is not None}
    torch.save({"model": state}, tmp_path / "other.pth")
    with pytest.raises(InputError, match=said):
        KINDS[kind](name=str(tmp_path / "other.pth")).encode([noise_image(0)])


def test_a_damaged_file_is_an_error(model_folder, tmp_path):
    whole, file = model_folder("vip").read_bytes(), tmp_path / "damaged.pth"
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content in (b"", b"<html>Access denied</html>", whole[:-1000], flipped):
        file.write_bytes(content)
        with pytest.raises(InputError, match="is damaged"):
            Vip(name=str(file)).encode([noise_image(0)])
    torch.save({"cls_token": torch.ones(1)}, file)
    with pytest.raises(InputError, match='no tensors under the key "model"'):
        Vip(name=str(file)).encode([noise_image(0)])
    with pytest.raises(InputError, match="is not a file"):
        Vip(name=str(tmp_path)).fingerprint()


class Marking:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_other_object_is_unpickled(tmp_path):
    torch.save({"model": {}, "args": argparse.Namespace(log=Marking(tmp_path / "mark"))}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"could run code: .*\.open\."):
        Vip(name=str(tmp_path / "a.pth")).encode([noise_image(0)])
    assert not (tmp_path / "mark").exists()


def test_they_are_audited_and_attacked(run_task, model_folder, tmp_path_factory):
    scores = f"sensitivity.fallback.name={model_folder('siglip')}"
    audit = [
        "backbone=vip",
        f"backbone.name={model_folder('vip')}",
        scores,
        "dataset.limit=2",
        "replicates=0",
    ]
    assert run_task(*audit).metrics["epsilon_hat"] > 0
    attack = ["task=attack", "backbone=dp_cap", f"backbone.name={model_folder('dp_cap')}"]
    metrics = run_task(*attack, *on_disk(tmp_path_factory, 8)[-2:]).metrics
    assert (metrics["model"], metrics["bytes"]) == ("DpCap dp_cap, last layer", 196 * 192 * 4)
