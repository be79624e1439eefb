"""Each party's checkpoints. It keeps its last two, so that all parties always have a round in common."""

import json
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bodhi_exp.client.settings import differences
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import atomic, remove_partial_files
from bodhi_exp.core.manifest import Content, Format
from bodhi_exp.core.progress import Watch
from bodhi_exp.core.tensorfile import TensorFileError, Tensors, read_header, read_tensors, write_tensors
from bodhi_exp.data.recording import before_codecs
from bodhi_exp.training.channel import party_name


def _before_rounded_adapters(content: Content) -> Content:
    """Upgrade version 2, whose clients sent their adapters whole, after every round."""
    earlier = {"paradigm.adapter_bits": None, "paradigm.average_every": 1}
    return content | {"settings": earlier | content["settings"]}


FORMAT = Format("bodhi-exp finetune checkpoint", [before_codecs, _before_rounded_adapters])
_GLANCE_SECONDS = 0.5

History = list[dict[str, float]]


def _write(path: Path, tensors: Tensors, history: Sequence[Mapping[str, float]] = ()) -> None:
    try:
        write_tensors(path, tensors, history=json.dumps(history))
    except TensorFileError as error:
        raise InputError(f"Cannot write {path}: {error}. Check the disk's space and rights.") from None


def _read(path: Path) -> tuple[Tensors, History]:
    try:
        tensors, header = read_tensors(path)
    except TensorFileError:
        advice = "copy it from its host, or start again with force=true"
        raise InputError(f"{path} is missing or damaged: {advice}.") from None
    return tensors, json.loads(header["history"])


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoint files of the party `rank` in the folder `run`. Rounds are counted from 1."""

    run: Path
    rank: int

    @property
    def folder(self) -> Path:
        """The folder of this party's files."""
        return self.run / "checkpoint" / party_name(self.rank)

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse a folder that holds another run's rounds."""
        if not any(self.folder.glob("state-*")):
            return
        changed = differences(FORMAT.read(self.folder / "run.json")["settings"], settings)
        if changed:
            advice = "Restore them to resume, choose another hydra.run.dir, or start again with force=true."
            raise InputError(
                f"The checkpoint in {self.run} was made with other settings: {changed}. {advice}"
            )

    def claim(self, settings: Mapping[str, Any]) -> None:
        """Record the run's settings, with which `check` compares a later run's. Clear away what a kill left."""
        FORMAT.write(self.folder / "run.json", {"settings": settings})
        remove_partial_files([*self.folder.glob(".*"), *self._recording.rglob(".*")])
        for round_number in self.rounds()[1:-2]:
            self._path("state", round_number).unlink()

    def take_from(self, other: "Checkpoints") -> None:
        """Copy another run's rounds and recording, unless this one has come as far since."""
        if max(other.rounds()) <= max(self.rounds()):
            return
        # The states go last, so a round is whole if its state is there.
        paths = [*other._recording.glob("round-*/[!.]*"), *other.folder.glob("adapters-*")]
        for path in [*paths, *sorted(other.folder.glob("state-*"))]:
            with atomic(self.run / path.relative_to(other.run)) as temporary:
                shutil.copyfile(path, temporary)

    @property
    def _recording(self) -> Path:
        return self.run / "recording" / party_name(self.rank)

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

    def save(self, round_number: int, state: Tensors, history: History, adapters: Tensors | None) -> None:
        """Write the state after a round, and delete the one from two rounds before.

        `adapters` are this party's contribution to the round's result, and are kept for every round.
        """
        if adapters is not None:
            _write(self._path("adapters", round_number), adapters)
        _write(self._path("state", round_number), state, history)
        self._path("state", round_number - 2).unlink(missing_ok=True)

    def state(self, round_number: int) -> tuple[Tensors, History]:
        """Return the weights and optimiser state after a round, and the figures of the rounds up to it."""
        return _read(self._path("state", round_number))

    @contextmanager
    def watched(self, watch: Watch) -> Iterator[None]:
        """Give `watch` the figures of each new round, for the length of a `with` block.

        The party may be in another process, so a thread reads its files.
        """
        over = threading.Event()

        def follow() -> None:
            seen = None
            while not over.wait(_GLANCE_SECONDS):
                latest = max(self.folder.glob("state-????.safetensors"), default=None)
                if latest and latest != seen:
                    with suppress(TensorFileError):  # it may have been replaced by a later one
                        history, seen = json.loads(read_header(latest)["history"]), latest
                        watch({f"round/{name}": [row[name] for row in history] for name in history[0]})

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def adapters(self, round_number: int) -> Tensors:
        """Return this party's contribution to the adapter after a round."""
        return _read(self._path("adapters", round_number))[0]
