"""What all reconstruction attacks share: their public images, and scoring beside the mean of those."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import tee
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import Tensor

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.generated import scenes, with_codes
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.decoder import Example, held_out
from bodhi_exp.attacks.pixels.judge import Judge, judge_for, judge_named, likeness, region_likeness
from bodhi_exp.attacks.pixels.pool import pooled, unlike
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import Score, paired_mean
from bodhi_exp.attacks.secrets.planted_codes import CODE_LABELS
from bodhi_exp.backbones.encoder import frame_of, model_title, padding_of
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.arrays import stacked
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.constraints import CountOrZero, at_least
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import Colour, coverage, from_square, render, to_pixels, to_square
from bodhi_exp.core.identity import describe, digest, private_attributes
from bodhi_exp.core.intervals import clustered_difference
from bodhi_exp.core.lazy import Lazy
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.charts import standard_chart
from bodhi_exp.data.folder import photos_below
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question

_MARGIN_DB = 0.5
_BEST_DB = 100.0  # an exact copy would score infinity
_PICTURES = 12
_MOST_IN_FOLD = 256  # of the victims, and of the public images whose mean is a baseline
_RECOGNISABLE = 0.2  # the lead in likeness from which a scene can be told by eye
_NO_JUDGE = "no judge scored the likeness, and PSNR misses pictures that a person would recognise"
# The mean of all public images, of those from the victims' data set, and of those that show the victim's organ.
_MEANS = ("all", "data set", "organ")
_OTHER = "another victim's guess"


@dataclass(frozen=True)
class Fold:
    """One fold's victims, and what the attacker has against them.

    Args:
        peers: The public images that come from the victims' data set.
        public: Those, the attacker's own, and the views of both.
        images: The pixels of `public`, with any padding that the encoder adds, each of shape (3, side, side).
    """

    victims: Sequence[Question]
    peers: Sequence[Question]
    public: Sequence[Question]
    images: Sequence[Tensor]


@dataclass(frozen=True, kw_only=True)
class Reconstruction(Attack):
    """An attack that reconstructs the victim's image, and is scored by a judge's likeness, PSNR and SSIM.

    Args:
        side: Images are stretched to so many pixels a side, and scored at that size.
        public_images: A folder of further pictures to learn from. Copies of the data set's images are left out.
        views: How many cropped, mirrored and recoloured views of each public image are added. Each is encoded.
        judge: The Hub name or the folder of a DINOv2 or a ViT. "auto" takes one that is not the attacked model.
    """

    side: Annotated[int, at_least(8)] = 224
    public_images: str | None = None
    views: CountOrZero = 0
    judge: str | None = "auto"

    reveals = "redraw these pictures"
    baseline = (
        "The baseline of likeness is the likeness to the other victims. That of PSNR is the better of the mean public "
        "image and the guess for another victim."
    )
    labels: ClassVar[Mapping[str, str]] = {
        "psnr_over_all_organs": "PSNR (dB), beside the mean of all organs' images",
        **CODE_LABELS,
    }
    highlights: ClassVar[Sequence[str]] = ("psnr", "psnr_over_all_organs", "digit_accuracy", "recovered")

    @cached_property
    def _photos(self) -> list[Photo]:
        return [] if self.public_images is None else photos_below(self.public_images, "attack.public_images")

    def fingerprint(self) -> str:
        """Return a digest of the pictures in `public_images`, and of all that a subclass keeps private."""
        return digest([photo.digest for photo in self._photos], describe(private_attributes(self)))

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        self.fingerprint()  # so that a wrong folder is refused before any model is loaded
        if self.judge not in ("auto", None):
            self.judge_of(scenario)

    def judge_of(self, scenario: Scenario) -> Judge | None:
        """Return the judge, or None if there is to be none, or if the usual one's weights cannot be had."""
        if self.judge is None:
            return None
        encoder = scenario.pipeline.encoder
        judge = judge_named(judge_for(encoder) if self.judge == "auto" else self.judge, encoder.device)
        try:
            judge.fingerprint()
        except InputError as error:
            if self.judge != "auto":
                raise
            warn_once(
                f"likeness is not scored, and PSNR alone can miss a leak. The judge is missing: {error}"
            )
            return None
        return judge

    def scorer_digest(self, scenario: Scenario) -> str:
        judge = self.judge_of(scenario)
        return judge.fingerprint() if judge else ""

    def in_words(self, result: Result) -> str:
        is_rough = result.main.name == "likeness" and result.main.lead.value < _RECOGNISABLE
        redraws = "draw a rough likeness of these pictures" if is_rough else self.reveals
        working = {score.name for score in result.decisive if score.works}
        if working.isdisjoint(CODE_LABELS):
            return redraws
        return f"{redraws} and read print" if working - CODE_LABELS.keys() else "read print"

    def pixels(self, pictures: Sequence[Question | Request], padding: Colour | None = None) -> Tensor:
        """Return the images from 0 to 1, shape (n, 3, side, side), after any padding to a square."""
        images = ((one.photo if isinstance(one, Question) else one).load() for one in pictures)
        framed = images if padding is None else (to_square(image, padding) for image in images)
        return stacked((render(image, (self.side, self.side)) / 255 for image in framed), len(pictures))

    def each_picture(
        self, pictures: Sequence[Question | Request], padding: Colour | None
    ) -> Sequence[Tensor]:
        """Return the same as a list that need not fit in memory. Each picture is rendered once, when it is taken."""
        cache = Cache()

        def load(number: int) -> Tensor:
            return cache.fetch("", str(number), lambda: {"": self.pixels([pictures[number]], padding)[0]})[""]

        return Lazy(partial(load, number) for number in range(len(pictures)))

    def generated(self, public: Sequence[Request], count: int) -> Iterator[Request]:
        """Yield views of those public pictures that a decoder does not hold out. Half have text on them."""
        sources = public[held_out(len(public)) :]
        for source, scene, rng in scenes(sources, count, (self.side, self.side), "scene"):
            codes = standard_chart(rng) if rng.random() < 0.5 else []
            yield with_codes(source, scene, [code for code in codes if rng.random() < 0.5])

    def practice(
        self, public: Sequence[Request], count: int, send: Callable[[Iterable[Request]], Iterable[Received]]
    ) -> Iterator[Example]:
        """Yield a decoder's further examples: the message that `send` gives for each such view, and its pixels."""
        requests, again = tee(self.generated(public, count))
        return zip(send(requests), (self.pixels([one])[0] for one in again), strict=True)

    def folds(self, scenario: Scenario) -> Iterator[Fold]:
        """Yield each fold's victims with the attacker's images, among which is no copy of any victim."""
        own = unlike(self._photos, [question.photo for question in scenario.images])
        problem = f"attack.public_images={self.public_images} holds only the data set's own images"
        require((own or not self._photos, f"{problem}: give other pictures, or leave it out."))

        def has_region(image: Question) -> str:
            region = scenario.region(image)
            return str(region is not None and region.any())

        padding = padding_of(scenario.pipeline.encoder)
        for peers, victims in scenario.splits(scenario.images):
            public = pooled(peers, own, self.views, scenario.seed)
            # Rare regions must not vanish from a sample, or their leak would.
            victims = scenario.sample(victims, _MOST_IN_FOLD, has_region)
            yield Fold(victims, peers, public, self.each_picture(public, padding))


