"""Attacks that draw the victim's picture again."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from bodhi_exp.attacks.base import GuessingAttack, Result
from bodhi_exp.attacks.pixels.reconstruction import Reconstruction
from bodhi_exp.attacks.pixels.scorer import Scorer
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.attacks.view import AttackerLog
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import render, resized

_MOST = 8.0  # a decoder may overshoot 1, but values beyond this are on another scale


@dataclass(frozen=True, kw_only=True)
class PixelAttack(Reconstruction, GuessingAttack):
    """Each guess is a picture of any size: a PIL image, or floats from 0 to 1 of shape (3, rows, columns)."""

    draws_padding: ClassVar[bool] = False  # whether a guess includes what the encoder adds to make a square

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
        return resized(pixels[None], size)[0].clamp(0, 1)

    def run(self, scenario: Scenario) -> Result:
        scorer, log = Scorer(self, scenario), AttackerLog()
        for fold in self.folds(scenario):
            sent = scenario.intercept(fold.victims)
            view = replace(scenario.view(requests_of(fold.public), sent), log=log)
            guesses = self.guesses(view, fold.victims, scenario.seed)
            scorer.add_fold(fold, map(self._as_pixels, guesses), sent, padded=self.draws_padding)
        return replace(scorer.result(), log=log)
