"""The settings that name a file or a folder."""

import os
import re
from pathlib import Path
from typing import Any

from bodhi_exp.core.identity import digest

_PATHS = {
    "root", "clean", "observed", "sensitive", "masks", "images", "name", "checkpoint", "sensitivity_checkpoint",
    "text_encoder", "patch_encoder", "adapter", "recording", "resume", "public_images", "folder",
    "annotations", "classes", "coco", "mot", "vqav2", "vqa_rad",
}  # fmt: skip
_HUB_MODEL = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")


def anchored(node: Any, origin: Path, key: str = "") -> Any:
    """Return a config in which the relative paths that exist in `origin` work from any folder."""
    if isinstance(node, dict):
        return {name: anchored(value, origin, name) for name, value in node.items()}
    if isinstance(node, list):
        return [anchored(item, origin, key) for item in node]
    found = key in _PATHS and isinstance(node, str) and node and os.path.exists(origin / node)  # noqa: PTH110
    return str(origin / node) if found else node


def shareable(key: str, value: str) -> str:
    """Return a setting's value or, if it may be a file's name or a question, a short mark in its place."""
    last = key.rpartition(".")[2]
    on_hub = last.endswith(("name", "encoder")) and _HUB_MODEL.fullmatch(value)
    is_path = (last in _PATHS and "." in key) or last in ("adapter", "recording", "public_images")
    is_question = last in ("question", "questions", "instruction")
    is_text = is_question or re.search(r"[/\\?]|\.[A-Za-z]\w{1,4}$", value)
    plain = re.fullmatch(r"null|[\d.]+", value) or (on_hub and not os.path.exists(value))  # noqa: PTH110
    return f"#{digest(value)[:6]}" if (is_path or is_text) and not plain else value
