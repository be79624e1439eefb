"""A fine-tuning run's recording, in which each party has a folder of its own.

server/round-R/client-C-KIND-N.safetensors   the bytes of a client's N-th message of that kind
client-C/round-R/N.safetensors               its N-th micro-batch, before and after the noise
client-C/round-R/N.json                      which images and questions that was
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.core.constraints import Checked, Count
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import existing_folder, read_json, write_bytes, write_text
from bodhi_exp.core.identity import digest, file_digest
from bodhi_exp.core.manifest import Content, Format
from bodhi_exp.core.tensorfile import TensorFileError, read_tensors, to_bytes
from bodhi_exp.data.pairs import LayerPair, pair_layers
from bodhi_exp.data.vqa.base import Question


def before_codecs(content: Content) -> Content:
    """Upgrade a version 1 manifest of any of a run's files. Its clients had only pruning and a mechanism."""
    absent = dict.fromkeys(("codec.bits", "redaction", "noise_regions", "regulariser"))
    return content | {"settings": content["settings"] | {"codec": "Codec", "denoise": False, **absent}}


MANIFEST, FORMAT = "recording.json", Format("bodhi-exp recording", [before_codecs])


@dataclass(frozen=True)
class ServerLog:
    """Stores every message that the server receives in one round, when it is called with each."""

    run: Path
    round_number: int
    _counts: Counter[str] = field(default_factory=Counter)

    def __call__(self, client: int, kind: str, payload: bytes) -> None:
        folder = self.run / "recording" / "server" / f"round-{self.round_number:04}"
        name = f"client-{client}-{kind}"
        write_bytes(folder / f"{name}-{self._counts[name]:05}.safetensors", payload)
        self._counts[name] += 1


@dataclass(frozen=True)
class ClientLog:
    """Stores one client's values before and after the noise, in the recording of the run in `run`."""

    run: Path
    name: str

    def add(
        self, round_number: int, turn: int, questions: Sequence[Question], clean: Tensor, noised: Tensor
    ) -> None:
        """Store one micro-batch, the `turn`-th of its round, with the images and questions that it holds."""
        stem = self.run / "recording" / self.name / f"round-{round_number:04}" / f"{turn:05}"
        values = {"clean": clean.detach().cpu().clone(), "observed": noised.detach().cpu().clone()}
        write_bytes(stem.with_suffix(".safetensors"), to_bytes(values))
        write_text(stem.with_suffix(".json"), json.dumps([[q.content, q.text] for q in questions]))


def _tensors(path: Path, *needed: str) -> dict[str, Tensor]:
    try:
        stored, _ = read_tensors(path, checked=False)
        tensors = {key.rpartition("/")[2]: values for key, values in stored.items()}
        for name in needed:
            if name not in tensors:
                raise KeyError(name)
        return tensors
    except (TensorFileError, KeyError) as error:
        raise InputError(f"Cannot read {path} ({error}): copy the recording again.") from None


def _folder(root: str, setting: str) -> Path:
    folder = existing_folder(root, setting)
    folder = folder / "recording" if (folder / "recording").is_dir() else folder
    found = any(folder.glob(f"*/{MANIFEST}"))
    require((found, f"{setting}={root} holds no recording: make one with task=finetune task.record=true."))
    return folder


@dataclass(frozen=True, kw_only=True)
class ClientRecording(Checked):
    """What the clients recorded, as a data set for the audit. Each client is one layer.

    Args:
        limit: Use each client's first micro-batches only.
    """

    root: str
    limit: Count | None = None
    max_file_gb: float = 8.0

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        files = {}
        for client in sorted(_folder(self.root, "dataset.root").glob("client-*/")):
            FORMAT.read(client / MANIFEST)
            files[client.name] = sorted(client.glob("round-*/[0-9]*.safetensors"))[: self.limit]
        size = sum(path.stat().st_size for paths in files.values() for path in paths) / 1e9
        if not files or not all(files.values()):
            raise InputError(f"dataset.root={self.root} lacks a client's values: copy them there.")
        if size > self.max_file_gb:
            raise InputError(
                f"The recording is {size:.3g} GB: set dataset.limit, or raise dataset.max_file_gb."
            )
        return files

    def fingerprint(self) -> str:
        """Return a digest of the recorded values that are used."""
        return digest([[file_digest(path) for path in paths] for paths in self._files.values()])

    def pairs(self, seed: int) -> list[LayerPair]:
        """Return each client's clean and noised values as one layer. The seed is not used."""
        clean, observed = {}, {}
        for client, paths in self._files.items():
            batches = [_tensors(path, "clean", "observed") for path in paths]
            clean[client] = torch.cat([batch["clean"] for batch in batches])
            observed[client] = torch.cat([batch["observed"] for batch in batches])
        return pair_layers(clean, observed, None)


@dataclass(frozen=True)
class ServerRecording:
    """The activations that the server received in split training. It never opens a client's values."""

    root: str

    @cached_property
    def folder(self) -> Path:
        """The folder `recording`, whether `root` names it or the run that holds it."""
        return _folder(self.root, "recording")

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The settings under which the server's messages were recorded."""
        problem = f"recording={self.root} has no activations: record paradigm=split or u_shaped."
        require((self._files, problem))
        return FORMAT.read(self.folder / "server" / MANIFEST)

    @cached_property
    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("server/round-*/client-*-activations-*.safetensors"))

    def fingerprint(self) -> str:
        """Return a digest of the recorded activations."""
        return digest([file_digest(path) for path in self._files])

    def messages(self) -> Iterator[tuple[dict[str, Tensor], list[list[str]]]]:
        """Yield each message and, for scoring an attack, the image and the question of each of its rows."""
        for path in self._files:
            client, _, turn = path.stem.partition("-activations-")
            truth = read_json(self.folder / client / path.parent.name / f"{turn}.json")
            yield _tensors(path, "values", "lengths", "positions", "is_visual"), truth
