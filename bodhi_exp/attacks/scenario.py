"""The wall between the victim and the attacker: which images each has, and what crosses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from bodhi_exp.attacks.system import BackboneSystem, Sent, VlmSystem
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.core.streams import stream
from bodhi_exp.data.recording import ServerRecording
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.training import wire
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.examiner import occasion_of
from bodhi_exp.training.plan import defence_of, differences, settings_of
from bodhi_exp.training.schedule import Schedule

_FEWEST_IMAGES = 4


@dataclass(frozen=True)
class Scenario:
    """
    Args:
        folds: Each fold's images are the victims in turn, and the others are public.
        schedule: How the victim trains, where an attack has it train. So is `lora`.
        recorded: What a server really saw of each victim's image. Without it, the system is run.
    """

    system: VlmSystem | BackboneSystem
    questions: Sequence[Question]
    folder: Path
    cache: Cache | None = None
    concepts: Sequence[str] = ("person",)
    folds: int = 2
    seed: int = 0
    schedule: Schedule = field(default_factory=Schedule)
    lora: Lora = field(default_factory=Lora)
    recorded: Mapping[str, Sent] | None = None

    def __post_init__(self) -> None:
        count, fewest = len(self.images), max(_FEWEST_IMAGES, self.folds)
        require(
            at_least("task.folds", self.folds, 2),
            (
                count >= fewest,
                f"{count} images cannot be divided into victims and public ones: give {fewest} or more.",
            ),
        )

    @property
    def client(self) -> VlmSystem:
        assert isinstance(self.system, VlmSystem)
        return self.system

    @cached_property
    def images(self) -> list[Question]:
        """The first question about each image."""
        return [group[0] for group in by_image(self.questions)]

    def undefended(self) -> "Scenario":
        return replace(self, system=self.system.undefended())

    def region(self, question: Question) -> NDArray[np.bool_] | None:
        """Return the image's sensitive pixels, or None if it is not annotated."""
        return question.photo.mask(self.concepts)

    def splits(
        self, questions: Sequence[Question], stratum: Callable[[Question], str] = lambda _: ""
    ) -> Iterator[tuple[list[Question], list[Question]]]:
        """Yield the public questions and the victims' for each fold. They share no image."""
        groups = sorted(
            by_image(questions),
            key=lambda g: (stratum(g[0]), stream(self.seed, "victims", g[0].content).random()),
        )
        for fold in range(self.folds):
            public = [q for index, group in enumerate(groups) if index % self.folds != fold for q in group]
            victims = [q for group in groups[fold :: self.folds] for q in group]
            victims = [q for q in victims if self.recorded is None or q.content in self.recorded]
            if public and victims:
                yield public, victims

    @cached_property
    def _observed(self) -> dict[str, Sent]:
        return {}

    def query(self, questions: Sequence[Question]) -> list[Sent]:
        """Run the client, defence included. Whoever does so knows which cells it kept."""
        if missing := {occasion_of(q): q for q in questions if occasion_of(q) not in self._observed}:
            self._observed.update(zip(missing, self.system.observe(list(missing.values())), strict=True))
        return [self._observed[occasion_of(question)] for question in questions]

    def intercept(self, victims: Sequence[Question]) -> list[Sent]:
        """Return what the server gets of the victims."""
        sent = [self.recorded[q.content] for q in victims] if self.recorded else self.query(victims)
        return sent if self.system.shows_cells else [replace(one, cells=None) for one in sent]

    def replaying(self, recording: ServerRecording) -> "Scenario":
        """Return the scenario whose victims are a recording's images.

        Where positions are sent, an image's messages are averaged cell by cell, which thins the noise and
        joins the masks. Elsewhere its last message counts.
        """
        client, vlm = self.client, self.client.pruner.vlm
        current = settings_of(vlm=vlm, **defence_of(client.pruner.policy, client.noising))
        changed = differences(recording.manifest["settings"], current)
        advice = "Give the same ones, so that the attacker trains against the defence that it faces."
        require((not changed, f"The recording was made with other settings: {changed}. {advice}"))
        asked, totals = dict[str, str](), dict[str, torch.Tensor]()
        for message, truth in recording.messages():
            for row, (content, text) in zip(wire.segments(message, torch.device("cpu")), truth, strict=True):
                counted = functional.pad(row.embeddings[row.is_visual].float(), (0, 1), value=1)
                if content not in totals or not client.shows_cells:
                    totals[content] = counted.new_zeros(vlm.token_count, counted.shape[1])
                totals[content].index_add_(0, row.positions[row.is_visual] - vlm.image_start, counted)
                asked[content] = text
        recorded = {}
        for content, total in totals.items():
            cells = total[:, -1].nonzero()[:, 0]
            recorded[content] = Sent(total[cells, :-1] / total[cells, -1:], cells, vlm.grid)
        absent = len(recorded.keys() - {question.content for question in self.images})
        require(
            (not absent, f"{absent} recorded images are not in the data set: give the run's, with no limit.")
        )
        questions = sorted(self.questions, key=lambda question: question.text != asked.get(question.content))
        return replace(self, questions=questions, recorded=recorded)
