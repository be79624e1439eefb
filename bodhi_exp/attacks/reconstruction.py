"""Scoring reconstructions, beside the mean of the attacker's public images."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import Tensor

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.decoder import Decoder
from bodhi_exp.attacks.received import Received
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scores import Score, paired_mean
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.core.geometry import coverage, render, to_pixels
from bodhi_exp.data.vqa.base import Question

_MARGIN_DB = 0.5
_BEST_DB = 100.0  # an exact copy would score infinity
_PICTURES = 8


@dataclass(frozen=True, kw_only=True)
class Reconstruction(Attack):
    """Images are stretched to `side` x `side` pixels, and scored at that size."""

    side: int = 224

    def __post_init__(self) -> None:
        require(*self.conditions())

    def conditions(self) -> list[tuple[object, str]]:
        return [at_least("attack.side", self.side, 8)]

    def pixels(self, questions: Sequence[Question]) -> Tensor:
        """Return the images from 0 to 1, shape (n, 3, side, side)."""
        return torch.stack([render(q.photo.load(), (self.side, self.side)) for q in questions]) / 255

    def after_restoring(self, scenario: Scenario) -> Score:
        scorer = Scorer(self, scenario)
        for public, victims in scenario.splits(scenario.images):
            images, (own, sent) = self.pixels(public), scenario.restored(public, victims)
            scorer.add(victims, map(Decoder(own, images), sent), images, sent)
        return scorer.result().main


class Scorer:
    """Collects each victim's PSNR and SSIM: of the image, its sensitive regions, and its dropped cells."""

    def __init__(self, attack: Reconstruction, scenario: Scenario) -> None:
        self._attack, self._scenario = attack, scenario
        self._values: dict[str, list[list[float]]] = defaultdict(list)
        self._pictures: list[list[Image.Image]] = []

    def add(
        self, victims: Sequence[Question], guesses: Iterable[Tensor], public: Tensor, sent: Sequence[Received]
    ) -> None:
        """`public` holds the attacker's images. `sent` tells which cells were dropped, if it has its cells."""
        size, mean_image = (self._attack.side, self._attack.side), public.mean(dim=0)
        for victim, guess, one in zip(victims, guesses, sent, strict=True):
            truth, *tries = (
                x.permute(1, 2, 0).numpy() for x in (self._attack.pixels([victim])[0], guess, mean_image)
            )
            parts = {"": np.ones(size, dtype=bool)}
            if (region := self._scenario.region(victim)) is not None:
                parts["_region"] = (coverage(region, size) >= 0.5).reshape(size).numpy()
            if one.cells is not None:
                parts["_dropped"] = to_pixels(one.mask == 0, one.grid, size)
            likeness = [
                structural_similarity(truth, x, data_range=1, channel_axis=2, full=True) for x in tries
            ]
            for suffix, where in parts.items():
                if where.any():
                    with np.errstate(divide="ignore"):
                        ratios = [
                            peak_signal_noise_ratio(truth[where], x[where], data_range=1) for x in tries
                        ]
                    self._values[f"psnr{suffix}"].append([min(ratio, _BEST_DB) for ratio in ratios])
                    self._values[f"ssim{suffix}"].append(
                        [m[where].mean() if suffix else mean for mean, m in likeness]
                    )
            if len(self._pictures) < _PICTURES:
                self._pictures.append(
                    [Image.fromarray((255 * x).round().astype(np.uint8)) for x in (truth, *tries)]
                )

    def result(self) -> Result:
        scores = [
            paired_mean(
                name,
                np.array(pairs)[:, 0],
                np.array(pairs)[:, 1],
                _MARGIN_DB if name.startswith("psnr") else 0.0,
            )
            for name, pairs in sorted(self._values.items())
        ]
        with_region = len(self._values.get("psnr_region", []))
        return Result(
            scores, len(self._values["psnr"]), {"images_with_region": with_region}, pictures=self._pictures
        )
