"""The files that a config names, and that no component's own fingerprint covers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bodhi_exp.core.code import is_ours
from bodhi_exp.core.identity import existing_path

_READ_BY_TASKS = ("public_images", "task.sensitivity_checkpoint")


def _texts(name: str, node: Any, *, is_users: bool) -> Iterator[tuple[str, str]]:
    """Yield the settings that may name such a file: any text that a user's own component is given."""
    if isinstance(node, dict):
        if "_target_" in node:
            is_users = not is_ours(node["_target_"])
        for key, value in node.items():
            yield from _texts(f"{name}.{key}".lstrip("."), value, is_users=is_users)
    elif isinstance(node, list):
        for value in node:
            yield from _texts(name, value, is_users=is_users)
    elif isinstance(node, str) and node and (is_users or name in _READ_BY_TASKS):
        yield name, node


def named_files(config: dict[str, Any], workdir: Path) -> dict[str, list[Path]]:
    """Return the files and folders that exist, by setting. A folder that holds the run's own output is left out."""
    found: dict[str, list[Path]] = {}
    for name, text in _texts("", config, is_users=False):
        path = existing_path(text)
        if path and not workdir.is_relative_to(path):
            found.setdefault(name, []).append(path)
    return found
