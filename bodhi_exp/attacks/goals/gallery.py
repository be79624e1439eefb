"""Attacks that find which picture of a gallery was sent."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.base import GuessingAttack, Result
from bodhi_exp.attacks.gallery.weighting import combine
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.sender import Messages
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import Score, hit_rate
from bodhi_exp.attacks.view import AttackerView
from bodhi_exp.backbones.encoder import framed_mask
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.constraints import Fraction, at_least
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import coverage
from bodhi_exp.core.progress import batches
from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.content import pixel_digest

_PRACTICE_IMAGES, _PUBLIC_IMAGES, _GREY = 64, 256, 128


def _region_cells(scenario: Scenario, picture: Photo | Picture) -> Tensor:
    """Return the share of each cell that the sensitive regions cover, shape (cells,); or one 0 with no annotation."""
    mask = picture.mask(scenario.concepts)
    if mask is None:
        return torch.zeros(1)
    return coverage(framed_mask(scenario.pipeline.encoder, mask), scenario.undefended.grid)


@dataclass(frozen=True, kw_only=True)
class GalleryAttack(GuessingAttack):
    """Each guess is an index into `view.gallery`, or a score for each candidate there, of which the highest wins.

    Scores of shape (rules, candidates) are combined, with weights that are fitted on the other folds' messages.

    Args:
        crop: The share of each side that a candidate keeps, at a random place.
        regions: Also match the sensitive regions alone.
        gallery: The most candidates that a message is matched against. None is all the images.
    """

    crop: Fraction = 0.8
    regions: bool = True
    gallery: Annotated[int, at_least(16)] | None = 128

    reveals = "tell which known picture was sent"
    threat = (
        "The attacker sees the features that are sent, and has the client and a gallery of candidates, each cropped "
        "differently from what the victim saw. It can run the gallery with and without the defence."
    )

    def _galleries(
        self, scenario: Scenario, images: Sequence[Question]
    ) -> Iterator[tuple[Sequence[Question], Sequence[Question]]]:
        """Yield each gallery's candidates, and those that it scores. The last is filled up with earlier ones."""
        if self.gallery is None or len(images) <= self.gallery:
            yield images, images
            return
        drawn = scenario.shuffled(images, "gallery")
        for group in batches(drawn, self.gallery):
            yield [*group, *drawn[: self.gallery - len(group)]], group

    def _cropped(self, values: NDArray[Any], content: str, seed: int) -> NDArray[Any]:
        random, window = stream(seed, "view", content), []
        for length in values.shape[:2]:
            kept = max(1, round(self.crop * length))
            start = int(random.integers(length - kept + 1))
            window.append(slice(start, start + kept))
        return values[tuple(window)]

    def _candidate(self, image: Question, seed: int, concepts: Sequence[str] | None = None) -> Request:
        """Return a crop of an image, under a neutral question, since its own would give it away.

        With `concepts`, all but their regions is grey.
        """

        def load() -> Image.Image:
            pixels = np.array(image.photo.load())
            if concepts is not None:
                pixels[~np.asarray(image.photo.mask(concepts))] = _GREY
            return Image.fromarray(self._cropped(pixels, image.content, seed))

        def annotated(names: Sequence[str]) -> NDArray[np.bool_] | None:
            mask = image.photo.mask(names)
            return None if mask is None else self._cropped(mask, image.content, seed).astype(bool)

        content = pixel_digest(load())
        return Request.of_picture(Picture(content, load, annotated), f"view {content}")

    def _as_rules(self, guess: Any, candidates: int) -> Tensor:
        """Return a guess as scores of shape (rules, candidates)."""
        if np.ndim(guess) == 0 and guess in range(candidates):
            return functional.one_hot(torch.tensor([int(guess)]), candidates).float()
        if np.ndim(guess) not in (1, 2) or np.shape(guess)[-1] != candidates:
            advice = f"give an index into view.gallery, or a score for each of its {candidates} candidates"
            raise InputError(f"{self.title} guessed {np.shape(guess) or repr(guess)}: {advice}.")
        scores = torch.as_tensor(guess).detach().cpu().reshape(-1, candidates)
        require((not scores.isnan().any(), f"{self.title} guessed NaN: give each candidate a number."))
        return scores if scores.is_floating_point() else scores.float()

    def _picks(self, scenario: Scenario, view: AttackerView, images: Sequence[Question]) -> dict[str, bool]:
        """Tell for each victim among a gallery's images, by its content, whether its own candidate is picked.

        The attacker gets every candidate's message and no answer, so that it can rule no candidate out.
        """
        messages, recorded = scenario.overheard(images), list[Question]()
        if scenario.recorded is not None:
            recorded = [image for image in images if image.content in scenario.recorded]
            messages = messages.map(lambda one: replace(one, text=None)) + scenario.intercept(recorded)
        view = replace(view, intercepted=messages.map(Received.copy))
        guesses = self.guesses(view, [*images, *recorded], scenario.seed)
        rules = torch.stack([self._as_rules(guess, len(images)) for guess in guesses])
        place = {image.content: number for number, image in enumerate(images)}
        sent_at = place | {image.content: len(images) + number for number, image in enumerate(recorded)}

        picks = {}
        # A gallery that is drawn from a larger set may show a single identity.
        splits = list(scenario.splits(images)) or replace(scenario, identities={}).splits(images)
        for public, victims in splits:
            scores = rules[[sent_at[victim.content] for victim in victims]]
            # They come grouped by identity, and the first few may all be of one person.
            practice = scenario.shuffled(public, "gallery")[:_PRACTICE_IMAGES]
            answers = [place[image.content] for image in practice]
            ranking = combine(scores, rules[answers], answers) if scores.shape[1] > 1 else scores[:, 0]
            for victim, pick in zip(victims, ranking.argmax(dim=1).tolist(), strict=True):
                picks[victim.content] = pick == place[victim.content]
        return picks

    def _view(
        self, scenario: Scenario, images: Sequence[Question], crops: Mapping[str, Request], *, regions: bool
    ) -> AttackerView:
        """Return the view of a gallery, with no message yet. `crops` are the attacker's public pictures."""
        if regions:
            gallery = [self._candidate(image, scenario.seed, scenario.concepts) for image in images]
            shares = torch.stack([_region_cells(scenario, one.picture) for one in gallery])
            outlines = shares >= shares.amax(dim=1, keepdim=True).clamp(max=0.25)
        else:
            gallery = [crops.get(image.content) or self._candidate(image, scenario.seed) for image in images]
            outlines = torch.ones(len(images), math.prod(scenario.undefended.grid), dtype=torch.bool)
        return replace(scenario.view(list(crops.values()), Messages([])), gallery=gallery, outlines=outlines)

    def _top1(self, name: str, scenario: Scenario, *, regions: bool) -> Score | None:
        """Score the share of victims whose candidate is picked: whole, or by the sensitive regions alone."""
        images = scenario.images
        if regions:
            images = [image for image in images if _region_cells(scenario, image.photo).max() >= 0.5]
        if not any(scenario.splits(images)):
            return None
        most = None if self.gallery is None else max(self.gallery, _PUBLIC_IMAGES)
        crops = {image.content: self._candidate(image, scenario.seed) for image in scenario.images[:most]}
        hits = []
        for candidates, scored in self._galleries(scenario, images):
            view = self._view(scenario, candidates, crops, regions=regions)
            picks = self._picks(scenario, view, candidates)
            counted = {image.content for image in scored}
            hits += [hit for content, hit in picks.items() if content in counted]
        return hit_rate(name, hits, 1 / len(candidates)) if hits else None

    def run(self, scenario: Scenario) -> Result:
        whole = self._top1("top1", scenario, regions=False)
        region = self._top1("top1_region", scenario, regions=True) if self.regions else None
        assert whole and whole.outcomes is not None
        figures = {"gallery": round(1 / whole.baseline), "images_with_region": 0}
        notes = []
        if figures["gallery"] < len(scenario.images):
            notes.append(
                f"Each message was matched against a random {figures['gallery']:,} candidates, its own among them."
            )
        if region is None:
            return Result([whole], len(whole.outcomes), figures, notes)
        assert region.outcomes is not None
        figures["images_with_region"] = len(region.outcomes)
        note = (
            "Same-photo region matching finds the victim's own photograph from a crop in which all but the "
            "sensitive regions is grey. Position and outline help, so it does not measure identity."
        )
        return Result([whole, region], len(whole.outcomes), figures, [*notes, note])
