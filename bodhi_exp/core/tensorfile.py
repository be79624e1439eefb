"""Tensor files: safetensors, written whole or not at all, with a checksum if they have a header."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from bodhi_exp.core.files import atomic

Tensors = dict[str, Tensor]


class TensorFileError(OSError):
    """A file that cannot be written, or that is missing or damaged."""


def stored(tensors: Mapping[str, Tensor]) -> Tensors:
    """Return tensors as a file gives them back."""
    return {name: values.detach().cpu().contiguous() for name, values in tensors.items()}


def to_bytes(tensors: Mapping[str, Tensor], header: dict[str, str] | None = None) -> bytes:
    """Return a file's content. Equal tensors and headers give equal bytes."""
    content = save(stored(tensors), header)
    if not header:
        return content
    # safetensors writes a header's keys in a random order.
    end = 8 + int.from_bytes(content[:8], "little")
    text = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + content[end:]


def from_bytes(content: bytes) -> Tensors:
    """Return the tensors in a file's content, or raise `TensorFileError` if it is damaged."""
    try:
        return dict(sorted(load(content).items()))  # safetensors gives them in a random order
    except SafetensorError as error:
        raise TensorFileError(str(error)) from None


def _layout(tensors: Tensors) -> str:
    return json.dumps({name: f"{values.dtype}{list(values.shape)}" for name, values in tensors.items()})


def _checksum(tensors: Tensors, header: Mapping[str, str]) -> str:
    """Stored checkpoints depend on this, so it never changes."""
    state = xxhash.xxh3_128("".join(header[name] for name in sorted(header)).encode())
    for name in sorted(tensors):
        state.update(name.encode())
        state.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def tensor_digest(**tensors: Tensor) -> str:
    """Return a fingerprint of the tensors' names, types, shapes and values."""
    plain = stored(dict(sorted(tensors.items())))
    return _checksum(plain, {"layout": _layout(plain)})


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **header: str) -> None:
    """Write tensors and some text under one checksum."""
    plain = stored(tensors)
    header["layout"] = _layout(plain)
    try:
        with atomic(path) as temporary:  # after a kill, save_file would leave a temporary file of its own
            temporary.write_bytes(save(plain, header | {"checksum": _checksum(plain, header)}))
    except (OSError, SafetensorError) as error:
        raise TensorFileError("the disk is full" if "No space" in str(error) else str(error)) from None


def read_header(path: Path) -> dict[str, str]:
    """Return the text that is stored with a file's tensors, without reading or checking them."""
    try:
        with safe_open(path, framework="pt") as file:
            return dict(file.metadata() or {})
    except (OSError, SafetensorError) as error:
        raise TensorFileError(str(error)) from None


def read_tensors(path: Path, *, checked: bool = True) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors in the order they were written, and the header. `checked` requires a checksum."""
    try:
        with safe_open(path, framework="pt") as file:
            header = dict(file.metadata() or {})
            layout = header.get("layout") if checked else None
            tensors = {
                name: file.get_tensor(name) for name in (json.loads(layout) if layout else file.keys())
            }
        if checked and (
            header.pop("checksum", "") != _checksum(tensors, header) or layout not in (None, _layout(tensors))
        ):
            raise ValueError("it does not match its checksum")
    except (OSError, SafetensorError, ValueError, RuntimeError, TypeError) as error:
        raise TensorFileError(str(error)) from None
    return tensors, header
