import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from bodhi_exp.backbones.base import Backbone, DetectionHead, TextSpace
from bodhi_exp.backbones.contrastive import Clip, Siglip
from bodhi_exp.backbones.detr import Detr
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.backbones.gelu import speed_up_gelu
from bodhi_exp.backbones.mae import DpCap, Vip
from bodhi_exp.backbones.timm_models import Timm
from bodhi_exp.backbones.towers import Blip, Dinov2, Llava, SmolVlm
from bodhi_exp.backbones.yolo import Yolo
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.sample import Sample
from bodhi_exp.sensitivity.text import BACKGROUND, text_scores

TOWER = [(6, 32)] * 3
PYRAMID = [(8, 64), (4, 128), (2, 256)]
# Each model's class, options, and (grid side, width) by layer, as its architecture dictates.
CASES = {
    "siglip": (Siglip, {}, TOWER),
    "clip": (Clip, {}, TOWER),
    "llava": (Llava, {}, TOWER),
    "smolvlm": (SmolVlm, {}, TOWER),
    "blip": (Blip, {}, TOWER),
    "dinov2": (Dinov2, {"size": 48}, TOWER),
    "dinov2_registers": (Dinov2, {"size": 48}, TOWER),
    "detr": (Detr, {"size": 64}, [(16, 8), (8, 16), (4, 24), (2, 32), (2, 32)]),
    "resnet": (Timm, {}, [(16, 64), (8, 128), (4, 256), (2, 512)]),
    "cspdarknet": (Timm, {}, [(16, 64), (8, 128), (4, 256), (2, 512)]),
    "vit": (Timm, {}, [(4, 192)] * 2),  # 9 leading tokens and 16 patches would pass for a 5 x 5 grid
    "swin": (Timm, {}, [(16, 24), (8, 48), (4, 96), (2, 192)]),
    "vip": (Vip, {}, [(14, 192)] * 12),
    "dp_cap": (DpCap, {}, [(14, 192)] * 12),
    "yolov8": (Yolo, {"size": 64}, PYRAMID),
    "yolov10": (Yolo, {"size": 64}, PYRAMID),
}


@pytest.fixture(scope="module")
def pictures():
    return [photo.load() for photo in Sample(limit=3).photos()]


def make(kind, model_folder, device="cpu"):
    return CASES[kind][0](name=str(model_folder(kind)), device=device, **CASES[kind][1])


@pytest.mark.parametrize("kind", CASES)
def test_contract(kind, model_folder, pictures):
    backbone = make(kind, model_folder)
    together, (alone,) = backbone.encode(pictures), backbone.encode(pictures[2:])
    assert isinstance(backbone, Backbone) and backbone.fingerprint() == make(kind, model_folder).fingerprint()
    shapes = [(layer.grid, tuple(layer.values.shape)) for layer in alone.layers]
    assert shapes == [((side, side), (side * side, width)) for side, width in CASES[kind][2]]
    assert len({layer.name for layer in alone.layers}) == len(shapes)
    assert all(backbone.layer_places[layer.name] == place for place, layer in enumerate(alone.layers))
    assert max(backbone.layer_places.values()) == len(shapes) - 1
    for batched, single, other in zip(together[2].layers, alone.layers, together[0].layers, strict=True):
        torch.testing.assert_close(batched.values, single.values, atol=1e-3, rtol=1e-3)
        assert not torch.equal(batched.values, other.values)
    if isinstance(backbone, DetectionHead):
        boxes, confidences = alone.extras["boxes"], alone.extras["confidences"]
        assert confidences.shape == (len(boxes), len(backbone.labels()))
        assert confidences.min() >= 0 and confidences.max() <= 1
        assert (boxes[:, 2:] >= boxes[:, :2]).all() and 0.2 < boxes.mean() < 0.8
    if isinstance(backbone, TextSpace):
        text = backbone.embed_text(["a person", "a car"])
        assert backbone.embed_patches(alone.layers[0].values).shape == (36, text.shape[1])
        assert not torch.allclose(text[0], text[1])


@pytest.mark.parametrize("kind", CASES)
def test_a_change_in_one_corner_moves_that_corners_cells_most(kind, model_folder):
    plain = Image.new("RGB", (200, 100), "grey")
    marked = plain.copy()
    marked.paste("red", (170, 0, 200, 15))
    before, after = (features.layers[0] for features in make(kind, model_folder).encode([plain, marked]))
    row, column = divmod(int((after.values - before.values).norm(dim=1).argmax()), before.grid[1])
    assert row < before.grid[0] / 3 and column >= before.grid[1] * 0.6


