"""Drawing a secret's text, in ways that make it easy or hard to detect."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from bodhi_exp.core.extras import missing_extra
from bodhi_exp.core.streams import stream

FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "STIXGeneralBol")
Style = Literal["label", "slanted", "curved", "faint", "textured", "bare", "qr"]

_FONT_SIZE = 96  # at which a label is drawn, before it is scaled to its place
_SLANTS, _ARCS = (15, 60), (60, 150)  # degrees, either way
_FAINT_CONTRASTS = (0.08, 0.2)  # of the usual one
_TEXTURE_LEVELS = 45  # the standard deviation of a textured ground, in grey levels


def font_of(name: str, size: float) -> ImageFont.FreeTypeFont:
    """Return one of `FONTS`. They come with Matplotlib, and so need no download."""
    package = find_spec("matplotlib")
    assert package is not None and package.origin is not None
    return ImageFont.truetype(
        Path(package.origin).parent / "mpl-data" / "fonts" / "ttf" / f"{name}.ttf", size
    )


def random_font_and_colours(rng: np.random.Generator) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """Return one of `FONTS`, a dark ink and a light ground."""
    font = str(rng.choice(FONTS))
    ink, ground = rng.integers([[0], [215]], [[70], [256]], (2, 3)).tolist()
    return font, tuple(ink), tuple(ground)


def _qr_code(text: str) -> Image.Image:
    """Return a QR code's ink, with a margin of four modules."""
    try:
        import cv2
    except ImportError as error:
        raise missing_extra("plant.style=qr", "ocr", error) from None
    modules = np.pad(255 - cv2.QRCodeEncoder.create().encode(text), 2)
    return Image.fromarray(modules.repeat(16, axis=0).repeat(16, axis=1))


def _texture(size: tuple[int, int], colour: tuple[int, ...], rng: np.random.Generator) -> Image.Image:
    """Return a ground whose grain is about as fine as the letters' strokes, like wood, stone or cloth."""
    grain = ndimage.gaussian_filter(rng.standard_normal(size[::-1]), rng.uniform(2, 10, 2))
    shades = _TEXTURE_LEVELS * (grain / grain.std() - 1)
    return Image.fromarray((shades[..., None] + colour).clip(0, 255).astype(np.uint8))


def _bent(label: Image.Image, degrees: float) -> Image.Image:
    """Bend an RGBA picture along an arc, as on a seal or a ribbon. Its middle line keeps its length."""
    radius = label.width / np.radians(degrees)  # negative for an arc that opens upwards
    rows, columns = np.mgrid[-label.width : label.width, -label.width : label.width] + 0.5
    side = np.sign(radius)
    along = radius * np.arctan2(side * columns, side * (radius - rows))
    across = radius - side * np.hypot(columns, radius - rows)
    places = [across + label.height / 2 - 0.5, along + label.width / 2 - 0.5]
    bands = [ndimage.map_coordinates(np.asarray(band), places, order=0) for band in label.split()]
    bent = Image.fromarray(np.stack(bands, axis=-1))
    return bent.crop(bent.getbbox())


@dataclass(frozen=True)
class Label:
    """A secret in print: dark on a light ground, unless its style says otherwise.

    Args:
        text: The secret, which may have several lines.
        prefix: Printed before it.
    """

    text: str
    font: str
    ink: tuple[int, ...]
    ground: tuple[int, ...]
    style: Style = "label"
    prefix: str = ""

    def inked(self) -> Image.Image:
        """Return where the ink lies on the upright label, from 0 to 255."""
        if self.style == "qr":
            return _qr_code(self.prefix + self.text)
        font, lines = font_of(self.font, _FONT_SIZE), (self.prefix + self.text).splitlines()
        width, pitch = round(max(map(font.getlength, lines)) + _FONT_SIZE / 2), round(1.4 * _FONT_SIZE)
        ink = Image.new("L", (width, pitch * len(lines)))
        for number, line in enumerate(lines):
            ImageDraw.Draw(ink).text((width / 2, (number + 0.5) * pitch), line, 255, font, anchor="mm")
        return ink

    def load(self, *, on_dark: bool = False) -> Image.Image:
        """Draw it at full size, in RGBA where the scene shows through. `on_dark` says that the scene is dark there."""
        inked, rng = self.inked(), stream(0, "lettering", self.text, self.font, str(self.ink))
        if self.style == "bare":
            label = Image.new("RGB", inked.size, self.ground if on_dark else self.ink)
            label.putalpha(inked)
            return label
        label = Image.new("RGB", inked.size, self.ground)
        if self.style == "textured":
            label = _texture(inked.size, self.ground, rng)
        if self.style == "faint":
            inked = inked.point((np.arange(256) * rng.uniform(*_FAINT_CONTRASTS)).astype(int).tolist())
        label.paste(self.ink, mask=inked)
        if self.style == "slanted":
            angle = rng.choice([-1, 1]) * rng.uniform(*_SLANTS)
            return label.convert("RGBA").rotate(angle, Image.Resampling.BICUBIC, expand=True)
        if self.style == "curved":
            return _bent(label.convert("RGBA"), rng.choice([-1, 1]) * rng.uniform(*_ARCS))
        return label
