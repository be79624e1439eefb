"""Estimating a model's memory without loading its weights, and freeing that memory."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import nn

from bodhi_exp.core.devices import free_gpu_memory
from bodhi_exp.core.hub import loading, settings_folder
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.vlm.answers import answers_at_once
from bodhi_exp.vlm.base import Vlm

_OVERHEAD_GB = 2.0  # the libraries, and the features that are held in memory
_FLOAT, _TRIED = 4, 64


def weightless(vlm: Vlm) -> Any:
    """Return the stock model on the meta device, where its tensors have shapes and no values."""
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(vlm.config)


def tokens_for(vlm: Vlm, image: Image.Image) -> int:
    """Return at most how many visual tokens an image gives, from the size of the vision encoder's input."""
    vision = vlm.config.vision_config
    joined = getattr(vlm.config, "scale_factor", 1) * getattr(vision, "spatial_merge_size", 1)
    values = 3 * (vision.patch_size * joined) ** 2 * getattr(vision, "temporal_patch_size", 1)
    return int(vlm.pixels(image).numel() // values)


def _positions(vlm: Vlm, questions: Sequence[Question]) -> int:
    """Return the longest prompt with its answer: the longest text, with the largest of a few images."""
    if not questions:
        text, visual = vlm.max_question_tokens, tokens_for(vlm, Image.new("RGB", (640, 480)))
    else:
        longest = sorted({question.text for question in questions}, key=len)[-_TRIED:]
        some = questions[:: -(-len(questions) // _TRIED)]
        largest = max(
            (question.photo for question in some), key=lambda photo: math.prod(photo.upright_size())
        )
        text, visual = max(map(vlm.question_tokens, longest)), tokens_for(vlm, largest.load())
    return vlm.image_start + visual + text + vlm.max_new_tokens


def _encoder_bytes(name: str) -> int:
    """Return the size in float32 of a model that runs beside the VLM, from its config."""
    from transformers import AutoConfig, AutoModel

    with loading(name), torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(settings_folder(name)))
    return _FLOAT * int(model.num_parameters())


def _batch_bytes(vlm: Vlm, model: Any, positions: int, answers: int, teacher: str | None) -> int:
    """Return the most that a batch holds: of `answers` prompts that are answered, or of a teacher's."""
    value, layer = getattr(torch, vlm.dtype).itemsize, model.get_decoder().layers[0]
    width, mlp = layer.mlp.down_proj.out_features, layer.mlp.down_proj.in_features
    # For one position. `passing` is the most within one layer, with an adapter, which computes in float32.
    cached = 2 * value * layer.self_attn.k_proj.out_features * vlm.depth
    passing = (3 * _FLOAT + 2 * value) * mlp + (2 * _FLOAT + 3 * value) * width
    answering = answers * positions * (cached + passing)
    if teacher is None:
        return int(answering)
    # A teacher keeps every layer's attention weights. Gradients need all else that the layers computed too.
    scores = vlm.config.text_config.num_attention_heads * positions
    kept = value * scores
    if teacher == "gradient":
        kept += (_FLOAT + value) * scores + (2 * _FLOAT + 8 * value) * width + 3 * value * mlp
    teaching = vlm.batch_size * positions * (vlm.depth * kept + cached + passing + 4 * _FLOAT * scores)
    return int(max(answering, teaching))


def memory_gb(
    vlm: Vlm,
    encoders: Sequence[str] = (),
    *,
    copies: int = 1,
    questions: Sequence[Question] = (),
    batch_size: int | None = None,
    teacher: str | None = None,
) -> float:
    """Estimate the most gigabytes that a run needs if nothing is pruned. No weights are read or downloaded.

    Args:
        encoders: The names of the models that run beside the VLM.
        copies: How many copies of the VLM there are.
        questions: Those that it answers. With none, the longest that it takes is assumed.
        batch_size: How many it answers at once, if the task has a setting of its own.
        teacher: The kind of teacher, if a pruner is trained.
    """
    model = weightless(vlm)
    size = copies * model.num_parameters() * getattr(torch, vlm.dtype).itemsize
    size += sum(map(_encoder_bytes, encoders))
    size += _batch_bytes(vlm, model, _positions(vlm, questions), batch_size or answers_at_once(vlm), teacher)
    return float(round(size / 1e9 + _OVERHEAD_GB, 1))


def unload(vlm: Vlm) -> None:
    """Let go of a model's weights. They load again when they are next used."""
    for name in [name for name, value in vars(vlm).items() if isinstance(value, nn.Module)]:
        if isinstance(getattr(type(vlm), name, None), cached_property):
            delattr(vlm, name)
    free_gpu_memory()