def test_the_llava_tower_equals_the_stock_models_and_needs_no_other_shard(model_folder, pictures, tmp_path):
    from transformers import LlavaForConditionalGeneration

    folder = shutil.copytree(model_folder("llava"), tmp_path / "llava")
    stock = LlavaForConditionalGeneration.from_pretrained(folder).model.vision_tower
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needless = set(shards.values()) - {file for key, file in shards.items() if "vision_tower" in key}
    assert needless
    for name in needless:
        (folder / name).unlink()
    backbone = Llava(name=str(folder), device="cpu")
    states = stock(backbone.prepare(pictures), output_hidden_states=True).hidden_states
    for layer, state in zip(backbone.encode(pictures)[1].layers, states, strict=True):
        torch.testing.assert_close(layer.values, state[1, 1:])


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_siglips_features_are_the_stock_models_on_any_number_of_cores(model_folder, pictures, threads):
    from transformers import SiglipModel

    backbone, before = make("siglip", model_folder), torch.get_num_threads()
    stock = SiglipModel.from_pretrained(backbone.name).vision_model
    states = stock(backbone.prepare(pictures), output_hidden_states=True).hidden_states
    torch.set_num_threads(threads)
    try:
        encoded = backbone.encode(pictures)
    finally:
        torch.set_num_threads(before)
    found = torch.stack([torch.stack([layer.values for layer in one.layers]) for one in encoded], dim=1)
    torch.testing.assert_close(found, torch.stack(states))


@pytest.mark.parametrize(("kind", "padding"), [("siglip", "max_length"), ("clip", False)])
@torch.no_grad()
def test_a_prompts_embedding_is_the_stock_models_for_that_prompt_alone(model_folder, kind, padding):
    from transformers import AutoModel, AutoTokenizer

    backbone, prompts = make(kind, model_folder), ["a car", "a photo of a person."]
    stock, tokenizer = AutoModel.from_pretrained(backbone.name), AutoTokenizer.from_pretrained(backbone.name)
    for prompt, found in zip(prompts, backbone.embed_text(prompts), strict=True):
        ids = tokenizer(
            prompt, padding=padding, max_length=16, truncation=True, return_tensors="pt"
        ).input_ids
        expected = stock(ids, torch.zeros(1, 3, 48, 48)).text_embeds[0]
        torch.testing.assert_close(found / found.norm(), expected)


def test_a_folder_without_its_tokenizer_is_an_error(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("clip"), tmp_path / "clip", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(InputError, match="has no tokenizer files"):
        Clip(name=str(folder), device="cpu").embed_text(["a car"])


def test_the_quick_gelu_is_the_tanh_form():
    from transformers.activations import GELUTanh

    block, values = torch.nn.Module(), torch.linspace(-30, 30, 300_000).view(3, -1)
    block.activation_fn = GELUTanh()
    speed_up_gelu(block)
    assert not isinstance(block.activation_fn, GELUTanh)
    expected = torch.nn.functional.gelu(values.double(), approximate="tanh").float()
    torch.testing.assert_close(block.activation_fn(values), expected, atol=1e-6, rtol=1e-6)


def test_siglip_2_finds_the_astronaut(real_weights, tmp_path):
    real_weights(name := "google/siglip2-base-patch16-224")
    extractor = Extractor(Siglip(name=name), Cache(tmp_path))
    photos = {photo.name.split(".")[0]: photo for photo in Sample().photos()}
    layers = [one.layers[-1] for one in extractor.features([photos["astronaut"], photos["coffee"]])]
    person, cup = text_scores(extractor, layers, ["person"], BACKGROUND)
    assert person.max() > 0.5 > cup.max()
    capitals = text_scores(extractor, layers, ["person"], [word.title() for word in BACKGROUND])
    torch.testing.assert_close(capitals[0], person)


def test_siglips_patch_embedding_is_the_heads_attention_over_that_patch_alone(model_folder):
    backbone, patches = make("siglip", model_folder), torch.randn(5, 32)
    tower = backbone.network.module
    alone = tower.post_layernorm(patches)[:, None]
    expected = tower.head.attention(tower.head.probe.expand(5, -1, -1), alone, alone)[0][:, 0]
    torch.testing.assert_close(backbone.embed_patches(patches), expected, atol=1e-5, rtol=1e-4)


def test_missing_damaged_or_foreign_weights_are_an_error(model_folder, pictures, tmp_path):
    folder = shutil.copytree(model_folder("siglip"), tmp_path / "siglip")
    file = folder / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "layers.1.mlp" not in k}, file)
    with pytest.raises(InputError, match="lack"):
        Siglip(name=str(folder)).encode(pictures)
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(InputError, match="Cannot load"):
        Siglip(name=str(folder)).encode(pictures)
    with pytest.raises(InputError, match="is a clip model"):
        Siglip(name=str(model_folder("clip"))).encode(pictures)
    with pytest.raises(InputError, match="does not exist"):
        Siglip(name=str(tmp_path / "absent")).fingerprint()


