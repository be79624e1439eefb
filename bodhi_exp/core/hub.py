"""Finding pretrained weights, by Hub name or in a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import read_json
from bodhi_exp.core.identity import digest, file_digest

_SETTINGS = ["*.json", "*.model", "*.txt", "*.jinja"]
# Older releases, CLIP's among them, have only the second form; PyTorch reads it with weights_only=True.
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]
_ADVICE = "Check the name and your connection, or give a folder that holds the model."


def _weight_names(folder: Path, pattern: str, part: str) -> list[str]:
    """Return the weight files of one format; of a sharded model, those with a tensor named like `part`."""
    for index in folder.glob(f"{pattern}.index.json"):
        return sorted({file for tensor, file in read_json(index)["weight_map"].items() if part in tensor})
    return sorted(path.name for path in folder.glob(pattern))


def weight_files(folder: Path, part: str = "") -> list[Path]:
    """Return a folder's weight files, or nothing if one of them is missing."""
    for pattern in _WEIGHTS:
        files = [folder / name for name in _weight_names(folder, pattern, part)]
        if files and all(file.is_file() for file in files):
            return files
    return []


def download(name: str, patterns: list[str], *, offline: bool = False, revision: str | None = None) -> Path:
    """Return a Hub model's folder, with the files that match the patterns. `offline` uses only the cache."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=offline)
        )
    except Exception as error:  # the Hub client's errors share no base class
        raise InputError(f"Cannot get the model {name} ({type(error).__name__}). {_ADVICE}") from None


def _complete(name: str, folder: Path) -> None:
    """Fetch a snapshot's settings once. Another library may have downloaded only its weights."""
    from huggingface_hub import cached_assets_path

    with suppress(InputError, OSError):  # with no network, or a cache that is read-only, it serves as it is
        if not (mark := cached_assets_path("bodhi-exp", "snapshots") / folder.name).exists():
            download(name, _SETTINGS, revision=folder.name)
            if (folder / "config.json").is_file():
                mark.touch()


@cache
def _snapshot(name: str, part: str) -> Path:
    with suppress(InputError):
        if weight_files(folder := download(name, _SETTINGS, offline=True), part):
            _complete(name, folder)
            return folder
    folder = download(name, _SETTINGS)
    for pattern in _WEIGHTS:
        folder = download(name, _weight_names(folder, pattern, part) or [pattern])
        if weight_files(folder, part):
            _complete(name, folder)
            return folder
    raise InputError(f"The model {name} has no PyTorch weights. {_ADVICE}")


def locate(name: str, part: str = "") -> Path:
    """Return the folder that holds a model, downloading it only if it is not on this machine yet.

    Args:
        part: Of a sharded model, only the files with a tensor whose name contains this are needed.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file() or not weight_files(folder, part):
            raise InputError(f"{name} lacks config.json or weights: give a folder made by save_pretrained.")
        return folder
    if folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise InputError(f"The model folder {name} does not exist. {_ADVICE}")
    return _snapshot(name, part)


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
            f"conversion, such as llava-hf/llava-1.5-{size}-hf. Convert a model that you tuned with "
            "transformers' script convert_llava_weights_to_hf.py."
        )


def weights_digest(name: str, part: str = "") -> str:
    """Return a fingerprint of a model's weights, configuration and preprocessing."""
    folder = locate(name, part)
    files = weight_files(folder, part) + sorted(
        path for pattern in _SETTINGS for path in folder.glob(pattern)
    )
    return digest([(path.name, file_digest(path)) for path in files])


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn any failure to build a model from its files into a short error."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        advice = "Check that its files are whole and that it is the kind of model this component takes."
        raise InputError(f"Cannot load the model {name}: {cause}\n{advice}") from error
