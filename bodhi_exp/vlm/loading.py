"""Loading frozen transformers models."""

from typing import Any

import torch

from bodhi_exp.core.errors import require
from bodhi_exp.core.hub import loading, locate


def load_weights(kind: Any, name: str, dtype: str, **options: Any) -> Any:
    """Load a frozen transformers model, refusing the random weights that would replace missing ones."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    with loading(name):
        model, report = kind.from_pretrained(
            locate(name), dtype=getattr(torch, dtype), output_loading_info=True, **options
        )
    missing = sorted(report["missing_keys"])
    require((not missing, f"{name} lacks {len(missing)} weights, such as {missing[:1]}: download it again."))
    return model.eval().requires_grad_(False)
