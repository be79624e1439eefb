"""Small random models of the real classes, saved as their makers save them."""

from functools import partial

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {**SIZES, "image_size": 48, "patch_size": 8}
TEXT = {
    **SIZES,
    "vocab_size": 64,
    "max_position_embeddings": 16,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}


def _save_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    from bodhi_exp.sensitivity.text import BACKGROUND

    words = ["<unk>", "</s>", "a", "photo", "of", ".", "person", "car", *BACKGROUND]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="</s>", unk_token="<unk>").save_pretrained(
        folder
    )


def _contrastive(prefix, folder):
    import transformers

    config = getattr(transformers, f"{prefix}Config")(text_config=TEXT, vision_config=VISION)
    getattr(transformers, f"{prefix}Model")(config).save_pretrained(folder)
    _save_tokenizer(folder)


def _llava(folder):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    vision, text = {**VISION, "model_type": "clip_vision_model"}, {**TEXT, "model_type": "llama"}
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=5)
    LlavaForConditionalGeneration(config).save_pretrained(folder, max_shard_size="20KB")


def _smolvlm(folder):
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    text = {**TEXT, "model_type": "llama"}
    config = Idefics3Config(vision_config=VISION, text_config=text, image_token_id=5, pad_token_id=1)
    Idefics3ForConditionalGeneration(config).save_pretrained(folder)


def _blip(folder):
    from transformers import BlipConfig, BlipForQuestionAnswering

    config = BlipConfig(text_config=TEXT, vision_config={**VISION, "initializer_range": 0.02})
    BlipForQuestionAnswering(config).save_pretrained(folder)


def _dinov2(prefix, folder):
    import transformers

    config = getattr(transformers, f"{prefix}Config")(**VISION)
    getattr(transformers, f"{prefix}Model")(config).save_pretrained(folder)


def _detr(folder):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    stages = ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4, out_indices=[1, 2, 3, 4]
    )
    labels = {0: "N/A", 1: "Person", 2: "car"}
    sizes = {
        f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 32))
    }
    config = DetrConfig(backbone_config=stages, d_model=32, num_queries=5, id2label=labels, **sizes)
    DetrForObjectDetection(config).save_pretrained(folder)


def _timm(architecture, arguments, folder):
    import timm

    model = timm.create_model(architecture, **arguments)
    model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (3, 64, 64)}
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)


def _yolo(architecture, folder):
    import pytest
    import torch

    from bodhi_exp.backbones.yolo import _ultralytics
    from bodhi_exp.core.errors import InputError

    try:
        tasks = _ultralytics()
    except InputError:
        pytest.skip("needs the yolo extra")
    model = tasks.DetectionModel(architecture, nc=2, verbose=False)
    model.names = {0: "person", 1: "car"}
    with torch.no_grad():  # random batch norms would shrink every feature to nothing
        for _ in range(150):
            model(torch.rand(2, 3, 64, 64))
    folder.mkdir()
    torch.save({"model": model}, folder / "weights.pt")


def _mae(captions, file):
    """Random tensors under the names that the authors' code gives them, at its smallest size."""
    import argparse

    import torch

    width = 192
    matrices = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}
    weights = {"patch_embed.proj": (width, 3, 16, 16), "norm": (width,), "decoder_embed": (8, width)}
    for block in range(12):
        weights |= {f"blocks.{block}.norm{number}": (width,) for number in (1, 2)}
        weights |= {f"blocks.{block}.{name}": (a * width, b * width) for name, (a, b) in matrices.items()}
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    shapes |= {f"{n}.bias": shape[:1] for n, shape in weights.items() if not (captions and "qkv" in n)}
    shapes |= {"cls_token": (1, 1, width), "pos_embed": (1, 197, width)}
    shapes |= {"mask_token": (1, 1, 8), "decoder_pos_embed": (1, 197, 8)}
    if captions:
        shapes |= {f"encoder_{kind}_type_embedding": (1, 1, width) for kind in ("image", "text")}
        shapes |= {"text_pos_embed": (1, 4, width), "text_embedding_layer_SimVLM.weight": (4, 8)}
        shapes |= {"mask_token_text": (1, 1, 8), "text_decoder_pos_embed": (1, 4, 8)}
    state = {
        name: 0.05 * torch.randn(shape) + ("norm" in name and "weight" in name)
        for name, shape in shapes.items()
    }
    torch.save({"model": state, "epoch": 3, "args": argparse.Namespace(sigma=0.5)}, file)


MAKERS = {
    "siglip": partial(_contrastive, "Siglip"),
    "clip": partial(_contrastive, "CLIP"),
    "llava": _llava,
    "smolvlm": _smolvlm,
    "blip": _blip,
    "dinov2": partial(_dinov2, "Dinov2"),
    "dinov2_registers": partial(_dinov2, "Dinov2WithRegisters"),
    "detr": _detr,
    "resnet": partial(_timm, "resnet10t", {}),
    "cspdarknet": partial(_timm, "cs3darknet_s", {}),
    "vit": partial(_timm, "vit_tiny_patch16_224", {"img_size": 64, "depth": 2, "reg_tokens": 8}),
    "swin": partial(
        _timm, "swin_tiny_patch4_window7_224", {"img_size": 64, "embed_dim": 24, "window_size": 2}
    ),
    "vip": partial(_mae, False),
    "dp_cap": partial(_mae, True),
    "yolov8": partial(_yolo, "yolov8n.yaml"),
    "yolov10": partial(_yolo, "yolov10n.yaml"),
}
