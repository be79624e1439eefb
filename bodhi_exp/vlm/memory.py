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
_TRIED = 64
FLOAT = 4  # bytes: adapters compute in float32, whatever the model's precision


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


def passing_bytes(vlm: Vlm, model: Any) -> int:
    """Return the most that an adapted layer holds for a moment, for one position. `model` is `weightless`."""
    value, down = getattr(torch, vlm.dtype).itemsize, model.get_decoder().layers[0].mlp.down_proj
    # At its fullest, an adapted projection of the MLP has its output three times over in float32.
    return int((3 * FLOAT + 2 * value) * down.in_features + (2 * FLOAT + 3 * value) * down.out_features)


def answering_bytes(vlm: Vlm, model: Any) -> int:
    """Return what one position costs while it is answered: every layer's keys and values, and one layer's work."""
    keys = model.get_decoder().layers[0].self_attn.k_proj.out_features
    return int(2 * getattr(torch, vlm.dtype).itemsize * keys * vlm.depth + passing_bytes(vlm, model))


def _positions(vlm: Vlm, questions: Sequence[Question]) -> int:
    """Return the longest prompt with its answer: the longest text, with the largest of a few images."""
    if not questions:
        text, visual = vlm.max_question_tokens, tokens_for(vlm, Image.new("RGB", (640, 480)))
    else:
        longest = sorted({question.text for question in questions}, key=len)[-_TRIED:]
        some = questions[:: -(-len(questions) // _TRIED)]
        largest = max((q.photo for q in some), key=lambda photo: math.prod(photo.upright_size()))
        text, visual = max(map(vlm.question_tokens, longest)), tokens_for(vlm, largest.load())
    return vlm.image_start + visual + text + vlm.max_new_tokens


def _encoder_bytes(name: str) -> int:
    """Return the size in float32 of a model that runs beside the VLM, from its config."""
    from transformers import AutoConfig, AutoModel

    with loading(name), torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(settings_folder(name)))
    return FLOAT * int(model.num_parameters())


def _teaching_bytes(vlm: Vlm, model: Any, positions: int, teacher: str) -> int:
    """Return what one position costs while a teacher ranks the tokens of a prompt of so many."""
    value, down = getattr(torch, vlm.dtype).itemsize, model.get_decoder().layers[0].mlp.down_proj
    # A teacher keeps every layer's attention weights. Gradients need all else that the layers computed too.
    scores = vlm.config.text_config.num_attention_heads * positions
    kept = value * scores
    if teacher == "gradient":
        kept += (FLOAT + value) * scores + (2 * FLOAT + 8 * value) * down.out_features
        kept += 3 * value * down.in_features
    return int(vlm.depth * kept + answering_bytes(vlm, model) + 4 * FLOAT * scores)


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
    positions = _positions(vlm, questions)
    answering = (batch_size or answers_at_once(vlm)) * answering_bytes(vlm, model)
    teaching = vlm.batch_size * _teaching_bytes(vlm, model, positions, teacher) if teacher else 0
    size += positions * max(answering, teaching)
    return float(round(size / 1e9 + _OVERHEAD_GB, 1))


def unload(vlm: Vlm) -> None:
    """Let go of a model's weights. They load again when they are next used."""
    for name in [name for name, value in vars(vlm).items() if isinstance(value, nn.Module)]:
        if isinstance(getattr(type(vlm), name, None), cached_property):
            delattr(vlm, name)
    free_gpu_memory()
