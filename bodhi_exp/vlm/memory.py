"""Estimating a model's memory without loading its weights, and freeing that memory."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import nn

from bodhi_exp.core.devices import free_gpu_memory
from bodhi_exp.core.hub import locate, weight_files
from bodhi_exp.vlm.base import Vlm

# The libraries, the features held in memory, and one batch.
_OVERHEAD_GB = 2.0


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


def memory_gb(vlm: Vlm, encoders: Sequence[str] = (), *, copies: int = 1) -> float:
    """Estimate the gigabytes for `copies` of a model, and for the named encoders beside it."""
    size = copies * weightless(vlm).num_parameters() * getattr(torch, vlm.dtype).itemsize
    size += sum(file.stat().st_size for name in encoders for file in weight_files(locate(name)))
    return float(round(size / 1e9 + _OVERHEAD_GB, 1))


def unload(vlm: Vlm) -> None:
    """Let go of a model's weights. They load again when they are next used."""
    for name in [name for name, value in vars(vlm).items() if isinstance(value, nn.Module)]:
        if isinstance(getattr(type(vlm), name, None), cached_property):
            delattr(vlm, name)
    free_gpu_memory()