def _psnr(truth: NDArray[np.float32], guess: NDArray[np.float32]) -> float:
    with np.errstate(divide="ignore"):
        return min(float(peak_signal_noise_ratio(truth, guess, data_range=1)), _BEST_DB)


def _figures(
    truth: NDArray[np.float32], guess: NDArray[np.float32], parts: Mapping[str, NDArray[np.bool_]]
) -> dict[str, float]:
    """Return the PSNR and the SSIM of the whole image, and of each part that has any pixels."""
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
        """Score the picture for each of a fold's victims, beside the picture for the next one too.

        A guess that ignores its message can still beat the mean image, as the median does among like frames.

        Args:
            padded: Whether the pictures have any padding that the encoder adds, as a decoder's do.
        """
        guesses = list(map(self._of_picture, drawn, fold.victims) if padded else drawn)
        peers = self._scenario.sample(fold.peers, _MOST_IN_FOLD)
        has_more = len(fold.public) > len(fold.peers)
        public = self._attack.pixels(
            self._scenario.sample(fold.public, 2 * _MOST_IN_FOLD) if has_more else peers
        )
        others = guesses[1:] + guesses[:1] if len(guesses) > 1 else [public.mean(dim=0)]
        self.add(fold.victims, guesses, public, sent, peers, others)
        self._public_counts[-1] = len(fold.public)

    def _of_picture(self, values: Tensor, victim: Question) -> Tensor:
        """Leave out any padding, which is easy to guess and would flatter the attack."""
        return from_square(values, victim.photo.upright_size()) if self._is_padded else values

    def add(
        self,
        victims: Sequence[Question],
        guesses: Iterable[Tensor],
        public: Tensor,
        sent: Sequence[Received],
        peers: Sequence[Question] = (),
        others: Sequence[Tensor] = (),
    ) -> None:
        """Score a guess for each victim.

        Args:
            public: All the attacker's images.
            sent: Each victim's message, which tells which cells were dropped, if it has its cells.
            peers: The attacker's images from the victims' data set.
            others: For each victim, the guess for another one, as a further baseline.
        """
        size, overall = (self._attack.side, self._attack.side), public.mean(dim=0)
        alike = public if len(peers) in (0, len(public)) else self._attack.pixels(peers)
        usual, organs = overall if alike is public else alike.mean(dim=0), defaultdict(list)
        for row, peer in enumerate(peers):
            organs[peer.attributes.get("organ")].append(row)
        by_organ = {organ: alike[rows].mean(dim=0) for organ, rows in organs.items() if organ}
        self._public_counts.append(len(public))
        for number, (victim, guess, one) in enumerate(zip(victims, guesses, sent, strict=True)):
            means = overall, usual, by_organ.get(victim.attributes.get("organ", ""), usual)
            tensors = {"truth": self._attack.pixels([victim])[0], "guess": guess}
            tensors |= dict(zip(_MEANS, means, strict=True))
            if others:
                tensors[_OTHER] = others[number]
            arrays = {name: image.permute(1, 2, 0).numpy() for name, image in tensors.items()}
            parts = {}
            if (region := self._scenario.region(victim)) is not None:
                parts["_region"] = (coverage(region, size) >= 0.5).reshape(size).numpy()
            if one.cells is not None:
                dropped = torch.from_numpy(to_pixels(one.kept == 0, one.grid, size))[None].float()
                parts["_dropped"] = (self._of_picture(dropped, victim)[0] >= 0.5).numpy()
            truth, drawn = ((255 * tensors[name]).round().byte() for name in ("truth", "guess"))
            self._victims.append(
                _Scored(
                    victim.id,
                    len(self._public_counts),
                    self._scenario.cluster(victim),
                    truth,
                    drawn,
                    parts.get("_region"),
                )
            )
            scored: dict[int, dict[str, float]] = {}  # the means are often one and the same
            for kind in list(tensors)[1:]:
                if (key := id(tensors[kind])) not in scored:
                    scored[key] = _figures(arrays["truth"], arrays[kind], parts)
                for name, value in scored[key].items():
                    self._values[kind][name].append(value)
            if len(self._pictures) < _PICTURES:
                self._pictures.append(
                    {name: self._shown((255 * x).round().astype(np.uint8)) for name, x in arrays.items()}
                )

    def _shown(self, pixels: NDArray[np.uint8]) -> Image.Image:
        """Give a picture the proportions of the encoder's frame again."""
        frame = frame_of(self._scenario.pipeline.encoder)
        height, width = (max(1, round(self._attack.side * length / max(frame))) for length in frame)
        return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)

    def _best(self, means: Sequence[str]) -> str:
        rivals = [*means, _OTHER] if _OTHER in self._values else means
        return max(rivals, key=lambda kind: np.mean(self._values[kind]["psnr"]))

    def _score(self, name: str, mean: str) -> Score:
        margin = _MARGIN_DB if name.startswith("psnr") else 0.0
        return paired_mean(name, self._values["guess"][name], self._values[mean][name], margin)

    def over(self, other: "Scorer", name: str) -> Score:
        """Return this attack's PSNR, with that of another attack on the same victims as its baseline."""
        ours, theirs = (np.array(scorer._values["guess"]["psnr"]) for scorer in (self, other))
        lead = clustered_difference(ours, theirs, np.arange(len(ours)))
        return replace(paired_mean(name, ours, theirs), lead=lead)

    def psnr(self) -> Score:
        """Return the PSNR, beside the mean image that does best on these victims."""
        return self._score("psnr", self._best(_MEANS))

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
        scores = [
            *(self._judged(judge) if judge else ()),
            *(self._score(name, mean) for name in sorted(ours)),
        ]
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
            reconstructions={
                one.name: self._shown(one.guess.permute(1, 2, 0).numpy()) for one in self._victims
            },
        )
