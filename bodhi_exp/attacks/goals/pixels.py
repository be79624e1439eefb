"""Attacks that draw the victim's picture again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.base import GuessingAttack, Result
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.reconstruction import Fold, Reconstruction, Scorer
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import render

_MOST = 8.0  # a decoder may overshoot 1, but values beyond this are on another scale


@dataclass(frozen=True, kw_only=True)
class PixelAttack(Reconstruction, GuessingAttack):
    """Each guess is a picture of any size: a PIL image, or floats from 0 to 1 of shape (3, rows, columns)."""

    baseline = (
        "The baseline is the mean public image, or the guess for another victim if that does better. Where the data "
        "set names each image's organ, the mean of the public images of the victim's organ is tried too."
    )

    def _as_pixels(self, guess: Any) -> Tensor:
        size = self.side, self.side
        if isinstance(guess, Image.Image):
            return render(guess.convert("RGB"), size) / 255
        advice = "give a PIL image, or floats from 0 to 1 of shape (3, rows, columns)"
        if not hasattr(guess, "shape") or len(guess.shape) != 3 or guess.shape[0] != 3:
            raise InputError(
                f"{self.title} guessed a {getattr(guess, 'shape', type(guess).__name__)}: {advice}."
            )
        pixels = torch.as_tensor(guess).detach().float().cpu()
        problem = f"{self.title} guessed values from {pixels.min():.3g} to {pixels.max():.3g}"
        require((pixels.abs().mean() < _MOST, f"{problem}: {advice}."))
        if pixels.shape[1:] != size:
            pixels = functional.interpolate(pixels[None], size, mode="bilinear", antialias=True)[0]
        return pixels.clamp(0, 1)

    def _score_fold(
        self, scorer: Scorer, fold: Fold, guesses: list[Tensor], sent: Sequence[Received]
    ) -> None:
        scorer.add_pictures(fold, guesses, sent)

    def run(self, scenario: Scenario) -> Result:
        scorer = Scorer(self, scenario)
        for fold in self.folds(scenario):
            sent = scenario.intercept(fold.victims)
            guesses = self.guesses(scenario.view(requests_of(fold.public), sent), fold.victims, scenario.seed)
            self._score_fold(scorer, fold, list(map(self._as_pixels, guesses)), sent)
        return scorer.result()
