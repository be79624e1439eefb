"""The setting of an attack: which images the victim and the attacker have, and what the client sends."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.attacks.messages.made_up import made_up_pairs
from bodhi_exp.attacks.messages.received import Received, read
from bodhi_exp.attacks.messages.repeats import changes_form, followed_up, joined, redrawn, rows_follow_cells
from bodhi_exp.attacks.messages.restoration import MOSTLY, ROWS, Restorer
from bodhi_exp.attacks.messages.spool import Spool
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.progress import batches, track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.plants import Plant
from bodhi_exp.data.recording import ServerRecording
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.pruning.pruner import prune
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.paradigms import Centralized, Paradigm
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.adapters import adapted

_FEWEST_IMAGES, _PROBED_IMAGES = 4, 32

Split = tuple[list[Question], list[Question]]


def as_own(request: Request) -> Request:
    """Return a request for an attacker's own picture, where a concept with no annotation counts as absent."""

    def mask(concepts: Sequence[str]) -> NDArray[np.bool_]:
        known = [one for concept in concepts if (one := request.picture.mask([concept])) is not None]
        return np.asarray(np.any(known, axis=0)) if known else np.zeros((1, 1), dtype=bool)

    return replace(request, picture=replace(request.picture, mask=mask))


@dataclass(frozen=True)
class Scenario:
    """A client under attack. The attacker can run it on any image, but never with a victim's random draws.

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
    folds: int = 2
    identities: Mapping[str, str] = field(default_factory=dict)
    paradigm: Paradigm = field(default_factory=Centralized)
    schedule: Schedule = field(default_factory=Schedule)
    lora: Lora = field(default_factory=Lora)
    recorded: Mapping[str, Received] | None = None
    control: "Scenario | None" = None
    queries: int = 1
    recording: ServerRecording | None = None
    plant: Plant | None = None

    def __post_init__(self) -> None:
        count, fewest = len(self.images), max(_FEWEST_IMAGES, self.folds)
        apart = len({self.cluster(image) for image in self.images})
        require(
            at_least("task.folds", self.folds, 2),
            at_least("task.queries", self.queries, 1),
            (
                count >= fewest,
                f"{count} images cannot be divided into victims and public ones: give {fewest} or more.",
            ),
            (
                count < fewest or apart >= self.folds,
                f"The images show only {apart} identity: give more, or none.",
            ),
        )

    @property
    def seed(self) -> int:
        """The run's seed, from which the folds and the attackers' draws come."""
        return self.pipeline.seed

    @cached_property
    def images(self) -> list[Question]:
        """The first question about each image."""
        return [group[0] for group in by_image(self.questions)]

    @cached_property
    def undefended(self) -> "Scenario":
        """The same scenario with no defence of any kind."""
        if not self.pipeline.is_defended:
            return self
        return self.control or replace(
            self, pipeline=self.pipeline.undefended(), recorded=None, recording=None
        )

    @cached_property
    def without_stages(self) -> "Scenario":
        """The same client with its redaction and its pruning, but no mechanism or codec."""
        if not self.pipeline.removes:
            return self.undefended
        return replace(self, pipeline=self.pipeline.without_stages(), recorded=None, recording=None)

    def region(self, question: Question) -> NDArray[np.bool_] | None:
        """Return the image's sensitive pixels, or None if it is not annotated."""
        return question.photo.mask(self.concepts)

    def cluster(self, question: Question) -> str:
        """Name the unit that is independent of all others: the identity if that is known, or else the image."""
        return self.identities.get(question.content, question.content)

    def splits(
        self, questions: Sequence[Question], stratum: Callable[[Question], str] = lambda _: ""
    ) -> Iterator[Split]:
        """Yield the public questions and the victims' for each fold. They share no image."""
        clusters = defaultdict(list)
        for question in questions:
            clusters[self.cluster(question)].append(question)
        order = sorted(
            clusters, key=lambda c: (stratum(clusters[c][0]), stream(self.seed, "victims", c).random())
        )
        groups = [clusters[name] for name in order]
        for fold in range(self.folds):
            public = [q for index, group in enumerate(groups) if index % self.folds != fold for q in group]
            victims = [q for group in groups[fold :: self.folds] for q in group]
            victims = [q for q in victims if self.recorded is None or q.content in self.recorded]
            if public and victims:
                yield public, victims

    @cached_property
    def _messages(self) -> Spool:
        return Spool()

    def redrawn(self, request: Request) -> list[Request]:
        """Return a request for each of `queries`, with the same words and noise of its own."""
        return redrawn(request, self.queries)

    @cached_property
    def can_join(self) -> bool:
        """Whether averaging an image's messages helps. If not, the attacker keeps to the first."""
        if not self.pipeline.stages.are_on:
            return True
        once, requests = replace(self, queries=1), [Request.of(one) for one in self.images[:_PROBED_IMAGES]]
        first, second = (once.query([redrawn(r, 3)[draw] for r in requests]) for draw in (1, 2))
        if any(not self._kept(r, self.queries)[0].equal(self._kept(r, 1)[0]) for r in requests):
            others = [replace(followed_up(r, 2)[1], noise_key=f"{r.noise_key} other") for r in requests]
            if not rows_follow_cells(first, second, once.query(others)):
                return False
        return not changes_form(first, second)

    def _send(self, requests: Sequence[Request]) -> tuple[Received, Received]:
        """Return one image's messages, joined: as a server reads them, and as their sender does."""
        own, hidden = [], False
        for request in requests:
            seen = read(self.pipeline, sent := self.pipeline.send([request]))
            (cells,) = self.pipeline.cells(sent)
            hidden |= (unplaced := seen.cells is None and len(cells) == len(seen.values))
            own.append(replace(seen, cells=cells) if unplaced else seen)
        # Where positions are not sent, a server is still taken to know which rows are the same token.
        whole = joined(own) if len(own) > 1 else own[0]
        return replace(whole, cells=None) if hidden else whole, whole

    @torch.no_grad()
    def _run(self, requests: Sequence[Request]) -> Iterator[tuple[Received, Received]]:
        """Return each message as a server reads it, and as its sender does, who knows which cells it kept."""
        pipeline, known = self.pipeline, self._messages
        keys = [(one.noise_key, one.answer if pipeline.cut else None) for one in requests]
        if missing := {key: request for key, request in zip(keys, requests, strict=True) if key not in known}:
            pipeline.links  # noqa: B018  (they are fitted on the untuned model)
            count = self.queries if self.queries > 1 and pipeline.is_defended and self.can_join else 1
            pipeline.encode_ahead(missing.values())
            with adapted(pipeline.vlm, pipeline.adapter) if pipeline.cut else nullcontext():
                for key, request in track(missing.items(), "Running the client", len(missing)):
                    known[key] = self._send(followed_up(request, count))
        return (known[key] for key in keys)

    def kept(self, victim: Question) -> tuple[Tensor, Grid]:
        """Return which cells of a victim's image were sent in any of its queries, and their grid."""
        if self.recorded and (one := self.recorded[victim.content]).cells is not None:
            return one.mask.bool(), one.grid
        return self._kept(Request.of(victim), self.queries)

    def _kept(self, request: Request, queries: int) -> tuple[Tensor, Grid]:
        views = [self.pipeline.view(one.picture, one.question) for one in followed_up(request, queries)]
        masks = torch.stack([prune(self.pipeline.policy, view).sent for view in views])
        rows, columns = views[0].encoded.grid
        return masks.any(dim=0)[-rows * columns :], (rows, columns)

    @cached_property
    def finest_grid(self) -> Grid:
        """A grid of tokens with as many rows, and as many columns, as any image has."""
        rows, columns = zip(
            *(own.grid for _, own in self._run(list(map(Request.of, self.images)))), strict=True
        )
        return max(rows), max(columns)

    @cached_property
    def grid(self) -> Grid:
        """The grid to which attackers move every message: the finest, folded if it is very fine."""
        ((seen, _),) = self._run([Request.of(self.images[0])])
        return seen.on(self.finest_grid).folded().grid

    def _on_grid(self, one: Received) -> Received:
        """Rows with no cells cannot be folded, so where the victims' have none, the attacker's are not either."""
        moved = one.on(self.finest_grid)
        return moved if self.grid == self.finest_grid else moved.folded().on(self.grid)

    @property
    def mean_bytes(self) -> float:
        """The mean size of a victim's message."""
        messages = self.recorded.values() if self.recorded else self.each_overheard(self.images)
        mean = fmean(one.nbytes for one in messages)
        return int(mean) if mean.is_integer() else mean

    @property
    def mean_tokens(self) -> float:
        """The mean number of visual tokens that are left of an image after the defence."""
        with torch.no_grad():
            return fmean(len(self.pipeline.visual(Request.of(image)).passage.values) for image in self.images)

    def _own_requests(self, asked: Sequence[Question | Request]) -> list[Request]:
        """Return an attacker's requests. A victim's draws are named after its image, so such names are changed."""
        requests = [as_own(one if isinstance(one, Request) else Request.of(one)) for one in asked]
        if not self.pipeline.stages.are_on:
            return requests
        victims = {image.content for image in self.images}
        for number, request in enumerate(requests):
            if request.noise_key.partition(" ")[0] in victims:
                requests[number] = replace(request, noise_key=f"attacker {request.noise_key}")
        return requests

    def query(self, requests: Sequence[Question | Request]) -> list[Received]:
        """Run the defended client on the attacker's own images, whose cells it knows even if unsent."""
        return [self._on_grid(own) for _, own in self._run(self._own_requests(requests))]

    def overheard(self, questions: Sequence[Question]) -> list[Received]:
        """Run the client, and return no more than a server would get."""
        return list(self.each_overheard(questions))

    def each_overheard(self, questions: Sequence[Question]) -> Iterator[Received]:
        """Yield what `overheard` returns, holding one message at a time."""
        return (self._on_grid(seen) for seen, _ in self._run(list(map(Request.of, questions))))

    def intercept(self, victims: Sequence[Question]) -> list[Received]:
        """Return what the server gets of the victims: from any recording, or else from the client."""
        return list(self.each_intercepted(victims))

    def each_intercepted(self, victims: Sequence[Question]) -> Iterator[Received]:
        """Yield what `intercept` returns, holding one message at a time."""
        if (recorded := self.recorded) is None:
            return self.each_overheard(victims)
        return (self._on_grid(recorded[victim.content]) for victim in victims)

    @cached_property
    def _restorers(self) -> dict[tuple[str, ...], Restorer]:
        return {}

    def restorer(self, public: Sequence[Question | Request]) -> Restorer | None:
        """Learn on public images to undo the mechanism and the codec. None if the client has neither."""
        if not self.pipeline.stages.are_on:
            return None
        key = tuple(one.noise_key if isinstance(one, Request) else one.key for one in public)
        if key not in self._restorers:
            own, bare = list[Received](), list[Received]()
            for some in batches(public, _PROBED_IMAGES):
                own, bare = own + self.query(some), bare + self.without_stages.query(some)
                if sum(len(one.values) for one in own) >= 2 * ROWS:  # it would learn from no more
                    break
            requests = self._own_requests(public[: len(own)])
            made_up = list(made_up_pairs(self.pipeline, requests, own, bare))
            self._restorers[key] = Restorer(own, bare, made_up)
        return self._restorers[key]

    def adapted(
        self, public: Sequence[Question], sent: list[Received]
    ) -> tuple[list[Received], list[Received]]:
        """Return the attacker's own messages and the victims', with the stages undone as far as it can."""
        own = self.query(public)
        if (restorer := self.restorer(public)) is None:
            return own, sent
        own = list(map(restorer.in_order, own, self.without_stages.query(public)))
        sent = list(map(restorer.unordered, sent))
        if restorer.share < MOSTLY:
            return own, sent
        return list(map(restorer.restored, own)), list(map(restorer.restored, sent))
