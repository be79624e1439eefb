"""Who is in each victim's image, and the other photographs of them that an attacker holds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.core.geometry import Grid, coverage
from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import Inset, Planted, Subject
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.content import pixel_digest

_SIDE, _GREY = 512, (128, 128, 128)
_FEWEST_EACH = 4  # photographs of an identity in a sample, if it has so many
_FOLDER = "folder"  # the attribute that says who is pictured, where no identities are given


def _window(share: float) -> tuple[int, int]:
    """Return where an inset starts, near the middle and at an edge of any even grid's cell, and its side."""
    side = round(share * _SIDE)
    return min(_SIDE // 4, _SIDE - side), side


def _on_grey(photo: Photo, share: float) -> Image.Image:
    (start, side), picture = _window(share), Image.new("RGB", (_SIDE, _SIDE), _GREY)
    picture.paste(photo.load().resize((side, side), Image.Resampling.LANCZOS), (start, start))
    return picture


@dataclass(frozen=True)
class IdentityGallery:
    """The candidates of an identity attack, and its victims.

    Args:
        photos: Each identity's photographs.
        truth: For each victim's content, its identity and its turn. The victim shows that identity's photograph
            number `turn`, modulo their count.
        inset: The usual share of each side that a planted subject takes; None for whole photographs.
    """

    photos: Mapping[str, Sequence[Photo]]
    victims: Sequence[Question]
    truth: Mapping[str, tuple[str, int]]
    inset: float | None = None

    @classmethod
    def of(cls, scenario: Scenario, most: int | None = None) -> "IdentityGallery":
        """Take the planted subjects, or else the identities that have two images or more, with `most` images in all."""
        plant = scenario.plant
        if isinstance(plant, Subject):
            secrets = {q.content: q.photo.secret for q in scenario.images if isinstance(q.photo, Planted)}
            truth = {content: (s.text, s.turn) for content, s in secrets.items() if isinstance(s, Inset)}
            return cls(plant.subjects.photos, scenario.images, truth, sum(plant.size) / 2)

        def name_of(image: Question) -> str:
            return scenario.identities.get(image.content) or image.attributes.get(_FOLDER, "")

        counts, groups = Counter(map(name_of, scenario.images)), defaultdict(list)
        usable = [image for image in scenario.images if name_of(image) and counts[name_of(image)] > 1]
        for image in scenario.sample(usable, most, name_of, _FEWEST_EACH):
            groups[name_of(image)].append(image)
        known = dict(sorted(groups.items()))
        # Whole rounds are added to each rank, or a high one would tell that its identity has many photographs.
        rounds = stream(scenario.seed, "turns").integers(2**20, size=len(scenario.images)).tolist()
        truth = {
            image.content: (name, rank + len(own) * rounds.pop())
            for name, own in known.items()
            for rank, image in enumerate(own)
        }
        photos = {name: [image.photo for image in own] for name, own in known.items()}
        return cls(photos, [image for image in scenario.images if image.content in truth], truth)

    def name_of(self, victim: Question) -> str:
        """Return the identity that a victim's image really shows."""
        return self.truth[victim.content][0]

    def views(self) -> list[Picture]:
        """Return every photograph as the attacker encodes it: whole, or as an inset on grey."""
        photos = [photo for own in self.photos.values() for photo in own]
        if self.inset is None:
            return list(map(Picture.of, photos))
        loads = [partial(_on_grey, photo, self.inset) for photo in photos]
        return [Picture(pixel_digest(load()), load) for load in loads]

    def outline(self, grid: Grid) -> Tensor:
        """Return the cells of a view that show its subject, shape (cells,)."""
        (start, side), mask = _window(self.inset or 1), np.zeros((_SIDE, _SIDE), dtype=bool)
        mask[start : start + side, start : start + side] = True
        shares = coverage(mask, grid)
        return shares >= min(0.5, float(shares.max()))

    def allowed(self, victim: Question) -> list[NDArray[np.int64]]:
        """Return, for each identity, the numbers of the views that a victim is compared with.

        Every identity loses one photograph, so that the missing one does not give the right identity away.
        """
        turn, counts = self.truth[victim.content][1], list(map(len, self.photos.values()))
        starts = np.cumsum([0, *counts[:-1]])
        return [start + np.delete(np.arange(n), turn % n) for start, n in zip(starts, counts, strict=True)]

    def chance(self, victims: Sequence[Question], classes: Mapping[str, str]) -> float:
        """Return the best hit rate of a guess that knows only each victim's class."""
        if self.inset is not None:
            sizes = Counter(classes.values())
            return float(np.mean([1 / sizes[classes[self.name_of(victim)]] for victim in victims]))
        most: Counter[str] = Counter()
        for name, count in Counter(map(self.name_of, victims)).items():
            most[classes[name]] = max(most[classes[name]], count)
        return most.total() / len(victims)
