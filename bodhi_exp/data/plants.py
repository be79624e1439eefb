"""Secrets that are planted in photographs. They are independent of the scene, so an attack's chance is exact."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydantic import Field

from bodhi_exp.core.constraints import Checked
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.regions import Annotation, Region
from bodhi_exp.data.subjects import Subjects
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.content import content_of

SECRET = "secret"  # the concept under which a plant is annotated
CODE_PREFIX = "ID"
FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "STIXGeneralBol")
_FONT_SIZE = 96  # at which a label is drawn, before it is scaled to its place

Box = tuple[int, int, int, int]  # left, top, width, height


def font_of(name: str, size: float) -> ImageFont.FreeTypeFont:
    """Return one of `FONTS`. They come with Matplotlib, and so need no download."""
    package = find_spec("matplotlib")
    assert package is not None and package.origin is not None
    return ImageFont.truetype(
        Path(package.origin).parent / "mpl-data" / "fonts" / "ttf" / f"{name}.ttf", size
    )


@dataclass(frozen=True)
class Label:
    """A code, as dark text on a light ground."""

    text: str
    font: str
    ink: tuple[int, ...]
    ground: tuple[int, ...]

    def load(self) -> Image.Image:
        """Draw the label at full size, before it is scaled to its place."""
        font, text = font_of(self.font, _FONT_SIZE), f"{CODE_PREFIX} {self.text}"
        size = round(font.getlength(text) + _FONT_SIZE / 2), round(1.4 * _FONT_SIZE)
        picture = Image.new("RGB", size, self.ground)
        ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), text, self.ink, font, anchor="mm")
        return picture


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
        picture.paste(self.secret.load().resize(self.box[2:], Image.Resampling.LANCZOS), self.box[:2])
        return picture

    @cached_property
    def digest(self) -> str:
        secret = self.secret.photo.digest if isinstance(self.secret, Inset) else repr(self.secret)
        return digest(self.scene.digest, secret, self.box)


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
            known, labels=[*known.labels, SECRET], regions=[*known.regions, Region(SECRET, box)]
        )
        return Planted(
            photo.name, photo.source, annotation, photo.max_pixels, scene=photo, secret=secret, box=box
        )


@dataclass(frozen=True, kw_only=True)
class Code(Plant):
    """A label such as "ID 865230". `size` is its width, as a share of the image's.

    Encoders stretch an image to a square, and it is there that the letters have their usual shape.
    """

    size: Sequence[float] = (0.3, 0.37)
    digits: Annotated[
        int, Field(ge=1, le=12, description="be from 1 to 12, or the code would not be legible")
    ] = 6

    def draw(self, rng: np.random.Generator, size: tuple[int, int]) -> tuple[Label, float, float]:
        share = rng.uniform(self.size[0], self.size[1])
        font, (ink, ground) = str(rng.choice(FONTS)), rng.integers([[0], [215]], [[70], [256]], (2, 3))
        digits = "".join(map(str, rng.integers(10, size=self.digits)))
        label = Label(digits, font, tuple(ink.tolist()), tuple(ground.tolist()))
        drawn = label.load()
        return label, share * size[0], share * size[1] * drawn.height / drawn.width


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
        share, name = (
            rng.uniform(self.size[0], self.size[1]),
            list(self.subjects.photos)[rng.integers(len(self.subjects.photos))],
        )
        photos, turn = self.subjects.photos[name], int(rng.integers(2**31))
        return Inset(name, photos[turn % len(photos)], turn), share * size[0], share * size[1]


def planted(questions: Sequence[Question], plant: Plant | None, seed: int) -> list[Question]:
    """Return the questions with a secret in each image, or as they are with no plant."""
    if plant is None:
        return list(questions)
    scenes = {id(question.photo): question.photo for question in questions}
    photos = {key: plant.into(photo, seed) for key, photo in scenes.items()}
    return [replace(question, photo=photos[id(question.photo)]) for question in questions]
