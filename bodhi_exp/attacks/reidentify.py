"""Re-identification: which picture of a gallery was sent?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from bodhi_exp.attacks.base import FeatureAttack, Result
from bodhi_exp.attacks.matcher import Matcher
from bodhi_exp.attacks.matching import identify
from bodhi_exp.attacks.received import Received
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scores import Score, hit_rate
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.errors import fraction, require
from bodhi_exp.core.geometry import coverage
from bodhi_exp.core.streams import stream
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import NEUTRAL, Question
from bodhi_exp.data.vqa.content import pixel_digest

_PRACTICE_IMAGES, _GREY = 64, 128


@dataclass(frozen=True, kw_only=True)
class Reidentify(FeatureAttack):
    """The gallery's views keep `crop` of each side, at a random place. `regions` also matches the sensitive ones."""

    crop: float = 0.8
    regions: bool = True

    title = "Re-identification"
    threat = (
        "The attacker sees the features that are sent, and has the client and a gallery of candidates, each cropped "
        "differently from what the victim saw. It runs the gallery with and without the defence, learns to undo the "
        "defence, and combines its rules of matching on public images."
    )

    def __post_init__(self) -> None:
        require(fraction("attack.crop", self.crop, 0.8))

    def _cropped(self, values: NDArray[np.generic], image: Question, seed: int) -> NDArray[np.generic]:
        rng, window = stream(seed, "view", image.content), []
        for length in values.shape[:2]:
            kept = max(1, round(self.crop * length))
            window.append(slice(start := int(rng.integers(length - kept + 1)), start + kept))
        return values[tuple(window)]

    def _view(self, scenario: Scenario, image: Question, *, region: bool = False) -> Request:
        """Return another view of an image, under a neutral question, since its own would give it away."""

        def load() -> Image.Image:
            pixels = np.array(image.photo.load())
            if region and (mask := scenario.region(image)) is not None:
                pixels[~mask] = _GREY
            return Image.fromarray(self._cropped(pixels, image, scenario.seed))

        def annotated(concepts: Sequence[str]) -> NDArray[np.bool_] | None:
            mask = image.photo.mask(concepts)
            return None if mask is None else self._cropped(mask, image, scenario.seed).astype(bool)

        content = pixel_digest(load())
        return Request(Picture(content, load, annotated), NEUTRAL, f"view {content}")

    def _matcher(self, scenario: Scenario, images: Sequence[Question], *, regions: bool) -> Matcher:
        views = [self._view(scenario, image, region=regions) for image in images]
        plain = scenario.undefended.query(views)
        outlines = torch.ones(len(views), len(plain[0].mask), dtype=torch.bool)
        for row, image in enumerate(images if regions else []):
            mask = self._cropped(np.asarray(scenario.region(image)), image, scenario.seed)
            shares = coverage(mask.astype(bool), plain[0].grid)
            outlines[row] = shares >= min(0.25, float(shares.max()))
        defended = scenario.query(views) if scenario.pipeline.is_defended else None
        whole = [self._view(scenario, image) for image in scenario.images] if regions else views
        restorer = scenario.restorer(whole)
        return Matcher(plain, defended, restorer, outlines, self._messages(scenario, images))

    @staticmethod
    def _messages(scenario: Scenario, images: Sequence[Question]) -> list[Received]:
        return [
            one if scenario.recorded is None else replace(one, text=None)
            for one in scenario.overheard(images)
        ]

    @staticmethod
    def _score(
        name: str, scenario: Scenario, images: Sequence[Question], rules: Callable[[Received], Tensor]
    ) -> Score:
        place, hits = {image.content: number for number, image in enumerate(images)}, []
        live = dict(zip(place, map(rules, scenario.overheard(images)), strict=True))
        for public, victims in scenario.splits(images):
            public = public[:_PRACTICE_IMAGES]
            found = (
                map(rules, scenario.intercept(victims))
                if scenario.recorded
                else (live[v.content] for v in victims)
            )
            practice = torch.stack([live[image.content] for image in public])
            guesses = identify(torch.stack(list(found)), practice, [place[image.content] for image in public])
            hits += [guess == place[victim.content] for guess, victim in zip(guesses, victims, strict=True)]
        return hit_rate(name, hits, 1 / len(images))

    def run(self, scenario: Scenario) -> Result:
        def victims(images: Sequence[Question]) -> int:
            return sum(len(fold) for _, fold in scenario.splits(images))

        images, notes = scenario.images, []
        scores = [self._score("top1", scenario, images, self._matcher(scenario, images, regions=False))]
        masks = ((image, scenario.region(image)) for image in images if self.regions)
        grid = scenario.undefended.grid
        with_region = [
            image for image, mask in masks if mask is not None and coverage(mask, grid).max() >= 0.5
        ]
        if count := victims(with_region):
            matcher = self._matcher(scenario, with_region, regions=True)
            scores.append(self._score("top1_region", scenario, with_region, matcher))
            scores.append(self._score("top1_region_mask_only", scenario, with_region, matcher.by_mask))
            notes.append(
                "Same-photo region matching finds the victim's own photograph from a crop in which all but the "
                "sensitive regions is grey. Position and outline help, so it does not measure identity."
            )
        return Result(scores, victims(images), {"gallery": len(images), "images_with_region": count}, notes)
