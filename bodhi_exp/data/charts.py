"""Eye charts: codes of several heights, printed on a picture. They are independent of it, so chance is exact."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.identity import digest
from bodhi_exp.core.rows import SQUARE
from bodhi_exp.data.lettering import font_of, random_font_and_colours
from bodhi_exp.data.photos import Photo

HEIGHTS = (8 / 224, 12 / 224, 18 / 224, 26 / 224)  # of the digits' ink, as shares of the shorter side
DIGITS = 6
_MARGIN = 0.25  # of the ground around the digits, in their heights
_GROUND_HEIGHT = 1 + 2 * _MARGIN  # likewise
_GLYPH_HEIGHT = 64  # pixels, at which a digit is drawn before it is scaled to its place
_CROWDED_SHARES = (0.3, 0.3, 0.25, 0.15)  # small print is the hardest to learn

Stretch = tuple[float, float]


def _stretch(frame: Grid) -> Stretch:
    return min(frame) / frame[0], min(frame) / frame[1]


@dataclass(frozen=True)
class Place:
    """Where a code lies, in shares of the picture's sides. An attacker is told this.

    Args:
        row: Which of `HEIGHTS` it has.
        left, top: The corner of its ground.
        advance: The width of each digit.
        stretch: The picture's shorter side, as a share of its height and of its width.
    """

    row: int
    left: float
    top: float
    advance: float
    stretch: Stretch = (1.0, 1.0)

    @property
    def height(self) -> float:
        """The digits' height."""
        return HEIGHTS[self.row] * self.stretch[0]

    @property
    def span(self) -> float:
        """The same length, laid across the picture."""
        return HEIGHTS[self.row] * self.stretch[1]

    @property
    def box(self) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of its ground."""
        right = self.left + DIGITS * self.advance + 2 * _MARGIN * self.span
        return self.left, self.top, right, self.top + self.height + 2 * _MARGIN * self.height

    def box_in_pixels(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return `box` in a picture of this size."""
        left, top, right, bottom = self.box
        return round(left * width), round(top * height), round(right * width), round(bottom * height)

    def centres(self) -> NDArray[np.float64]:
        """Return the middle of each digit as x and y, shape (digits, 2)."""
        across = self.left + _MARGIN * self.span + (np.arange(DIGITS) + 0.5) * self.advance
        return np.stack([across, np.full(DIGITS, self.top + (_MARGIN + 0.5) * self.height)], axis=1)


@dataclass(frozen=True)
class PrintedCode:
    """A code, as dark digits on a light ground."""

    text: str
    place: Place
    font: str
    ink: tuple[int, ...]
    ground: tuple[int, ...]


@lru_cache
def _glyphs(font: str) -> list[Image.Image]:
    """Return the ink of each digit of a font, with the margin above and below it."""
    _, top, _, bottom = font_of(font, 1000).getbbox("0")
    face = font_of(font, 1000 * _GLYPH_HEIGHT / (bottom - top))
    size = round(face.getlength("0")), round(_GROUND_HEIGHT * _GLYPH_HEIGHT)
    glyphs = [Image.new("L", size) for _ in range(10)]
    for digit, glyph in enumerate(glyphs):
        ImageDraw.Draw(glyph).text((size[0] / 2, (1 + _MARGIN) * _GLYPH_HEIGHT), str(digit), 255, face, "ms")
    return glyphs


def _code(
    rng: np.random.Generator, row: int, top: float, lefts: tuple[float, float], stretch: Stretch
) -> PrintedCode:
    """Return a random code, whose left edge lies in a range, as far as it then fits the picture."""
    font, ink, ground = random_font_and_colours(rng)
    advance = HEIGHTS[row] * stretch[1] * _glyphs(font)[0].width / _GLYPH_HEIGHT
    room = 1 - Place(row, 0, 0, advance, stretch).box[2]
    place = Place(row, rng.uniform(lefts[0], max(lefts[0], min(lefts[1], room))), top, advance, stretch)
    text = "".join(map(str, rng.integers(10, size=DIGITS)))
    return PrintedCode(text, place, font, ink, ground)


def standard_chart(rng: np.random.Generator, frame: Grid = SQUARE) -> list[PrintedCode]:
    """Return one code of each height, from the smallest, in random places that do not overlap."""
    rows, stretch = rng.permutation(len(HEIGHTS)), _stretch(frame)
    extents = np.array(HEIGHTS)[rows] * stretch[0] * _GROUND_HEIGHT
    tops = np.sort(rng.uniform(0, 1 - extents.sum(), len(rows))) + extents.cumsum() - extents
    codes = [_code(rng, int(row), float(top), (0, 1), stretch) for row, top in zip(rows, tops, strict=True)]
    return sorted(codes, key=lambda code: code.place.row)


def crowded_chart(rng: np.random.Generator, frame: Grid = SQUARE) -> Iterator[PrintedCode]:
    """Yield codes all over a picture, so that an attacker learns more from each one that it encodes."""
    top, stretch = rng.uniform(0, 0.04), _stretch(frame)
    while True:
        row, left = int(rng.choice(len(HEIGHTS), p=_CROWDED_SHARES)), 0.0
        extent = HEIGHTS[row] * stretch[0] * _GROUND_HEIGHT + 0.02
        if top + extent > 1:
            return
        while True:
            code = _code(rng, row, top + rng.uniform(0, 0.02), (left, left + 0.08), stretch)
            if code.place.box[2] > 1:
                break
            yield code
            left = code.place.box[2] + 0.01
        top += extent


def printed(scene: Image.Image, codes: Sequence[PrintedCode]) -> Image.Image:
    """Return a copy of an RGB picture with the codes on it."""
    picture = scene.copy()
    for code in codes:
        glyphs, margin = _glyphs(code.font), round(_MARGIN * _GLYPH_HEIGHT)
        ink = Image.new("L", (DIGITS * glyphs[0].width + 2 * margin, glyphs[0].height))
        for number, digit in enumerate(code.text):
            ink.paste(glyphs[int(digit)], (margin + number * glyphs[0].width, 0))
        left, top, right, bottom = code.place.box_in_pixels(*scene.size)
        size = max(1, right - left), max(1, bottom - top)
        box = left, top, left + size[0], top + size[1]
        picture.paste(code.ground, box)
        picture.paste(code.ink, box, ink.resize(size, Image.Resampling.BICUBIC))
    return picture


def covered(codes: Sequence[PrintedCode], size: tuple[int, int]) -> NDArray[np.bool_]:
    """Return the pixels that lie under the codes' grounds, in a picture of this width and height."""
    mask = np.zeros(size[::-1], dtype=bool)
    for code in codes:
        left, top, right, bottom = code.place.box_in_pixels(*size)
        mask[top:bottom, left:right] = True
    return mask


@dataclass(frozen=True, kw_only=True)
class Charted(Photo):
    """A photograph with codes printed on it. Its annotations stay as they were."""

    scene: Photo
    codes: Sequence[PrintedCode]

    @classmethod
    def on(cls, scene: Photo, codes: Sequence[PrintedCode]) -> "Charted":
        """Return the photograph with the codes, under a name of its own."""
        name = f"{scene.name} {digest(repr(codes))}"
        return cls(name, scene.source, scene.annotation, scene.max_pixels, scene=scene, codes=codes)

    @property
    def original(self) -> Photo:
        return self.scene.original

    def upright_size(self) -> tuple[int, int]:
        return self.scene.upright_size()

    def load(self) -> Image.Image:
        return printed(self.scene.load(), self.codes)

    @cached_property
    def digest(self) -> str:
        return digest(self.scene.digest, repr(self.codes))
