"""Each party's checkpoints. It keeps its last two, so that all parties always have a round in common."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import read_manifest, write_bytes, write_manifest
from bodhi_exp.training.adapters import Weights
from bodhi_exp.training.channel import party_name
from bodhi_exp.training.plan import differences

FORMAT, VERSION = "bodhi-exp finetune checkpoint", 1

History = list[dict[str, float]]


def _checksum(tensors: Weights, history: str) -> str:
    state = xxhash.xxh3_128(history.encode())
    for name in sorted(tensors):
        state.update(name.encode())
        state.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def _write(path: Path, tensors: Weights, history: Sequence[Mapping[str, float]] = ()) -> None:
    text = json.dumps(history)
    write_bytes(path, save(tensors, {"history": text, "checksum": _checksum(tensors, text)}))


def _read(path: Path) -> tuple[Weights, History]:
    try:
        with safe_open(path, framework="pt") as file:
            header, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if header.get("checksum") == _checksum(tensors, header.get("history", "")):
            return tensors, json.loads(header["history"])
    except (SafetensorError, OSError):
        pass
    raise InputError(f"{path} is missing or damaged: copy it from its host, or start again with force=true.")


@dataclass(frozen=True)
class Checkpoints:
    """Rounds are counted from 1."""

    run: Path
    rank: int

    @property
    def folder(self) -> Path:
        return self.run / "checkpoint" / party_name(self.rank)

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse a folder that holds another run's rounds."""
        manifest = self.folder / "run.json"
        if any(self.folder.glob("state-*")):
            changed = differences(read_manifest(manifest, FORMAT, VERSION)["settings"], settings)
            advice = "Restore them to resume, choose another hydra.run.dir, or start again with force=true."
            require(
                (
                    not changed,
                    f"The checkpoint in {self.run} was made with other settings: {changed}. {advice}",
                )
            )

    def claim(self, settings: Mapping[str, Any]) -> None:
        write_manifest(self.folder / "run.json", FORMAT, VERSION, settings=settings)

    def _path(self, kind: str, round_number: int) -> Path:
        return self.folder / f"{kind}-{round_number:04}.safetensors"

    def rounds(self) -> list[int]:
        """Return the rounds from which this party can go on: 0, and those whose state is whole."""
        whole = [0]
        for path in sorted(self.folder.glob("state-????.safetensors")):
            try:
                _read(path)
            except InputError:
                continue
            whole.append(int(path.stem.removeprefix("state-")))
        return whole

    def save(self, round_number: int, state: Weights, history: History, adapters: Weights | None) -> None:
        """`adapters` are this party's contribution to the round's result, and are kept for every round."""
        if adapters is not None:
            _write(self._path("adapters", round_number), adapters)
        _write(self._path("state", round_number), state, history)
        self._path("state", round_number - 2).unlink(missing_ok=True)

    def state(self, round_number: int) -> tuple[Weights, History]:
        return _read(self._path("state", round_number))

    def adapters(self, round_number: int) -> Weights:
        return _read(self._path("adapters", round_number))[0]
