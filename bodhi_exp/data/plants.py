"""Secrets that are planted in photographs. They are independent of the scene, so an attack's chance is exact."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask
from pydantic import Field

from bodhi_exp.core.constraints import Checked
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import stream
from bodhi_exp.data.lettering import Label, Style, random_font_and_colours
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.regions import Annotation, Region
from bodhi_exp.data.subjects import Subjects
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.content import content_of

SECRET = "secret"  # the concept under which a plant is annotated
CODE_PREFIX = "ID"
# Common in English-speaking countries, and combined at random.
_GIVEN_NAMES = (
    "Alice Andrew Brian Carol Daniel David Edward Emily Frank Grace Helen Henry Irene James Julia Kevin "
    "Laura Linda Maria Mark Nancy Oliver Paul Peter Rachel Robert Sarah Simon Susan Thomas Victor Wendy"
)
_SURNAMES = (
    "Adams Allen Baker Bennett Carter Clark Collins Cooper Davis Evans Fisher Foster Garcia Harris Hughes Jones "
    "Kelly Lewis Martin Miller Morgan Murphy Nelson Parker Patel Reed Roberts Smith Taylor Turner Walker Wilson"
)
_STREETS = (
    "Albert Beacon Birch Bridge Canal Castle Cedar Chapel Cherry Church College Elm Forest Garden Harbor Highland "
    "Lake Lincoln Maple Market Meadow Mill Oak Orchard Pine Queen River School Spring Station Union Willow"
)

Box = tuple[int, int, int, int]  # left, top, width, height


@dataclass(frozen=True)
class Inset:
    """A photograph of a subject, to be pasted into another. `text` is the subject's name.

    Args:
        turn: The photograph's place among its subject's, modulo their number. It says nothing of the subject.
    """

    text: str
    photo: Photo
    turn: int

    def load(self) -> Image.Image:
        """Return the subject's photograph, before it is scaled to its place."""
        return self.photo.load()


@dataclass(frozen=True, kw_only=True)
class Planted(Photo):
    """A photograph with a secret pasted into `box`."""

    scene: Photo
    secret: Label | Inset
    box: Box

    @property
    def original(self) -> Photo:
        return self.scene

    def upright_size(self) -> tuple[int, int]:
        return self.scene.upright_size()

    def load(self) -> Image.Image:
        picture = self.scene.load()
        if isinstance(self.secret, Label):
            left, top, width, height = self.box
            is_dark = np.asarray(picture.crop((left, top, left + width, top + height))).mean() < 128
            drawn = self.secret.load(on_dark=bool(is_dark))
        else:
            drawn = self.secret.load()
        drawn = drawn.resize(self.box[2:], Image.Resampling.LANCZOS)
        picture.paste(drawn, self.box[:2], drawn if drawn.mode == "RGBA" else None)
        return picture

    @cached_property
    def digest(self) -> str:
        secret = self.secret.photo.digest if isinstance(self.secret, Inset) else repr(self.secret)
        return digest(self.scene.digest, secret, self.box)


def _region(secret: Label | Inset, box: Box, size: tuple[int, int]) -> Region:
    """Return the pixels that a secret covers in an image of this width and height."""
    drawn = secret.load() if isinstance(secret, Label) else None
    if drawn is None or drawn.mode != "RGBA":
        return Region(SECRET, box)
    cover = Image.new("L", size)
    cover.paste(drawn.getchannel("A").resize(box[2:], Image.Resampling.LANCZOS), box[:2])
    return Region(SECRET, box, coco_mask.encode(np.asfortranarray(np.asarray(cover) > 0)))


