"""Which questions a run trained on. That is private, so it lies beside the adapter and not in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import read_manifest, write_manifest
from bodhi_exp.core.identity import digest
from bodhi_exp.data.vqa.base import Question

_FILE, FORMAT, VERSION = "members.json", "bodhi-exp members", 1


def _key(question: Question) -> str:
    return digest(question.content, question.text)


@dataclass(frozen=True)
class Members:
    """
    Args:
        questions: Digests of the questions that the schedule reached.
        images: Digests of all images in the clients' shards.
    """

    questions: frozenset[str]
    images: frozenset[str]
    settings: Mapping[str, Any]

    def holds(self, question: Question) -> bool:
        return _key(question) in self.questions


def write_members(
    run: Path, trained: Iterable[Question], dealt: Iterable[Question], settings: Mapping[str, Any]
) -> None:
    questions, images = sorted(set(map(_key, trained))), sorted({question.content for question in dealt})
    write_manifest(run / _FILE, FORMAT, VERSION, questions=questions, images=images, settings=settings)


def read_members(adapter: Path) -> Members:
    """Find the list of the run that made the adapter in this folder."""
    files = [file for folder in adapter.resolve().parents[:2] if (file := folder / _FILE).is_file()]
    require(
        (
            files,
            f"The adapter in {adapter} has no {_FILE} beside it: give the folder of its task=finetune run.",
        )
    )
    stored = read_manifest(files[0], FORMAT, VERSION)
    return Members(frozenset(stored["questions"]), frozenset(stored["images"]), stored["settings"])
