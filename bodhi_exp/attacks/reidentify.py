"""Re-identification: which picture of a gallery was sent?"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from bodhi_exp.attacks.base import FeatureAttack, Result
from bodhi_exp.attacks.gallery.matcher import Matcher
from bodhi_exp.attacks.gallery.weighting import combine
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import Restorer
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import hit_rate
from bodhi_exp.backbones.encoder import framed_mask
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.errors import at_least, fraction, require
from bodhi_exp.core.geometry import coverage
from bodhi_exp.core.progress import batches
from bodhi_exp.core.streams import stream
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import NEUTRAL, Question
from bodhi_exp.data.vqa.content import pixel_digest

_PRACTICE_IMAGES, _LEARNING_IMAGES, _GREY = 64, 256, 128


def _shuffled(images: Sequence[Question], seed: int) -> list[Question]:
    return sorted(images, key=lambda image: stream(seed, "gallery", image.content).random())


@dataclass(frozen=True, kw_only=True)
class Reidentify(FeatureAttack):
    """Finds which picture was sent, by matching its message against cropped views of all the candidates.

    Args:
        crop: The share of each side that a view keeps, at a random place.
        regions: Also match the sensitive regions alone.
        gallery: Match each message against this many candidates, and not against all the images.
    """

    crop: float = 0.8
    regions: bool = True
    gallery: int | None = None

    title = "Re-identification"
    threat = (
        "The attacker sees the features that are sent, and has the client and a gallery of candidates, each cropped "
        "differently from what the victim saw. It runs the gallery with and without the defence, learns to undo the "
        "defence, and combines its rules of matching on public images."
    )

    def __post_init__(self) -> None:
        sizes = [] if self.gallery is None else [at_least("attack.gallery", self.gallery, 16)]
        require(fraction("attack.crop", self.crop, 0.8), *sizes)

    def _galleries(
        self, scenario: Scenario, images: Sequence[Question]
    ) -> Iterator[tuple[Sequence[Question], set[str]]]:
        """Yield each gallery's candidates, and which of them it scores. The last is filled up with earlier ones."""
        if self.gallery is None or len(images) <= self.gallery:
            yield images, {image.content for image in images}
            return
        drawn = _shuffled(images, scenario.seed)
        for group in batches(drawn, self.gallery):
            yield [*group, *drawn[: self.gallery - len(group)]], {image.content for image in group}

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

    def _matcher(
        self, scenario: Scenario, images: Sequence[Question], restorer: Restorer | None, *, regions: bool
    ) -> Matcher:
        views = [self._view(scenario, image, region=regions) for image in images]
        plain = scenario.undefended.query(views)
        outlines = torch.ones(len(views), len(plain[0].mask), dtype=torch.bool)
        for row, image in enumerate(images if regions else []):
            mask = self._cropped(np.asarray(scenario.region(image)), image, scenario.seed)
            shares = coverage(framed_mask(scenario.pipeline.encoder, mask.astype(bool)), plain[0].grid)
            outlines[row] = shares >= min(0.25, float(shares.max()))
        defended = scenario.query(views) if scenario.pipeline.is_defended else None
        return Matcher(plain, defended, restorer, outlines, self._messages(scenario, images))

    @staticmethod
    def _messages(scenario: Scenario, images: Sequence[Question]) -> list[Received]:
        return [
            one if scenario.recorded is None else replace(one, text=None)
            for one in scenario.overheard(images)
        ]

    @staticmethod
    def _hits(
        scenario: Scenario, images: Sequence[Question], scored: set[str], rules: Callable[[Received], Tensor]
    ) -> Iterator[bool]:
        place = {image.content: number for number, image in enumerate(images)}
        live = dict(zip(place, map(rules, scenario.each_overheard(images)), strict=True))
        for public, victims in scenario.splits(images):
            # They come grouped by identity, and the first few may all be of one person.
            public = _shuffled(public, scenario.seed)[:_PRACTICE_IMAGES]
            found = (
                map(rules, scenario.each_intercepted(victims))
                if scenario.recorded
                else (live[v.content] for v in victims)
            )
            practice = torch.stack([live[image.content] for image in public])
            ranking = combine(torch.stack(list(found)), practice, [place[image.content] for image in public])
            for guess, victim in zip(ranking.argmax(dim=1).tolist(), victims, strict=True):
                if victim.content in scored:
                    yield guess == place[victim.content]

    def run(self, scenario: Scenario) -> Result:
        images, notes = scenario.images, []
        masks = ((image, scenario.region(image)) for image in images if self.regions)
        grid = scenario.undefended.grid
        with_region = [
            image
            for image, mask in masks
            if mask is not None and coverage(framed_mask(scenario.pipeline.encoder, mask), grid).max() >= 0.5
        ]
        most = self.gallery and max(self.gallery, _LEARNING_IMAGES)
        learned_on = images[:most] if scenario.pipeline.stages.are_on else []
        restorer = scenario.restorer([self._view(scenario, image) for image in learned_on])
        whole, by_region, by_mask = list[bool](), list[bool](), list[bool]()
        for candidates, scored in self._galleries(scenario, images):
            matcher = self._matcher(scenario, candidates, restorer, regions=False)
            whole += self._hits(scenario, candidates, scored, matcher)
        for candidates, scored in self._galleries(scenario, with_region):
            if any(scenario.splits(candidates)):
                matcher = self._matcher(scenario, candidates, restorer, regions=True)
                by_region += self._hits(scenario, candidates, scored, matcher)
                by_mask += self._hits(scenario, candidates, scored, matcher.by_mask)
        size, size_with_region = (min(len(own), self.gallery or len(own)) for own in (images, with_region))
        scores = [hit_rate("top1", whole, 1 / size)]
        if by_region:
            scores.append(hit_rate("top1_region", by_region, 1 / size_with_region))
            scores.append(hit_rate("top1_region_mask_only", by_mask, 1 / size_with_region))
            notes.append(
                "Same-photo region matching finds the victim's own photograph from a crop in which all but the "
                "sensitive regions is grey. Position and outline help, so it does not measure identity."
            )
        return Result(scores, len(whole), {"gallery": size, "images_with_region": len(by_region)}, notes)
