"""Loading frozen transformers models."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import read_json
from bodhi_exp.core.hub import download, loading, locate


def _stored_config(name: str) -> Any:
    """Return a model's config without fetching its weights, or None if `locate` will have to say why not."""
    if (folder := Path(name).expanduser()).is_dir():
        return read_json(folder / "config.json") if (folder / "config.json").is_file() else None
    for offline in (True, False):
        with suppress(InputError):
            return read_json(download(name, ["config.json"], offline=offline) / "config.json")
    return None


@cache
def require_converted(name: str) -> None:
    """Refuse the LLaVA authors' format. transformers would take its config for that of a default model."""
    config = _stored_config(name)
    if isinstance(config, dict) and "mm_vision_tower" in config and "vision_config" not in config:
        size = "13b" if config.get("hidden_size") == 5120 else "7b"
        raise InputError(
            f"{name} is in the LLaVA authors' own format, which transformers cannot load. Use the llava-hf "
            f"conversion, such as vlm.name=llava-hf/llava-1.5-{size}-hf. Convert a model that you tuned with "
            "transformers' script convert_llava_weights_to_hf.py."
        )


def load_weights(kind: Any, name: str, dtype: str, **options: Any) -> Any:
    """Return a frozen model. transformers would fill absent weights at random; that is an error here."""
    from transformers.utils import logging

    require_converted(name)
    logging.disable_progress_bar()
    with loading(name):
        model, report = kind.from_pretrained(
            locate(name), dtype=getattr(torch, dtype), output_loading_info=True, **options
        )
    missing = sorted(report["missing_keys"])
    require((not missing, f"{name} lacks {len(missing)} weights, such as {missing[:1]}: download it again."))
    return model.eval().requires_grad_(False)
