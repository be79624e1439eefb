"""The memory that a run needs, estimated without loading any weights."""

from collections.abc import Sequence

import torch

from bodhi_exp.core.hub import locate, weight_files
from bodhi_exp.vlm.base import Vlm

# The libraries, the features held in memory, and one batch.
_OVERHEAD_GB = 2.0


def memory_gb(vlm: Vlm, encoders: Sequence[str] = (), *, copies: int = 1, extra_gb: float = 0) -> float:
    """Return the gigabytes for so many copies of a model, and for the named encoders beside it."""
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        parameters = AutoModelForImageTextToText.from_config(vlm.config).num_parameters()
    size = copies * parameters * getattr(torch, vlm.dtype).itemsize
    size += sum(file.stat().st_size for name in encoders for file in weight_files(locate(name)))
    return float(round(size / 1e9 + _OVERHEAD_GB + extra_gb, 1))
