import json
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText

from bodhi_exp.core.errors import InputError
from bodhi_exp.pruning.checkpoint import Checkpoint, signature
from bodhi_exp.pruning.dtp import Dtp
from bodhi_exp.pruning.pretrained import load_pruner
from bodhi_exp.pruning.pruner import Pruner
from tests.pruning.small_run import picture
from tests.vlm.tiny import tiny_folder, tiny_vlm


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


def test_saving_again_gives_the_same_files(checkpoint, copy, tmp_path):
    Checkpoint.load(checkpoint).save(tmp_path / "again")
    files = [
        {path.name: path.read_bytes() for path in folder.iterdir()} for folder in (copy, tmp_path / "again")
    ]
    assert files[0] == files[1] and set(files[0]) == {"config.json", "model.safetensors"}


def test_other_weights_of_the_same_shape_are_refused(checkpoint, vlm, tmp_path_factory):
    with pytest.raises(InputError, match=r"vlm\.name=.* has other weights"):
        Pruner(Dtp(checkpoint=checkpoint), tiny_vlm(tmp_path_factory, seed=1))
    with pytest.raises(InputError, match=r"pruning\.text_encoder=.* has other weights"):
        Pruner(Dtp(checkpoint=checkpoint, text_encoder=tiny_folder(tmp_path_factory, "clip", 1)), vlm)


def test_a_model_that_was_saved_again_is_the_same_model(vlm, tmp_path):
    AutoModelForImageTextToText.from_pretrained(vlm.name, dtype=torch.float64).save_pretrained(
        tmp_path, max_shard_size="100KB"
    )
    assert signature(str(tmp_path)) == signature(vlm.name)


def test_signatures_never_change(tmp_path):
    """Stored checkpoints would refuse their own models."""
    from safetensors.torch import save_file

    save_file({"weight": torch.arange(6.0).reshape(2, 3)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert signature(str(tmp_path)) == "6f78d3cd83f6851d558b8b9245571b57"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade"),
        ({"format": "x"}, "holds no pruner"),
        ({"folds": 1}, "damaged"),
        ({"widths": 3}, "damaged"),
    ],
)
def test_a_changed_config_is_refused(copy, change, message):
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        Checkpoint.load(copy)


def test_damaged_weights_are_refused(copy):
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[-500] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        Checkpoint.load(copy)


def test_a_pruner_stands_in_front_of_a_loaded_model(checkpoint, vlm):
    model = AutoModelForImageTextToText.from_pretrained(vlm.name)
    pruner = load_pruner(checkpoint, model, budget=0.25)
    assert pruner.vlm.model is model
    assert pruner(picture(50), "Why?").prompt.visual.tokens.shape == (16, 32)
    assert pruner.answer(picture(50), "Why?") == load_pruner(checkpoint, budget=0.25, device="cpu").answer(
        picture(50), "Why?"
    )
