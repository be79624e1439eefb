"""Made-up scans of receipts, letters and forms, with the place of every word's ink."""

import io
import string
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from scipy import ndimage

_FONTS = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
_FACES = ("DejaVuSans", "DejaVuSerif", "STIXGeneral", "STIXGeneralItalic", "cmr10", "cmss10")
_LETTERS = list("eeeettaaooiinnsshrrdlcumwfgypbvk")
KINDS = ("letter", "form", "thermal receipt", "dot-matrix receipt")


@dataclass(frozen=True)
class Page:
    """A picture, and for each of its pixels the number of the word whose ink lies there, or 0."""

    image: Image.Image
    words: NDArray[np.int32]

    def left(self, blanked: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Tell for each word whether over a tenth of its ink lies outside the blanked pixels."""
        ink = np.bincount(self.words.ravel())[1:]
        visible = np.bincount(self.words[~blanked], minlength=len(ink) + 1)[1:]
        return (visible > 0.1 * ink)[ink > 0]


def font(face: str, size: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_FONTS / f"{face}.ttf", size)


class _Sheet:
    def __init__(self, width: int, height: int) -> None:
        self.ink, self.words = Image.new("L", (width, height)), Image.new("I", (width, height))
        self.pen, self.count = ImageDraw.Draw(self.ink), 0

    def write(self, x: float, y: float, text: str, face: ImageFont.FreeTypeFont) -> None:
        numbering = ImageDraw.Draw(self.words)
        numbering.fontmode = "1"
        for word in text.split():
            self.count += 1
            self.pen.text((round(x), round(y)), word, 255, face)
            numbering.text((round(x), round(y)), word, self.count, face)
            x += face.getlength(f"{word} ")


def _words(rng: np.random.Generator, count: int) -> str:
    words = []
    for length in rng.integers(1, 10, count):
        word = "".join(rng.choice(list(string.digits) if rng.random() < 0.15 else _LETTERS, length))
        words.append(word.capitalize() if rng.random() < 0.2 else word)
    return " ".join(words)


def _letter(rng: np.random.Generator) -> _Sheet:
    sheet, face = _Sheet(1240, 1754), font(rng.choice(_FACES), rng.integers(16, 26))
    sheet.write(100, 60, _words(rng, 3), face.font_variant(size=56))
    for y in np.arange(170, 1620, face.size * rng.uniform(1.15, 1.6)):
        line = _words(rng, 30 if rng.random() < 0.85 else rng.integers(1, 5))
        while face.getlength(line) > 1040:
            line = line.rpartition(" ")[0]
        sheet.write(100, y, line, face)
    sheet.write(610, 1690, str(rng.integers(1, 10)), face)
    return sheet


def _form(rng: np.random.Generator) -> _Sheet:
    sheet, face = _Sheet(1240, 1754), font(rng.choice(_FACES), rng.integers(18, 26))
    for y in range(80, 900, 64):
        sheet.write(80, y + 8, _words(rng, 2), face)
        for x in range(420, 420 + 44 * rng.integers(1, 16), 44):
            sheet.pen.rectangle((x, y, x + rng.choice([38, 44]), y + 44), outline=255, width=2)
            sheet.write(x + 12, y + 8, rng.choice(list(string.digits + string.ascii_uppercase)), face)
    for y in range(960, 1660, 40):
        for x in range(80, 1160, 180):
            sheet.pen.rectangle((x, y, x + 180, y + 40), outline=255)
            sheet.write(x + 10, y + 6, _words(rng, 1), face)
    return sheet


def _receipt(rng: np.random.Generator) -> _Sheet:
    sheet, face = _Sheet(640, 1500), font(rng.choice(["DejaVuSansMono", "DejaVuSansMono-Bold"]), 22)
    sheet.write(90, 30, _words(rng, 2).upper(), face.font_variant(size=40))
    for y in range(110, 1440, rng.integers(25, 34)):
        if rng.random() < 0.1:
            sheet.pen.text((30, y), "-" * 43, 255, face)
            continue
        price = f"{rng.exponential(20):.2f}"
        sheet.write(30, y, str(rng.integers(1, 10)), face)
        sheet.write(90, y, _words(rng, rng.integers(1, 4)).upper(), face)
        sheet.write(570 - face.getlength(price), y, f"{price} {rng.choice(list('ABT'))}", face)
    return sheet


def _printed(kind: str, ink: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    """Return how dark each pixel comes out of the printer, from 0 to 1."""
    rows, columns = np.ogrid[: ink.shape[0], : ink.shape[1]]
    if kind == "dot-matrix receipt":
        pins = ndimage.uniform_filter(ink, 2) * ((rows % 3 == 0) & (columns % 2 == 0)) > 0.4
        return (4 * ndimage.gaussian_filter(pins.astype(float), 0.8)).clip(0, 1) * rng.uniform(0.5, 0.9)
    if kind == "thermal receipt":
        fading = ndimage.zoom(rng.uniform(0.12, 0.7, (6, 4)), np.divide(ink.shape, (6, 4)), order=1)
        return ink * fading * (rng.random(ink.shape[1]) > 0.08)  # some of the print head's dots are dead
    return ink * rng.uniform(0.7, 0.95)


def page(kind: str, seed: int) -> Page:
    """Return a page of one of `KINDS`, scanned askew at 75 to 200 dots an inch, with blur, noise and JPEG."""
    rng = np.random.default_rng([KINDS.index(kind), seed])
    sheet = {"letter": _letter, "form": _form}.get(kind, _receipt)(rng)
    shade = np.linspace(*rng.uniform(200, 255, 2), sheet.ink.height)[:, None]
    grey = Image.fromarray(np.uint8(shade * (1 - _printed(kind, np.asarray(sheet.ink) / 255, rng))))

    angle, scale = rng.uniform(-5, 5), rng.uniform(0.5, 1.35)
    grey = grey.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor=int(rng.integers(256)))
    size = round(scale * grey.width), round(scale * grey.height)
    words = sheet.words.rotate(angle, expand=True).resize(size, Image.Resampling.NEAREST)
    grey = grey.resize(size, Image.Resampling.LANCZOS).filter(
        ImageFilter.GaussianBlur(scale * rng.uniform(0.3, 1.2))
    )
    noisy = np.asarray(grey) + rng.normal(0, rng.uniform(1, 6), size[::-1])
    file = io.BytesIO()
    Image.fromarray(np.uint8(noisy.clip(0, 255))).save(file, "JPEG", quality=int(rng.integers(30, 90)))
    return Page(Image.open(file).convert("RGB"), np.asarray(words))
