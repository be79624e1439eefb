"""What all reconstruction attacks share: their settings, their judge and their public images."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import tee
from typing import Annotated, ClassVar

from torch import Tensor

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.generated import scenes, with_codes
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.decoder import TrainingPair, held_out
from bodhi_exp.attacks.pixels.judge import Judge, judge_for, judge_named
from bodhi_exp.attacks.pixels.pool import pooled, unlike
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.secrets.planted_codes import CODE_LABELS
from bodhi_exp.backbones.encoder import padding_of
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.arrays import stacked
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.constraints import CountOrZero, at_least
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import Colour, render, to_square
from bodhi_exp.core.identity import describe, digest, private_attributes
from bodhi_exp.core.lazy import Lazy
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.charts import standard_chart
from bodhi_exp.data.folder import photos_below
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question

_MOST_IN_FOLD = 256  # victims
_RECOGNISABLE = 0.2  # the lead in likeness from which a scene can be told by eye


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
    ) -> Iterator[TrainingPair]:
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
