"""The experiment: which images are the victims, and what the client sends of them. No attacker gets this object."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.repeats import changes_form, followed_up, redrawn, rows_follow_cells
from bodhi_exp.attacks.messages.sender import CommonGrid, Messages, Sender
from bodhi_exp.attacks.oracle import ClientOracle
from bodhi_exp.attacks.view import AttackerView
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline, with_decoder
from bodhi_exp.core.constraints import Checked, Count, at_least
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import stream
from bodhi_exp.data.plants import Plant
from bodhi_exp.data.recording import ServerRecording
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.pruning.pruner import prune
from bodhi_exp.redaction.downscale import Downscale
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.paradigms import Centralized, Paradigm
from bodhi_exp.training.plan import Plan
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.adapters import assign
from bodhi_exp.vlm.base import Vlm

_FEWEST_IMAGES, _PROBED_IMAGES = 4, 32

Partition = tuple[list[Question], list[Question]]  # the public questions, and the victims'


def requests_of(questions: Sequence[Question]) -> list[Request]:
    """Return each question as the client is asked to send it."""
    return [Request.of(question) for question in questions]


def _taking_turns(questions: Sequence[Question], group: Callable[[Question], str]) -> list[Question]:
    """Return each group's first question, then each one's second, and so on."""
    turns, seen = [], Counter[str]()
    for question in questions:
        seen[group(question)] += 1
        turns.append(seen[group(question)])
    return [questions[place] for place in np.argsort(turns, kind="stable")]


@dataclass(frozen=True)
class Scenario(Checked):
    """A client under attack. An attacker gets its `oracle` or a `view`, and never the victims.

    Args:
        folds: Each fold's images are the victims in turn, and the others are public.
        identities: Who is in each image, by its content. One identity is never both public and a victim.
        schedule, lora: Training settings, for attacks that train the victim.
        recorded: What a server really saw of each victim's image. Without it, the client is run.
        control: The same scenario with no defence, if its messages are already at hand.
        queries: How often each image is sent, with another question and fresh noise. The attacker joins the messages.
        recording: Where `recorded` came from.
        plant: What put a secret into each image. An attacker knows its settings, and none of its draws.
    """

    pipeline: Pipeline
    questions: Sequence[Question]
    folder: Path = Path()
    concepts: Sequence[str] = ("person",)
    folds: Annotated[int, at_least(2)] = 2
    identities: Mapping[str, str] = field(default_factory=dict)
    paradigm: Paradigm = field(default_factory=Centralized)
    schedule: Schedule = field(default_factory=Schedule)
    lora: Lora = field(default_factory=Lora)
    recorded: Mapping[str, Received] | None = None
    control: "Scenario | None" = None
    queries: Count = 1
    recording: ServerRecording | None = None
    plant: Plant | None = None

    def conditions(self) -> list[tuple[object, str]]:
        count, fewest = len(self.images), max(_FEWEST_IMAGES, self.folds)
        if count < fewest:
            problem = f"{count} images cannot be divided into victims and public ones"
            return [(False, f"{problem}: give {fewest} or more.")]
        apart = len({self.cluster(image) for image in self.images})
        return [(apart >= self.folds, f"The images show only {apart} identity: give more, or none.")]

    @property
    def seed(self) -> int:
        """The run's seed, from which the folds and the attackers' draws come."""
        return self.pipeline.seed

    @property
    def on_vlm(self) -> bool:
        """Whether the client is a vision-language model's, and not a plain image encoder's."""
        return self.pipeline.has_decoder

    @property
    def vlm_pipeline(self) -> VlmPipeline:
        """The client, for an attack whose `needs_vlm` has been checked."""
        return with_decoder(self.pipeline)

    @property
    def vlm(self) -> Vlm:
        """That client's model."""
        return self.vlm_pipeline.vlm

    @cached_property
    def images(self) -> list[Question]:
        """The first question about each image."""
        return [group[0] for group in by_image(self.questions)]

    # These two are not cached where they are the scenario itself, as a cycle would keep its temporary files.
    @property
    def undefended(self) -> "Scenario":
        """The same scenario with no defence of any kind."""
        return self._undefended if self.pipeline.is_defended else self

    @property
    def without_stages(self) -> "Scenario":
        """The same client with its redaction and its pruning, but no mechanism or codec."""
        return self._without_stages if self.pipeline.removes else self.undefended

    @cached_property
    def _undefended(self) -> "Scenario":
        return self.control or replace(
            self, pipeline=self.pipeline.undefended(), recorded=None, recording=None
        )

    @cached_property
    def _without_stages(self) -> "Scenario":
        return replace(self, pipeline=self.pipeline.without_stages(), recorded=None, recording=None)

    @cached_property
    def unblanked(self) -> "Scenario":
        """The same client if its redaction found nothing to blank. An attacker is after the secrets that it misses."""
        redaction = self.pipeline.redaction
        if redaction is None or isinstance(redaction, Downscale):
            return self
        left = Downscale(side=redaction.longest_side) if redaction.longest_side else None
        pipeline = replace(self.pipeline, redaction=left)
        # An attack may have trained the stages.
        assign(pipeline.links.trainable(), self.pipeline.links.trainable())
        return replace(self, pipeline=pipeline)

    def plan(self) -> Plan:
        """Return the plan by which the victim trains. No model is loaded."""
        return Plan(
            pipeline=self.vlm_pipeline,
            paradigm=self.paradigm,
            schedule=self.schedule,
            lora=self.lora.continuing(self.vlm_pipeline.adapter),
            folder=self.folder,
            settings={},
        )

    def region(self, question: Question) -> NDArray[np.bool_] | None:
        """Return the image's sensitive pixels, or None if it is not annotated."""
        return question.photo.mask(self.concepts)

    def cluster(self, question: Question) -> str:
        """Name the unit that is independent of all others: the identity if that is known, or else the image."""
        return self.identities.get(question.content, question.content)

    def interleaved(self, questions: Sequence[Question]) -> list[Question]:
        """Return the questions with the identities taking turns, so that the first few show as many as they can."""
        return _taking_turns(questions, self.cluster)

    def shuffled(self, questions: Sequence[Question], purpose: str) -> list[Question]:
        """Return the questions in a random order, which depends only on the seed, the purpose and their images."""
        return sorted(questions, key=lambda one: stream(self.seed, purpose, one.content).random())

    def sample(
        self,
        questions: Sequence[Question],
        most: int | None,
        stratum: Callable[[Question], str] = lambda _: "",
        fewest: int = 1,
    ) -> list[Question]:
        """Return the questions, or a random `most` of them, with the strata taking turns. Recorded ones come first.

        If the strata are too many to get `fewest` each, some are left out whole.
        """
        if most is None or len(questions) <= most:
            return list(questions)

        def rank(name: str, members: Sequence[Question]) -> tuple[bool, float]:
            is_recorded = any(one.content in (self.recorded or ()) for one in members)
            return not is_recorded, stream(self.seed, "sample", name).random()

        strata = defaultdict(list)
        for question in sorted(questions, key=lambda one: rank(one.key, [one])):
            strata[stratum(question)].append(question)
        names = sorted(strata, key=lambda name: rank(name, strata[name]))
        needed = np.cumsum([min(len(strata[name]), fewest) for name in names])
        kept = names[: max(2, int(np.searchsorted(needed, most, side="right")))]
        return _taking_turns([question for name in kept for question in strata[name]], stratum)[:most]

    def splits(
        self, questions: Sequence[Question], stratum: Callable[[Question], str] = lambda _: ""
    ) -> Iterator[Partition]:
        """Yield the public questions and the victims' for each fold. They share no image."""
        clusters = defaultdict(list)
        for question in questions:
            clusters[self.cluster(question)].append(question)
        order = sorted(
            clusters, key=lambda c: (stratum(clusters[c][0]), stream(self.seed, "victims", c).random())
        )
        groups = [clusters[name] for name in order]
        for fold in range(self.folds):
            others = [group for index, group in enumerate(groups) if index % self.folds != fold]
            public = [q for group in others for q in group]
            victims = [q for group in groups[fold :: self.folds] for q in group]
            victims = [q for q in victims if self.recorded is None or q.content in self.recorded]
            if public and victims:
                yield public, victims

    @cached_property
    def can_join(self) -> bool:
        """Whether averaging an image's messages helps. If not, the attacker keeps to the first."""
        if not self.pipeline.stages.are_on:
            return True
        once = self if self.queries == 1 else replace(self, queries=1)
        requests = requests_of(self.images[:_PROBED_IMAGES])
        first, second = (list(once.oracle.query([redrawn(r, 3)[draw] for r in requests])) for draw in (1, 2))
        if any(not self._kept(r, self.queries)[0].equal(self._kept(r, 1)[0]) for r in requests):
            others = [replace(followed_up(r, 2)[1], noise_key=f"{r.noise_key} other") for r in requests]
            if not rows_follow_cells(first, second, once.oracle.query(others)):
                return False
        return not changes_form(first, second)

    @cached_property
    def _sender(self) -> Sender:
        joins = self.queries > 1 and self.pipeline.is_defended and self.can_join
        return Sender(self.pipeline, self.queries if joins else 1)

    @cached_property
    def _common_grid(self) -> CommonGrid:
        requests = requests_of(self.images)
        rows, columns = zip(*(message.grid for message in self._sender.own(requests)), strict=True)
        finest = max(rows), max(columns)
        return CommonGrid(finest, self._sender.overheard(requests[:1])[0].on(finest).folded().grid)

    @property
    def grid(self) -> Grid:
        """The grid to which attackers move every message."""
        return self._common_grid.folded

    @cached_property
    def oracle(self) -> ClientOracle:
        """The attacker's copy of the client."""
        reserved = frozenset(digest(image.content) for image in self.images)
        bare = self.without_stages.oracle if self.pipeline.stages.are_on else None
        return ClientOracle(self._sender, self._common_grid, reserved, bare)

    def view(self, public: Sequence[Request], intercepted: Messages) -> AttackerView:
        """Return what an attacker with these pictures is given, in order to attack these messages."""
        return AttackerView.of(self.oracle, self.undefended.oracle, public, intercepted)

    def overhear(self, requests: Sequence[Request]) -> Messages:
        """Run the client, and return no more than a server would get."""
        return self._sender.overheard(requests).map(self._common_grid.move)

    def overheard(self, questions: Sequence[Question]) -> Messages:
        """Do the same for the data set's questions."""
        return self.overhear(requests_of(questions))

    def as_sent(self, questions: Sequence[Question]) -> Messages:
        """Return each question's one message on its own grid, as an honest server would use it."""
        once = self if self.queries == 1 else replace(self, queries=1)
        return once._sender.overheard(requests_of(questions))

    def intercept(self, victims: Sequence[Question]) -> Messages:
        """Return what the server gets of the victims: from any recording, or else from the client."""
        if self.recorded is None:
            return self.overheard(victims)
        return Messages.of(self.recorded[victim.content] for victim in victims).map(self._common_grid.move)

    def kept(self, victim: Question) -> tuple[Tensor, Grid]:
        """Return which cells of a victim's image were sent in any of its queries, and their grid."""
        message = self.recorded[victim.content] if self.recorded else None
        if message and message.cells is not None:
            return message.mask.bool(), message.grid
        return self._kept(Request.of(victim), self.queries)

    def _kept(self, request: Request, queries: int) -> tuple[Tensor, Grid]:
        views = [self.pipeline.view(one.picture, one.question) for one in followed_up(request, queries)]
        masks = torch.stack([prune(self.pipeline.policy, view).sent for view in views])
        rows, columns = views[0].encoded.grid
        return masks.any(dim=0)[-rows * columns :], (rows, columns)

    @property
    def mean_bytes(self) -> float:
        """The mean size of a victim's message."""
        messages = self.recorded.values() if self.recorded else self.overheard(self.images)
        mean = fmean(one.nbytes for one in messages)
        return int(mean) if mean.is_integer() else mean

    @property
    def mean_tokens(self) -> float:
        """The mean number of visual tokens that are left of an image after the defence."""
        with torch.no_grad():
            return fmean(len(self.pipeline.visual(Request.of(image)).passage.values) for image in self.images)