def test_features_are_encoded_once_and_again_after_damage_or_new_weights(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("siglip"), tmp_path / "siglip")
    photos, cache = Sample(limit=3).photos(), Cache(tmp_path / "cache")

    def extract(batch_size=2):
        extractor = Extractor(Siglip(name=str(folder), device="cpu", batch_size=batch_size), cache)
        return torch.stack([f.layers[-1].values for f in extractor.features(photos)]), extractor.encoded

    (cold, first), (warm, second) = extract(), extract(batch_size=3)
    assert (first, second) == (3, 0) and torch.equal(cold, warm)
    entry = next((tmp_path / "cache" / "features").iterdir())
    entry.write_bytes(entry.read_bytes()[:-4] + b"\0\0\0\1")
    repaired, count = extract()
    assert count == 1 and torch.allclose(repaired, cold, atol=1e-5)
    weights = {key: tensor * 1.1 for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    assert extract()[1] == 3


@pytest.mark.gpu
@pytest.mark.parametrize("kind", CASES)
def test_half_precision_on_a_gpu_agrees_with_the_cpu(kind, model_folder, pictures):
    on_cpu, on_gpu = (make(kind, model_folder, device).encode(pictures)[0] for device in ("cpu", "cuda"))
    for exact, half in zip(on_cpu.layers, on_gpu.layers, strict=True):
        assert half.values.dtype == torch.float16
        assert (half.values - exact.values).norm() < 0.05 * exact.values.norm()


@pytest.mark.parametrize(("kind", "name"), [("resnet", "layer2"), ("vit", "blocks.0"), ("swin", "layers.1")])
def test_a_timm_models_own_name_gives_that_modules_output(kind, name, model_folder, pictures):
    backbone, outputs = make(kind, model_folder), []
    with backbone.network.module.get_submodule(name).register_forward_hook(
        lambda *call: outputs.append(call[2])
    ):
        tokens = (
            BackboneLayer(backbone, name, torch.device("cpu"))
            .encoded(Picture.of(pictures[0]), Cache())
            .tokens
        )
    output = outputs[0][0].permute(1, 2, 0) if kind == "resnet" else outputs[0][0]
    assert tokens.equal(output.flatten(0, -2)[-len(tokens) :])


@pytest.mark.parametrize("kind", ["siglip", "llava", "dinov2", "detr", "resnet"])
def test_a_layers_name_is_checked_without_the_weights(kind, model_folder, tmp_path):
    shutil.copy(model_folder(kind) / "config.json", tmp_path)
    backbone = CASES[kind][0](name=str(tmp_path), **CASES[kind][1])
    assert backbone.layer_places == make(kind, model_folder).layer_places
    with pytest.raises(InputError, match=r"layer=layer9 is not known: choose from .*(block|stage)1"):
        BackboneLayer(backbone, "layer9", torch.device("cpu"))


@pytest.mark.parametrize("kind", CASES)
def test_stopping_at_a_layer_gives_that_layer_of_the_whole_pass(kind, model_folder, pictures):
    backbone = make(kind, model_folder)
    backbone.encode_to(pictures[:1], 0)  # the first pass sets a model's hooks up
    (whole,) = backbone.encode(pictures[:1])
    assert len(whole.layers) == len(CASES[kind][2])
    for place in {0, 1, len(whole.layers) // 2, len(whole.layers) - 1}:
        (layer,), expected = backbone.encode_to(pictures[:1], place)[0].layers, whole.layers[place]
        assert (layer.name, layer.grid) == (expected.name, expected.grid)
        assert layer.values.equal(expected.values)
