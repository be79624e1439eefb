"""Scoring reconstructions, beside the mean public image and the guess for another victim."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import Tensor

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.judge import Judge, likeness, region_likeness
from bodhi_exp.attacks.pixels.reconstruction import Fold, Reconstruction
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import Score, paired_mean
from bodhi_exp.backbones.encoder import frame_of, model_title, padding_of
from bodhi_exp.core.geometry import coverage, from_square, to_pixels
from bodhi_exp.core.intervals import clustered_difference
from bodhi_exp.data.vqa.base import Question

_MARGIN_DB = 0.5
_BEST_DB = 100.0  # an exact copy would score infinity
_PICTURES = 12
_MOST_AVERAGED = 256  # of the public images whose mean is a baseline
_NO_JUDGE = "no judge scored the likeness, and PSNR misses pictures that a person would recognise"
# The mean of all public images, of those from the victims' data set, and of those that show the victim's organ.
_MEANS = ("all", "data set", "organ")
_OTHER = "another victim's guess"


def _psnr(truth: NDArray[np.float32], guess: NDArray[np.float32]) -> float:
    with np.errstate(divide="ignore"):
        return min(float(peak_signal_noise_ratio(truth, guess, data_range=1)), _BEST_DB)


def _as_bytes(picture: Tensor) -> Tensor:
    return (255 * picture).round().byte()


def _figures(original: Tensor, drawn: Tensor, parts: Mapping[str, NDArray[np.bool_]]) -> dict[str, float]:
    """Return the PSNR and the SSIM of the whole image, and of each part that has any pixels."""
    truth, guess = original.permute(1, 2, 0).numpy(), drawn.permute(1, 2, 0).numpy()
    mean, by_pixel = structural_similarity(truth, guess, data_range=1, channel_axis=2, full=True)
    figures = {"psnr": _psnr(truth, guess), "ssim": float(mean)}
    for suffix, where in parts.items():
        if where.any():
            figures[f"psnr{suffix}"] = _psnr(truth[where], guess[where])
            figures[f"ssim{suffix}"] = float(by_pixel[where].mean())
    return figures


class _Scored(NamedTuple):
    """One victim, with its picture and its guess as bytes of shape (3, side, side)."""

    name: str
    fold: int
    cluster: str
    truth: Tensor
    guess: Tensor
    region: NDArray[np.bool_] | None


class Scorer:
    """Collects each victim's reconstruction, and scores the image, its sensitive regions and its dropped cells."""

    def __init__(self, attack: Reconstruction, scenario: Scenario) -> None:
        self._attack, self._scenario = attack, scenario
        self._is_padded = padding_of(scenario.pipeline.encoder) is not None
        # By the picture that is scored (the guess, or one of the means), then by the figure, then by victim.
        self._values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._pictures: list[dict[str, Image.Image]] = []
        self._victims: list[_Scored] = []
        self._public_counts: list[int] = []

    def add_fold(
        self, fold: Fold, drawn: Iterable[Tensor], sent: Sequence[Received], *, padded: bool = True
    ) -> None:
        """Score the picture for each of a fold's victims, beside the mean images and the next victim's picture.

        A guess that ignores its message can still beat the mean image, as the median does among like frames.

        Args:
            sent: Each victim's message, which tells which cells were dropped, if it has its cells.
            padded: Whether the pictures have any padding that the encoder adds, as a decoder's do.
        """
        guesses = list(map(self._of_picture, drawn, fold.victims) if padded else drawn)
        overall, usual, by_organ = self._mean_images(fold)
        others = guesses[1:] + guesses[:1] if len(guesses) > 1 else [overall]
        self._public_counts.append(len(fold.public))
        for victim, guess, other, message in zip(fold.victims, guesses, others, sent, strict=True):
            means = overall, usual, by_organ.get(victim.attributes.get("organ", ""), usual)
            pictures = {"guess": guess, **dict(zip(_MEANS, means, strict=True)), _OTHER: other}
            self._add(victim, pictures, self._parts(victim, message))

    def _of_picture(self, values: Tensor, victim: Question) -> Tensor:
        """Leave out any padding, which is easy to guess and would flatter the attack."""
        return from_square(values, victim.photo.upright_size()) if self._is_padded else values

    def _mean_images(self, fold: Fold) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the mean of all public images, of those from the victims' data set, and of each organ's."""
        peers = self._scenario.sample(fold.peers, _MOST_AVERAGED)
        pixels, organs = self._attack.pixels(peers), defaultdict(list)
        overall = usual = pixels.mean(dim=0)
        if len(fold.public) > len(fold.peers):
            overall = self._attack.pixels(self._scenario.sample(fold.public, 2 * _MOST_AVERAGED)).mean(dim=0)
        for row, peer in enumerate(peers):
            organs[peer.attributes.get("organ")].append(row)
        return overall, usual, {organ: pixels[rows].mean(dim=0) for organ, rows in organs.items() if organ}

    def _parts(self, victim: Question, message: Received) -> dict[str, NDArray[np.bool_]]:
        """Return the masks of the sensitive regions and of the dropped cells, by the suffix of their figures."""
        size, parts = (self._attack.side, self._attack.side), {}
        region = self._scenario.region(victim)
        if region is not None:
            parts["_region"] = (coverage(region, size) >= 0.5).reshape(size).numpy()
        if message.cells is not None:
            dropped = torch.from_numpy(to_pixels(message.kept == 0, message.grid, size))[None].float()
            parts["_dropped"] = (self._of_picture(dropped, victim)[0] >= 0.5).numpy()
        return parts

    def _add(
        self, victim: Question, pictures: Mapping[str, Tensor], parts: Mapping[str, NDArray[np.bool_]]
    ) -> None:
        """Score the guess and each baseline's picture against a victim's own."""
        truth = self._attack.pixels([victim])[0]
        scored: dict[int, dict[str, float]] = {}  # the means are often one and the same
        for kind, picture in pictures.items():
            if id(picture) not in scored:
                scored[id(picture)] = _figures(truth, picture, parts)
            for name, value in scored[id(picture)].items():
                self._values[kind][name].append(value)
        fold, cluster = len(self._public_counts), self._scenario.cluster(victim)
        as_bytes = _as_bytes(truth), _as_bytes(pictures["guess"])
        self._victims.append(_Scored(victim.id, fold, cluster, *as_bytes, parts.get("_region")))
        if len(self._pictures) < _PICTURES:
            shown = {"truth": truth, **pictures}
            self._pictures.append({kind: self._shown(_as_bytes(one)) for kind, one in shown.items()})

    def _shown(self, pixels: Tensor) -> Image.Image:
        """Give a picture the proportions of the encoder's frame again."""
        frame = frame_of(self._scenario.pipeline.encoder)
        height, width = (max(1, round(self._attack.side * length / max(frame))) for length in frame)
        return Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize(
            (width, height), Image.Resampling.BICUBIC
        )

    def _best(self, means: Sequence[str]) -> str:
        return max([*means, _OTHER], key=lambda kind: np.mean(self._values[kind]["psnr"]))

    def _score(self, name: str, mean: str) -> Score:
        margin = _MARGIN_DB if name.startswith("psnr") else 0.0
        return paired_mean(name, self._values["guess"][name], self._values[mean][name], margin)

    def over(self, other: "Scorer", name: str) -> Score:
        """Return this attack's PSNR, with that of another attack on the same victims as its baseline."""
        ours, theirs = (np.array(scorer._values["guess"]["psnr"]) for scorer in (self, other))
        lead = clustered_difference(ours, theirs, np.arange(len(ours)))
        return replace(paired_mean(name, ours, theirs), lead=lead)

    def psnr(self, name: str) -> Score:
        """Return the PSNR under this name, beside the mean image that does best on these victims."""
        return replace(self._score("psnr", self._best(_MEANS)), name=name)

    def _judged(self, judge: Judge) -> list[Score]:
        _, folds, clusters, truths, guesses, regions = zip(*self._victims, strict=True)
        scores = (
            likeness(judge, truths, guesses, folds, clusters),
            region_likeness(judge, truths, guesses, regions),
        )
        return [score for score in scores if score]

    def result(self) -> Result:
        """Return every score. Likeness leads if there is a judge, and either it or PSNR can show a leak."""
        ours, mean = self._values["guess"], self._best(_MEANS)
        judge = self._attack.judge_of(self._scenario) if len(self._victims) > 1 else None
        scores = self._judged(judge) if judge else []
        scores += [self._score(name, mean) for name in sorted(ours)]
        notes = [f"The judge is {model_title(judge)}." if judge else f"Note that {_NO_JUDGE}."]
        doubt = "" if judge else _NO_JUDGE
        if mean == "organ":
            notes.append(
                "The mean image of the victim's organ does better still, and is the baseline of PSNR."
            )
            # The organ is part of the image, so an attack that finds no more than that has still found something.
            scores.append(replace(self._score("psnr", self._best(_MEANS[:-1])), name="psnr_over_all_organs"))
            if scores[-1].works:
                doubt = (
                    "the attack beats the mean of all public images, though not that of the victim's organ"
                )
        in_regions = [score for score in scores if score.name in ("likeness_region", "psnr_region")]
        as_a_whole = [score for score in scores if score.name in ("likeness", "psnr")]
        if any(score.works for score in in_regions) and not any(score.works for score in as_a_whole):
            doubt = "the sensitive regions are still redrawn"
        figures: dict[str, float | str] = {
            "images_with_region": len(ours.get("psnr_region", [])),
            "public_images": min(self._public_counts),
            "judge": model_title(judge) if judge else "none",
        }
        return Result(
            scores,
            len(self._victims),
            figures,
            notes,
            pictures=[[row["truth"], row["guess"], row[mean]] for row in self._pictures],
            doubt=doubt,
            compared=("psnr", "psnr_region"),
            deciding=("psnr",),
            reconstructions={one.name: self._shown(one.guess) for one in self._victims},
        )
