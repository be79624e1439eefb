"""Identity: who is pictured, going by different photographs of them?"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.attacks.base import FeatureAttack, Result
from bodhi_exp.attacks.gallery.identities import IdentityGallery
from bodhi_exp.attacks.gallery.matcher import Matcher
from bodhi_exp.attacks.gallery.prototypes import Prototypes
from bodhi_exp.attacks.gallery.weighting import combine
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.attacks.scoring.examples import EXAMPLES, Example, example
from bodhi_exp.attacks.scoring.scores import Score, accuracy, balanced_hit_rate, beside_chance, hit_rate
from bodhi_exp.attacks.view import AttackerView
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.constraints import at_least
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import file_digest
from bodhi_exp.data.plants import Subject
from bodhi_exp.data.subjects import read_classes
from bodhi_exp.data.vqa.base import Question

_PRACTICE_IMAGES = 128
_WITHIN = "top1_within_class"


def _rules(view: AttackerView) -> Callable[[Received, Sequence[NDArray[np.int64]]], Tensor]:
    """The attacker: from a message and each identity's views to scores of shape (rules, identities)."""
    matcher = Matcher.of(view)
    discriminants = [
        (read, Prototypes(views, map(read, view.examples))) for read, views in matcher.readings()
    ]

    def rules(message: Received, allowed: Sequence[NDArray[np.int64]]) -> Tensor:
        similarity = matcher(message)
        own = [similarity[:, rows] for rows in allowed]
        by_view = torch.stack([torch.cat([one.amax(dim=1), one.mean(dim=1)]) for one in own], dim=1)
        return torch.cat(
            [by_view, *(means.similarity(read(message), allowed) for read, means in discriminants)]
        )

    return rules


def _top1(
    name: str,
    gallery: IdentityGallery,
    rankings: Sequence[tuple[Question, Tensor]],
    classes: Mapping[str, str],
) -> Score | None:
    """Score the victims whose class has another identity, among the identities of that class. None if none has."""
    names, victims, hits = list(gallery.photos), [], []
    for victim, ranking in rankings:
        truth = gallery.name_of(victim)
        rivals = [index for index, other in enumerate(names) if classes[other] == classes[truth]]
        if len(rivals) > 1:
            victims.append(victim)
            hits.append(names[rivals[int(ranking[rivals].argmax())]] == truth)
    if not hits:
        return None
    chance = gallery.chance(victims, classes)
    if gallery.inset is None:  # the victims are each other's examples, so they are not independent
        return beside_chance(name, accuracy(hits, range(len(hits))), chance)
    return hit_rate(name, hits, chance)


