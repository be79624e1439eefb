"""Random models of the real classes, saved to folders so that they load as a user's models do."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks.gpu.sizes import Decoder, Sizes, Tower
from bodhi_exp.core.streams import seeded_torch

_SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<fake_token_around_image>", "<global-img>"]
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_IMAGE = _SPECIAL.index("<image>")
_CHAT = "<s>User:<image>{{ messages[0]['content'][1]['text'] }}\nAssistant:"
_SIGLIP_VOCABULARY = 32000

Parts = tuple[Any, Any, Any]  # a model's class, its config, and its processor if it has one


def _tokenizer(size: int, template: str = "$A") -> Any:
    """One token a word, so that prompts are about as long as real ones. It knows numbers, and no other words."""
    words = [*_SPECIAL, *map(str, range(size - len(_SPECIAL)))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), _SPECIAL, strict=False))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=_SPECIAL[_IMAGE:], **names)


def _siglip(sizes: Sizes) -> Parts:
    vision = sizes.siglip.settings()
    text = {name: size for name, size in vision.items() if name not in ("image_size", "patch_size")}
    config = hf.SiglipConfig(
        text_config=text | _IDS | {"vocab_size": _SIGLIP_VOCABULARY}, vision_config=vision
    )
    return hf.AutoModel, config, _tokenizer(_SIGLIP_VOCABULARY, "$A </s>")


def _dinov2(sizes: Sizes) -> Parts:
    return hf.AutoModel, hf.Dinov2Config(**sizes.dinov2.settings()), None


def _smolvlm(sizes: Sizes) -> Parts:
    (tower, decoder), shrink = sizes.smolvlm, 4
    config = hf.Idefics3Config(
        vision_config=tower.settings(),
        text_config=hf.LlamaConfig(**decoder.settings(), **_IDS),
        scale_factor=shrink,
        image_token_id=_IMAGE,
        pad_token_id=0,
    )
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": 4 * tower.side}, max_image_size={"longest_edge": tower.side}
    )
    tokens = (tower.side // tower.patch // shrink) ** 2
    processor = hf.Idefics3Processor(
        images, _tokenizer(decoder.vocabulary), image_seq_len=tokens, chat_template=_CHAT
    )
    return hf.AutoModelForImageTextToText, config, processor


def _llava_of(tower: Tower, decoder: Decoder) -> Parts:
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**tower.settings()),
        text_config=hf.LlamaConfig(**decoder.settings(), **_IDS),
        image_token_index=_IMAGE,
        image_seq_length=(tower.side // tower.patch) ** 2,
    )
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": tower.side}, crop_size=tower.side),
        _tokenizer(decoder.vocabulary, "<s> $A"),
        patch_size=tower.patch,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    return hf.AutoModelForImageTextToText, config, processor


_PARTS: dict[str, Callable[[Sizes], Parts]] = {
    "SigLIP": _siglip,
    "DINOv2": _dinov2,
    "SmolVLM": _smolvlm,
    "LLaVA": lambda sizes: _llava_of(*sizes.llava),
    # The whole model would take 28 GB on the CPU.
    "LLaVA with 2 layers": lambda sizes: _llava_of(sizes.llava[0], replace(sizes.llava[1], layers=2)),
}


def parameter_count(model: str, sizes: Sizes) -> int:
    """Return a model's size without making its weights."""
    kind, config, _ = _PARTS[model](sizes)
    with torch.device("meta"):
        return int(kind.from_config(config).num_parameters())


def save_random(model: str, sizes: Sizes, folder: Path, device: torch.device) -> None:
    """Write a model in float16. Its weights are drawn on the device, where seven billion take a second."""
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    kind, config, processor = _PARTS[model](sizes)
    with seeded_torch(0, model), device:
        network = kind.from_config(config, dtype=torch.float16)
    network.save_pretrained(folder, max_shard_size="2GB")
    if processor is not None:
        processor.save_pretrained(folder)
