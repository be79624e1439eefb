"""Adapters and checkpoints that other tools made, against peft itself."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from bodhi_exp.backbones import towers
from bodhi_exp.core.errors import InputError
from bodhi_exp.training.adapters import Lora
from bodhi_exp.vlm.adapters import WEIGHTS, Adapter, adapted, attach
from bodhi_exp.vlm.llava import Llava
from tests.vlm.tiny import tiny_vlm


def logits(model):
    ids = torch.tensor([[1, *[3] * 64, 20, 30]])
    pixels = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model(input_ids=ids, pixel_values=pixels).logits


@pytest.fixture
def vlm(tmp_path_factory):
    return tiny_vlm(tmp_path_factory)


def tuned(vlm, folder, *, tower=False, **settings):
    """Save an adapter as peft does, and return peft's logits with it."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], **settings})
    model = peft.get_peft_model(vlm.unloaded().model, config)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name and (tower or "vision_tower" not in name):
            parameter.data.normal_()
    model.save_pretrained(folder)
    return logits(model)


def with_old_names(folder):
    def old(text):
        text = text.replace("model.language_model.", "language_model.model.")
        return text.replace("model.model.vision_tower.", "model.vision_tower.vision_model.")

    save_file({old(name): values for name, values in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)
    (config := folder / "adapter_config.json").write_text(old(config.read_text()))


ONE = "model.language_model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"target_modules": [ONE, "o_proj"], "alpha_pattern": {ONE: 3}, "rank_pattern": {ONE: 4}}]
)
def test_an_adapter_that_leaves_the_tower_as_it_was_gives_pefts_logits(vlm, tmp_path, settings, old):
    expected, plain = tuned(vlm, tmp_path, **settings), logits(vlm.model)
    if old:
        with_old_names(tmp_path)
        assert any("language_model.model.layers" in name for name in load_file(tmp_path / WEIGHTS))
    with adapted(vlm, Adapter.load(tmp_path)):
        torch.testing.assert_close(logits(vlm.model), expected)
    assert logits(vlm.model).equal(plain) and not torch.allclose(plain, expected, atol=0.01)


def test_an_adapted_tower_is_refused_with_advice_that_works(vlm, tmp_path):
    expected = tuned(vlm, folder := tmp_path / "lora", tower=True)
    with pytest.raises(InputError, match=r"vision_tower.*merge_and_unload.*vlm\.name=DIR"):
        Adapter.load(folder)
    peft.PeftModel.from_pretrained(vlm.unloaded().model, folder).merge_and_unload().save_pretrained(tmp_path)
    vlm.processor.save_pretrained(tmp_path)
    merged = Llava(name=str(tmp_path), dtype="float32")
    torch.testing.assert_close(logits(merged.model), expected, atol=1e-4, rtol=1e-4)
    assert merged.identity("encode") != vlm.identity("encode")


@pytest.mark.parametrize("settings", [{"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}])
def test_other_changes_to_the_models_own_weights_need_merging_too(vlm, tmp_path, settings):
    tuned(vlm, tmp_path, **settings)
    with pytest.raises(InputError, match="Merge it"):
        Adapter.load(tmp_path)


def test_training_on_from_an_adapter_of_some_projections_is_refused_for_that_reason(vlm, tmp_path):
    tuned(vlm, tmp_path)
    parameters = attach(vlm.model, Lora(rank=2).config(vlm.name))[1]
    with pytest.raises(InputError, match="every projection"):
        Adapter.load(tmp_path).fill(parameters, whole=True)


@pytest.mark.parametrize("kind", [Llava, towers.Llava])
@pytest.mark.parametrize("name", ["folder", "owner/llava-v1.5-13b"])
def test_the_llava_authors_format_is_refused_from_its_config(tmp_path, monkeypatch, name, kind):
    config = {
        "model_type": "llava",
        "mm_vision_tower": "openai/clip-vit-large-patch14-336",
        "hidden_size": 5120,
    }
    Path(tmp_path, "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("bodhi_exp.core.hub._snapshot", lambda name: tmp_path)
    with pytest.raises(InputError, match=r"authors' own format.*llava-hf/llava-1\.5-13b-hf"):
        kind(name=str(tmp_path) if name == "folder" else name).fingerprint()