@dataclass(frozen=True, kw_only=True)
class Identity(FeatureAttack):
    """Names who is in an image, from other photographs of every candidate.

    The identities are the planted subjects, or else the images' subfolders.

    Args:
        classes: A table with the columns `subject` and `class`. A plant's own `labels.csv` needs no mention.
        gallery: The most photographs that are used, where none is planted. None is all.
    """

    classes: str | None = None
    gallery: Annotated[int, at_least(16)] | None = 512

    title = "Identity"
    reveals = "tell who is in a picture"
    threat = (
        "The attacker sees the features that are sent, and has the client and photographs of every candidate, but "
        "never the victim's own. It runs those with and without the defence, learns to undo the defence, and "
        "combines its rules of matching on public images."
    )
    baseline = "The baseline is the best guess from how often each identity occurs."
    labels = {  # noqa: RUF012
        _WITHIN: "top-1 within the victim's class",
        "top1_balanced": "top-1 with every identity counting alike",
    }
    highlights = (_WITHIN,)

    def conditions(self) -> list[tuple[object, str]]:
        found = self.classes is None or Path(self.classes).expanduser().is_file()
        return [(found, f"classes={self.classes} is not a file: give a table of subject and class.")]

    def fingerprint(self) -> str:
        """Return a digest of the table of classes, on which cached scores depend."""
        return file_digest(Path(self.classes).expanduser()) if self.classes else ""

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        advice = "add plant=subject plant.root=DIR, or give dataset=folder with a subfolder for each identity"
        gallery = IdentityGallery.of(scenario, self.gallery)
        require(
            (len(gallery.photos) > 1, f"Identity needs two identities or more, each in two images: {advice}.")
        )
        self._classes(scenario, gallery)

    def _classes(self, scenario: Scenario, gallery: IdentityGallery) -> Mapping[str, str]:
        """Return each identity's class, or nothing if those are not known."""
        if self.classes:
            return read_classes(Path(self.classes).expanduser(), list(gallery.photos))
        if isinstance(scenario.plant, Subject):
            return scenario.plant.subjects.classes
        pairs = {(gallery.name_of(victim), victim.attributes.get("label", "")) for victim in gallery.victims}
        return dict(pairs) if len(pairs) == len(gallery.photos) and all(label for _, label in pairs) else {}

    @staticmethod
    def _rankings(scenario: Scenario, gallery: IdentityGallery) -> Iterator[tuple[Question, Tensor]]:
        """Yield each victim with the attacker's score for every identity."""
        views = [Request.of_picture(picture, f"gallery {picture.content}") for picture in gallery.views()]
        outlines = gallery.outline(scenario.undefended.grid).expand(len(views), -1)
        names = list(gallery.photos)
        # Every identity is on both sides, since the attacker knows them all. Planted ones are scored against
        # chance, so the public images must not tell how often each occurs among the victims.
        stratum = gallery.name_of if gallery.inset is None else lambda _: ""
        for public, victims in replace(scenario, identities={}).splits(gallery.victims, stratum):
            public = public[:: math.ceil(len(public) / _PRACTICE_IMAGES)]
            view = scenario.view(requests_of(public), scenario.intercept(victims))
            view = replace(view, examples=scenario.overheard(public), gallery=views, outlines=outlines)
            rules = _rules(view)
            practice = torch.stack(list(map(rules, view.examples, map(gallery.allowed, public))))
            scores = torch.stack(list(map(rules, view.intercepted, map(gallery.allowed, victims))))
            answers = [names.index(gallery.name_of(image)) for image in public]
            yield from zip(victims, combine(scores, practice, answers), strict=True)

    def run(self, scenario: Scenario) -> Result:
        gallery = IdentityGallery.of(scenario, self.gallery)
        names, classes = list(gallery.photos), self._classes(scenario, gallery)
        rankings = list(self._rankings(scenario, gallery))
        main = _top1("top1", gallery, rankings, dict.fromkeys(names, ""))
        within = _top1(_WITHIN, gallery, rankings, classes) if classes else None
        assert main
        scores = [main, within] if within else [main]
        if gallery.inset is None:
            # One common identity raises the baseline, which could hide that the others are found.
            truths = [gallery.name_of(victim) for victim, _ in rankings]
            guesses = [names[int(ranking.argmax())] for _, ranking in rankings]
            scores.append(balanced_hit_rate("top1_balanced", list(map(str.__eq__, guesses, truths)), truths))
        notes = [f"There are {len(names):,} identities, and the intervals hold for these alone."]
        if not within:
            notes.append(
                "No class with two identities is known, so telling kinds apart passes for identity here."
            )
        usable = len(IdentityGallery.of(scenario).victims)
        if usable < len(scenario.images):
            left_out = len(scenario.images) - usable
            notes.append(f"{left_out:,} images are left out, as no other shows the same identity.")
        if len(gallery.victims) < usable:
            notes.append(f"A random {len(gallery.victims):,} of {usable:,} photographs were used.")
        shown = rankings[:: max(1, len(rankings) // EXAMPLES)][:EXAMPLES]
        return Result(
            scores,
            len(rankings),
            {"identities": len(names), "gallery": sum(map(len, gallery.photos.values()))},
            notes,
            examples=[
                _example(scenario, gallery, victim, int(ranking.argmax())) for victim, ranking in shown
            ],
            doubt="" if main.works else self.doubt_from(scores[1:]),
        )


def _example(scenario: Scenario, gallery: IdentityGallery, victim: Question, guess: int) -> Example:
    photos = [photo for own in gallery.photos.values() for photo in own]
    found = photos[gallery.allowed(victim)[guess][0]].load()
    return example(scenario, victim, gallery.name_of(victim), list(gallery.photos)[guess], found)
