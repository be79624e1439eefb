"""Small random models of the real classes, saved to folders as users' models are."""

import os
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from bodhi_exp.vlm.base import EncodedImage
from bodhi_exp.vlm.llava import Llava
from bodhi_exp.vlm.qwen_vl import QwenVl
from bodhi_exp.vlm.smolvlm import SmolVlm

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SPECIAL = [
    "<pad>",
    "<s>",
    "</s>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
]
CHAT = "<s>User:<image>{{ messages[0]['content'][1]['text'] }}<end_of_utterance>\nAssistant:"


QWEN_SPECIAL = [*SPECIAL[:3], "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_CHAT = (
    "<s>user\n<|vision_start|><|image_pad|><|vision_end|>{{ messages[0]['content'][1]['text'] }}"
    "\n<s>assistant{{ '\\n' }}"
)


def tokenizer(template="$A", special=SPECIAL):
    vocabulary = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=special[3:],
    )


def _text(**options):
    return {**SIZES, "vocab_size": 263, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **options}


def _decoder(**options):
    # Large weights make the answers depend on the image and on the positions.
    return hf.LlamaConfig(**_text(num_key_value_heads=2, **{"initializer_range": 0.3, **options}))


def _smolvlm(family="Idefics3"):
    vision = {**SIZES, "image_size": 64, "patch_size": 4, "initializer_range": 0.3}
    config = getattr(hf, f"{family}Config")(
        vision_config=vision, text_config=_decoder(), scale_factor=2, image_token_id=3, pad_token_id=0
    )
    images = getattr(hf, f"{family}ImageProcessor")(
        size={"longest_edge": 128}, max_image_size={"longest_edge": 64}, do_image_splitting=False
    )
    return getattr(hf, f"{family}ForConditionalGeneration")(config), hf.Idefics3Processor(
        images, tokenizer(), image_seq_len=64, chat_template=CHAT
    )


def _llava(patch=8, **options):
    vision = hf.CLIPVisionConfig(**SIZES, image_size=64, patch_size=patch)
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=_decoder(**options),
        image_token_index=3,
        image_seq_length=(64 // patch) ** 2,
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    processor = hf.LlavaProcessor(
        images,
        tokenizer("<s> $A"),
        patch_size=patch,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    return hf.LlavaForConditionalGeneration(config), processor


def _qwen(family, **vision):
    """An image of 64 pixels a side gives 8 by 8 tokens."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = _text(
        num_hidden_layers=4, num_key_value_heads=2, head_dim=8, initializer_range=0.2, rope_parameters=rope
    )
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    config = getattr(hf, f"{family}Config")(
        text_config=text,
        vision_config={**sizes, "depth": 3, "patch_size": 4, "initializer_range": 0.2, **vision},
        **{
            f"{name}_token_id": 3 + n
            for n, name in enumerate(("image", "vision_start", "vision_end", "video"))
        },
    )
    images = hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 128 * 128})
    videos = hf.Qwen3VLVideoProcessor() if family == "Qwen3VL" else hf.Qwen2VLVideoProcessor()
    return getattr(hf, f"{family}ForConditionalGeneration")(config), getattr(hf, f"{family}Processor")(
        images, tokenizer(special=QWEN_SPECIAL), videos, chat_template=QWEN_CHAT
    )


def _coarse():
    """Four visual tokens, which carry their positions as a trained model's do."""
    model, processor = _llava(patch=32, initializer_range=0.1)
    model.model.vision_tower.embeddings.position_embedding.weight.data.normal_(std=2)
    return model, processor


def _wide():
    """Four visual tokens in a decoder that is wider than a prompt is long, as a real one is."""
    return _llava(patch=32, hidden_size=96, intermediate_size=192, num_hidden_layers=3, initializer_range=0.1)


def _clip():
    vision = {**SIZES, "image_size": 32, "patch_size": 8}
    config = hf.CLIPConfig(text_config=_text(), vision_config=vision, projection_dim=24)
    return hf.CLIPModel(config), tokenizer("<s> $A </s>")


def _clip_of_deep():
    """The CLIP that the deep LLaVA of the same seed has its vision encoder from."""
    tower = MAKERS["deep"]()[0].model.vision_tower
    text = _text(max_position_embeddings=24)
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=tower.config, projection_dim=24))
    model.vision_model.load_state_dict(tower.state_dict())
    model.vision_model.post_layernorm.weight.data.normal_()
    return model, tokenizer("<s> $A </s>")


def _dinov2():
    return (
        hf.Dinov2Model(
            hf.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=14)
        ),
    )


MAKERS = {
    "smolvlm": _smolvlm,
    "smolvlm2": partial(_smolvlm, "SmolVLM"),
    "qwen2_5": partial(_qwen, "Qwen2_5_VL", window_size=24, fullatt_block_indexes=[2]),
    "qwen3": partial(_qwen, "Qwen3VL", deepstack_visual_indexes=[0, 1], num_position_embeddings=36),
    "llava": _llava,
    "deep": partial(_llava, num_hidden_layers=4, initializer_range=0.1),  # with room for two cuts
    "coarse": _coarse,
    "wide": _wide,
    "clip": _clip,
    "clip_of_deep": _clip_of_deep,
    "dinov2": _dinov2,
}


@cache
def _saved(base: Path, kind: str, seed: int) -> str:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for part in MAKERS[kind]():
            part.save_pretrained(base / f"tiny-{kind}-{seed}")
    return str(base / f"tiny-{kind}-{seed}")


def tiny_folder(tmp_path_factory, kind, seed=0):
    return _saved(tmp_path_factory.getbasetemp(), kind, seed)


def tiny_vlm(tmp_path_factory, kind="llava", seed=0, **options):
    settings = {"instruction": "", "dtype": "float32", "max_new_tokens": 4, **options}
    wrapper = {"smol": SmolVlm, "qwen": QwenVl}.get(kind[:4], Llava)
    if wrapper is Llava:  # the tokenizer has a token for each letter, so the usual one would triple the work
        settings.setdefault("system_prompt", "")
    return wrapper(name=tiny_folder(tmp_path_factory, kind, seed), **settings)


@pytest.fixture(scope="session")
def deep_vlm(tmp_path_factory):
    return tiny_vlm(tmp_path_factory, "deep")


@dataclass(kw_only=True, eq=False)
class Varying(Llava):
    """Gives a wide image half the rows of tokens, and a tall one half the columns. It has no one grid."""

    @property
    def grid(self):
        raise AssertionError("the grid is each image's own")

    def encode(self, image):
        with torch.no_grad():
            full = self._encode(self.pixels(image))
        steps = 1 + (image.width > image.height), 1 + (image.width < image.height)
        cells = torch.arange(64).view(8, 8)[:: steps[0], :: steps[1]]
        parts = (part[cells.flatten()] for part in (full.tokens, full.features, full.attention, full.keys))
        return EncodedImage(*parts, tuple(cells.shape))


def noise_image(seed, size=(64, 64)):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    )


def real_data(name):
    """Return the folder of a real sample, or skip the test."""
    folder = Path(os.environ.get("BODHI_TEST_DATA", "absent")) / name
    if not folder.is_dir():
        pytest.skip("BODHI_TEST_DATA does not hold the real samples")
    return folder
