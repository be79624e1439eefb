"""The list of a run's training questions. It reveals them, so it is stored beside the adapter, not in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import digest
from bodhi_exp.core.manifest import Format
from bodhi_exp.data.recording import before_codecs
from bodhi_exp.data.vqa.base import Question

FILE, FORMAT = "members.json", Format("bodhi-exp members", [before_codecs])


def _key(question: Question) -> str:
    return digest(question.content, question.text)


@dataclass(frozen=True)
class Members:
    """What a run trained on, and with which settings.

    Args:
        questions: Digests of the questions that the schedule reached.
        images: Digests of all images in the clients' shards.
    """

    questions: frozenset[str]
    images: frozenset[str]
    settings: Mapping[str, Any]

    def holds(self, question: Question) -> bool:
        """Tell whether the run trained on this question about this image."""
        return _key(question) in self.questions


def write_members(
    run: Path,
    trained: Mapping[str, Iterable[Question]],
    dealt: Iterable[Question],
    settings: Mapping[str, Any],
) -> None:
    """Write a run's `members.json`, from each client's `trained` questions and all that were `dealt`."""
    questions = {client: sorted(set(map(_key, own))) for client, own in trained.items()}
    images = sorted({question.content for question in dealt})
    FORMAT.write(run / FILE, {"questions": questions, "images": images, "settings": settings})


def read_members(adapter: Path) -> Members:
    """Read the list of the run that made an adapter. For one client's adapter, only its questions count."""
    files = [folder / FILE for folder in adapter.resolve().parents[:2] if (folder / FILE).is_file()]
    advice = "give the folder of its task=finetune run"
    require((files, f"The adapter in {adapter} has no {FILE} beside it: {advice}."))
    stored = FORMAT.read(files[0])
    questions = stored["questions"].get(adapter.resolve().name) or chain(*stored["questions"].values())
    return Members(frozenset(questions), frozenset(stored["images"]), stored["settings"])
