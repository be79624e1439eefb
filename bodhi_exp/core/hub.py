"""Finding pretrained models, in a folder or by Hub name: `owner/model`, or `owner/model@revision`.

The standard loaders read a model from the folder that `locate` returns, so all its files are of one commit.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import torch

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import read_json
from bodhi_exp.core.identity import digest, file_digest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_SETTINGS = ["*.json", "*.model", "*.txt", "*.jinja"]
# The files that `from_pretrained` asks for by name.
_STANDARD_SETTINGS = """
    generation_config.json preprocessor_config.json processor_config.json video_preprocessor_config.json
    tokenizer.json tokenizer_config.json tokenizer.model spiece.model special_tokens_map.json
    added_tokens.json vocab.json vocab.txt merges.txt chat_template.json chat_template.jinja
    model.safetensors.index.json pytorch_model.bin.index.json
"""
# Older releases, CLIP's among them, have only the second form; PyTorch reads it with weights_only=True.
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]
NOT_DOWNLOADED = "not downloaded:"  # starts the fingerprint of such a model in a dry run
_ADVICE = "Check the name and your connection, or give a folder that holds it."

_commits: dict[str, str] = {}
_is_dry = ContextVar("is_dry", default=False)


def revisions() -> dict[str, str]:
    """Return the commit that each Hub name has stood for in this process."""
    return dict(_commits)


def split_revision(name: str) -> tuple[str, str | None]:
    """Return a Hub name's repository, and its branch, tag or commit if it names one."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def is_hub_name(name: str) -> bool:
    """Tell whether a name has the form `owner/model[@revision]`, and is no path on this machine."""
    is_path = name.startswith((".", "/", "~")) or Path(name).exists()
    return not is_path and split_revision(name)[0].count("/") == 1


@contextmanager
def _getting(what: str) -> Iterator[None]:
    """Turn a failed download into an error that shows the Hub's own message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the Hub client's errors share no base class
        # The client calls any refusal a lost connection, and keeps the server's answer as the cause.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        raise InputError(f"Cannot get {what}: {' '.join(str(cause).split())}\n{_ADVICE}") from None


def download(name: str, wanted: Sequence[str], unwanted: Sequence[str] = (), *, kind: str = "model") -> Path:
    """Return the folder of a Hub repository, with the files that match `wanted` and not `unwanted`.

    This needs a listing of the files. `kind` is "model" or "dataset".
    """
    from huggingface_hub import snapshot_download

    repository, revision = split_revision(name)
    with _getting(f"the {kind.replace('dataset', 'data set')} {name}"):
        folder = snapshot_download(
            repository,
            repo_type=kind,
            revision=revision,
            allow_patterns=list(wanted),
            ignore_patterns=list(unwanted),
        )
    _commits[name] = Path(folder).name
    return Path(folder)


def _fetch_if_there(repository: str, commit: str, file: str) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        hf_hub_download(repository, file, revision=commit)
    except EntryNotFoundError as error:
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if response is None or response.status_code not in (403, 404):
            raise


def _fetch_settings(repository: str, folder: Path) -> None:
    """Fetch all of a model's settings, as `weights_digest` reads them; with no listing, the standard ones."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    def listed() -> list[str] | None:
        try:
            paths = [file.path for file in get_cached_repo_tree(repository, revision=folder.name)]
        except CachedRepoTreeNotFoundError:
            return None
        return [path for path in paths if any(fnmatch(path, pattern) for pattern in _SETTINGS)]

    known = listed()
    if known and all((folder / path).is_file() for path in known):
        return
    snapshot_download(repository, revision=folder.name, allow_patterns=_SETTINGS)
    if listed() is None:
        for file in _STANDARD_SETTINGS.split():
            _fetch_if_there(repository, folder.name, file)


@cache
def _snapshot(name: str) -> Path:
    """Return a Hub model's folder, with its settings. One that is cached stays at its commit."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, revision = split_revision(name)
    with _getting(f"the model {name}"):
        config = try_to_load_from_cache(repository, "config.json", revision=revision)
        if not isinstance(config, str):
            config = hf_hub_download(repository, "config.json", revision=revision)
        folder = Path(config).parent
        try:
            _fetch_settings(repository, folder)
        except OSError:
            # With no network, or a cache that is read-only, a model that was downloaded serves as it is.
            if not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
                raise
    _commits[name] = folder.name
    return folder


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


def _incomplete(name: str) -> InputError:
    return InputError(f"{name} lacks config.json or weights: give a folder made by save_pretrained.")


def settings_folder(name: str) -> Path:
    """Return the folder that holds a model's config, tokenizer and preprocessing. No weights are downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise _incomplete(name)
    elif folder.is_absolute() or name.startswith(".") or split_revision(name)[0].count("/") > 1:
        raise InputError(f"The model folder {name} does not exist. {_ADVICE}")
    else:
        folder = _snapshot(name)
    _require_converted(name, read_json(folder / "config.json"))
    return folder


def locate(name: str, part: str = "") -> Path:
    """Return the folder that holds a model, downloading its weights only if they are not on this machine yet.

    Args:
        part: Of a sharded model, only the files with a tensor whose name contains this are needed.
    """
    folder = settings_folder(name)
    if weight_files(folder, part):
        return folder
    if Path(name).expanduser().is_dir():
        raise _incomplete(name)
    for pattern in _WEIGHTS:
        with _getting(f"the model {name}"):
            for file in _weight_names(folder, pattern, part) or [pattern.replace("*", "")]:
                _fetch_if_there(split_revision(name)[0], folder.name, file)
        if weight_files(folder, part):
            return folder
    raise InputError(f"The Hub serves no PyTorch weights for the model {name}. {_ADVICE}")


def _require_converted(name: str, config: object) -> None:
    """Refuse the LLaVA authors' format. transformers would take its config for that of a default model."""
    if isinstance(config, dict) and "mm_vision_tower" in config and "vision_config" not in config:
        size = "13b" if config.get("hidden_size") == 5120 else "7b"
        raise InputError(
            f"{name} is in the LLaVA authors' own format, which transformers cannot load. Use the llava-hf "
            f"conversion, such as llava-hf/llava-1.5-{size}-hf. Convert a model that you tuned with "
            "transformers' script convert_llava_weights_to_hf.py."
        )


@contextmanager
def dry_run(active: bool = True) -> Iterator[None]:
    """Inside this block, no weights are downloaded only to be identified."""
    token = _is_dry.set(active)
    try:
        yield
    finally:
        _is_dry.reset(token)


def is_put_off(name: str, part: str = "") -> bool:
    """Tell whether this is a dry run, and the model's weights have yet to be downloaded."""
    return (
        _is_dry.get()
        and not Path(name).expanduser().is_dir()
        and not weight_files(settings_folder(name), part)
    )


def weights_digest(name: str, part: str = "") -> str:
    """Return a fingerprint of a model's weights, configuration and preprocessing.

    Checkpoints and recordings store it, so it must stay the same for the same files.
    """
    if is_put_off(name, part):
        return f"{NOT_DOWNLOADED} {settings_folder(name).name}"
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
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        advice = "Check that its files are whole and that it is the kind of model this component takes."
        raise InputError(f"Cannot load the model {name}: {cause}\n{advice}") from error
