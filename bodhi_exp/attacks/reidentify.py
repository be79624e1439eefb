"""Re-identification: which picture of a gallery was sent?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scores import Score, hit_rate
from bodhi_exp.attacks.space import Space, squared_distances
from bodhi_exp.attacks.system import Sent
from bodhi_exp.core.errors import fraction, require
from bodhi_exp.core.geometry import coverage
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.content import content_of
from bodhi_exp.pruning.encoders import Picture

_COMPONENTS, _PRACTICE_IMAGES, _GREY = 192, 64, 128
_REACH = 0.2  # of the image's side: how far another view may have moved a token


class Gallery:
    """The candidates' tokens, shape (candidates, cells, width), and which of them show anything."""

    def __init__(self, tokens: Tensor, shown: Tensor) -> None:
        self._space, self._shown = Space.of([tokens[shown]], _COMPONENTS), shown
        self._units = self._directions(tokens)

    def _directions(self, tokens: Tensor) -> list[Tensor]:
        plain = self._space(tokens)
        return [functional.normalize(x, dim=-1) for x in (plain, plain / self._space.deviations)]

    def likeness(self, sent: Sent) -> Tensor:
        """Return each candidate's score under every rule of matching, shape (rules, candidates)."""
        shown, scores = self._shown[:, None], []
        pairs = [shown.expand(-1, len(sent.values), -1)]
        if sent.cells is not None:
            pairs.append(shown & (squared_distances(sent.grid)[sent.cells] <= (_REACH * max(sent.grid)) ** 2))
        for ours, theirs in zip(self._directions(sent.values), self._units, strict=True):
            cosines = (theirs @ ours.T).mT  # (candidates, sent, cells)
            for allowed in pairs:
                counted = torch.where(allowed, cosines, 0)
                # Each token's best match, in either direction; and the plain mean, which bears more noise.
                scores += [
                    counted.amax(dim=2).mean(dim=1),
                    counted.amax(dim=1).sum(dim=1) / self._shown.sum(dim=1),
                ]
                scores.append(counted.sum(dim=(1, 2)) / allowed.sum(dim=(1, 2)).clamp(min=1).sqrt())
        # A pruner that drops the sensitive region leaves a hole of its shape.
        outlines = self._shown.float() - self._shown.float().mean(dim=1, keepdim=True)
        return torch.stack([*scores, -functional.normalize(outlines) @ sent.mask])


def identify(
    sent: Sequence[Sent], gallery: Gallery, practice: Sequence[Sent], answers: Sequence[int]
) -> list[int]:
    """Return a candidate for each that was sent.

    `practice` holds public images behind the same defence, and `answers` their candidates. They decide
    the rule of matching, and how much to discount candidates that resemble everything.
    """
    scores, rows = torch.stack([gallery.likeness(one) for one in practice]), torch.arange(len(practice))
    strangers = scores.clone()
    strangers[rows, :, answers] = math.nan
    usual = strangers.nanmean(dim=0).nan_to_num()
    usual = torch.cat([torch.zeros_like(usual), usual])
    scores = scores.repeat(1, 2, 1) - usual
    ranks = (scores >= scores[rows, :, answers][..., None]).sum(dim=-1)
    rule = int((1 / ranks).mean(dim=0).argmax())
    return [int((gallery.likeness(one).repeat(2, 1) - usual)[rule].argmax()) for one in sent]


@dataclass(frozen=True, kw_only=True)
class Reidentify(Attack):
    """The gallery's views keep `crop` of each side, at a random place."""

    crop: float = 0.8

    title = "Re-identification"
    threat = (
        "The attacker sees the features that are sent, and has the model and a gallery of candidates, each cropped "
        "differently from what the victim saw. It picks its rule of matching on public images behind the same defence. "
        "For the sensitive regions, the gallery shows nothing but those regions."
    )

    def __post_init__(self) -> None:
        require(fraction("attack.crop", self.crop, 0.8))

    def _cropped(self, values: NDArray[np.generic], photo: Photo, seed: int) -> NDArray[np.generic]:
        rng, window = stream(seed, "view", content_of(photo)), []
        for length in values.shape[:2]:
            kept = max(1, round(self.crop * length))
            window.append(slice(start := int(rng.integers(length - kept + 1)), start + kept))
        return values[tuple(window)]

    def _gallery(self, scenario: Scenario, images: Sequence[Question], *, regions: bool) -> Gallery:
        def viewer(photo: Photo) -> Picture:
            def load() -> Image.Image:
                pixels = np.array(photo.load())
                if regions and (mask := photo.mask(scenario.concepts)) is not None:
                    pixels[~mask] = _GREY
                return Image.fromarray(self._cropped(pixels, photo, scenario.seed))

            outlines = (
                [scenario.concepts, repr(photo.annotation and photo.annotation.regions)] if regions else None
            )
            return Picture(digest("view", content_of(photo), self.crop, scenario.seed, outlines), load)

        views = scenario.client.undefended().observe(images, viewer)
        shown = torch.ones(len(views), len(views[0].values), dtype=torch.bool)
        for row, image in enumerate(images if regions else []):
            mask = self._cropped(np.asarray(scenario.region(image)), image.photo, scenario.seed)
            shares = coverage(mask.astype(bool), views[0].grid)
            shown[row] = shares >= min(0.25, float(shares.max()))
        return Gallery(torch.stack([view.values for view in views]), shown)

    def _score(
        self, scenario: Scenario, images: Sequence[Question], *, regions: bool
    ) -> tuple[Score | None, int]:
        splits, hits = list(scenario.splits(images)), []
        if not splits:
            return None, 0
        gallery, place = (
            self._gallery(scenario, images, regions=regions),
            {q.content: n for n, q in enumerate(images)},
        )
        for public, victims in splits:
            public = public[:_PRACTICE_IMAGES]
            practice = scenario.query(public)
            practice = (
                practice if scenario.system.shows_cells else [replace(one, cells=None) for one in practice]
            )
            guesses = identify(
                scenario.intercept(victims), gallery, practice, [place[q.content] for q in public]
            )
            hits += [guess == place[victim.content] for guess, victim in zip(guesses, victims, strict=True)]
        return hit_rate("top1_region" if regions else "top1", hits, 1 / len(images)), len(hits)

    def run(self, scenario: Scenario) -> Result:
        grid = scenario.client.pruner.vlm.grid
        masks = ((image, scenario.region(image)) for image in scenario.images)
        with_region = [
            image for image, mask in masks if mask is not None and coverage(mask, grid).max() >= 0.5
        ]
        whole, count = self._score(scenario, scenario.images, regions=False)
        region, region_count = self._score(scenario, with_region, regions=True)
        figures = {"gallery": len(scenario.images), "images_with_region": region_count}
        return Result([score for score in (whole, region) if score], count, figures)