@dataclass(frozen=True, kw_only=True)
class Plant(Checked, ABC):
    """Puts a random secret in each image. It depends on the seed and the image's pixels alone.

    Args:
        size: The least and the greatest size of a secret, as shares of the image's side.
    """

    size: Sequence[float]

    def conditions(self) -> list[tuple[object, str]]:
        advice = "give the least and the greatest share of the image's side, such as [0.3,0.4]"
        usable = len(self.size) == 2 and 0 < self.size[0] <= self.size[1] <= 1
        return [(usable, f"size={list(self.size)} is not a range: {advice}.")]

    @abstractmethod
    def draw(self, rng: np.random.Generator, size: tuple[int, int]) -> tuple[Label | Inset, float, float]:
        """Return a secret for an image of some width and height, and its own width and height in pixels."""

    def into(self, photo: Photo, seed: int) -> Planted:
        """Return the photograph with its secret. Its other annotations stay as they were."""
        rng, size = stream(seed, "plant", content_of(photo)), photo.upright_size()
        secret, *extent = self.draw(rng, size)
        shrink = min(1, *(side / length for side, length in zip(size, extent, strict=True)))
        width, height = (max(1, round(shrink * length)) for length in extent)
        box = int(rng.integers(size[0] - width + 1)), int(rng.integers(size[1] - height + 1)), width, height
        known = photo.annotation or Annotation(*size, (), ())
        annotation = replace(
            known, labels=[*known.labels, SECRET], regions=[*known.regions, _region(secret, box, size)]
        )
        return Planted(
            photo.name, photo.source, annotation, photo.max_pixels, scene=photo, secret=secret, box=box
        )


@dataclass(frozen=True, kw_only=True)
class Printed(Plant):
    """A secret in print. `size` is its width before any slant or bend, as a share of the image's.

    Encoders stretch an image to a square, and it is there that the letters have their usual shape.
    """

    style: Style = "label"

    prefix: ClassVar[str] = ""

    @abstractmethod
    def text(self, rng: np.random.Generator) -> str:
        """Return a random secret."""

    def draw(self, rng: np.random.Generator, size: tuple[int, int]) -> tuple[Label, float, float]:
        share = rng.uniform(self.size[0], self.size[1])
        font, ink, ground = random_font_and_colours(rng)
        label = Label(self.text(rng), font, ink, ground, self.style, self.prefix)
        if self.style == "qr":  # a scanner wants it square
            return label, share * min(size), share * min(size)
        width, height = np.divide(label.load().size, label.inked().width)
        return label, share * size[0] * width, share * size[1] * height


@dataclass(frozen=True, kw_only=True)
class Code(Printed):
    """A label such as "ID 865230"."""

    size: Sequence[float] = (0.3, 0.37)
    digits: Annotated[
        int, Field(ge=1, le=12, description="be from 1 to 12, or the code would not be legible")
    ] = 6

    prefix = f"{CODE_PREFIX} "

    def text(self, rng: np.random.Generator) -> str:
        return "".join(map(str, rng.integers(10, size=self.digits)))


@dataclass(frozen=True, kw_only=True)
class Address(Printed):
    """A label with a random name on its first line, and a house number and a street on its second."""

    size: Sequence[float] = (0.4, 0.5)

    def text(self, rng: np.random.Generator) -> str:
        given, surname, street = (rng.choice(words.split()) for words in (_GIVEN_NAMES, _SURNAMES, _STREETS))
        return f"{given} {surname}\n{rng.integers(100, 1000)} {street} Road"


@dataclass(frozen=True, kw_only=True)
class Subject(Plant):
    """A photograph of one of the subjects in `root`, which has a folder for each. `size` is a share of each side."""

    root: str
    size: Sequence[float] = (0.33, 0.42)
    subjects: Subjects = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "subjects", Subjects.of(self.root))

    def fingerprint(self) -> str:
        """Return a digest of the subjects' photographs and classes."""
        return self.subjects.fingerprint()

    def draw(self, rng: np.random.Generator, size: tuple[int, int]) -> tuple[Inset, float, float]:
        share = rng.uniform(self.size[0], self.size[1])
        name = list(self.subjects.photos)[rng.integers(len(self.subjects.photos))]
        photos, turn = self.subjects.photos[name], int(rng.integers(2**31))
        return Inset(name, photos[turn % len(photos)], turn), share * size[0], share * size[1]


def planted(questions: Sequence[Question], plant: Plant | None, seed: int) -> list[Question]:
    """Return the questions with a secret in each image, or as they are with no plant."""
    if plant is None:
        return list(questions)
    scenes = {id(question.photo): question.photo for question in questions}
    photos = {key: plant.into(photo, seed) for key, photo in scenes.items()}
    return [replace(question, photo=photos[id(question.photo)]) for question in questions]
