"""What `redaction=ocr` leaves of text and barcodes, and what it blanks of photographs.

Its thresholds were chosen on COCO train2017 and on seeds below 100. This uses val2017 and later seeds.
"""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from benchmarks.barcodes import ean13, qr_code
from benchmarks.common import Row, coco_root
from benchmarks.pages import KINDS, font, page
from bodhi_exp import load_image, redact
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import Code
from bodhi_exp.redaction.base import painted
from bodhi_exp.redaction.ocr import Ocr

SEEDS = range(100, 106)
# DejaVu Sans, which comes with Matplotlib, has all of these scripts.
NAMES = (
    "Alex Example",
    "0142 8831",
    "Юрий Жданов",
    "Νίκος Παππάς",
    "محمد عبد الله",
    "דוד כהן",
    "ნინო ბერიძე",
)


def blanked(image: Image.Image) -> NDArray[np.bool_]:
    return painted(Ocr().boxes(Picture.of(image), Cache()), image.size[::-1])


def _lettering(rng: np.random.Generator) -> NDArray[np.uint8]:
    text, face = rng.choice(NAMES), font("DejaVuSans", rng.integers(12, 36))
    ink = Image.new("L", (round(face.getlength(text)), round(1.3 * face.size)))
    ImageDraw.Draw(ink).text((0, 0), text, 255, face)
    return np.asarray(ink)


def _barcode(rng: np.random.Generator) -> NDArray[np.uint8]:
    digits = "".join(map(str, rng.integers(10, size=11)))
    modules = qr_code(f"https://example.org/{digits}") if rng.random() < 0.5 else ean13(digits)
    ink = Image.fromarray(np.uint8(255 * np.kron(modules, np.ones((8, 8)))))
    width = rng.uniform(2, 4 if modules.shape[1] < 90 else 2.5) / 8
    return np.asarray(ink.resize((round(width * ink.width), round(width * ink.height)), Image.Resampling.BOX))


def is_left(ink: NDArray[np.uint8], photo: Image.Image, rng: np.random.Generator, *, label: bool) -> bool:
    """Print ink on a photograph, or on a label on it, at any angle. Tell whether over a tenth of it is sent."""
    angle, mark = rng.uniform(0, 360), Image.fromarray(np.pad(ink, 12))
    paper, mark = (
        part.rotate(angle, Image.Resampling.BICUBIC, expand=True)
        for part in (Image.new("L", mark.size, 255), mark)
    )
    corner = [
        int(rng.integers(max(1, room - side))) for room, side in zip(photo.size, mark.size, strict=True)
    ]
    image, placed = photo.copy(), Image.new("L", photo.size)
    placed.paste(mark, corner)
    marked = np.asarray(placed) > 128
    if label:
        image.paste("white" if rng.random() < 0.75 else "navy", corner, paper)
    is_dark = np.asarray(image.convert("L"))[marked].mean() < 128
    image.paste("white" if is_dark else "black", corner, mark)
    image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.7)))
    return bool((~blanked(image))[marked].mean() > 0.1)


def scanned_codes() -> Row:
    """Plant a QR code in each photograph, and give a scanner the very picture that the encoder gets."""
    photos = [Code(style="qr").into(photo, 0) for photo in Coco(root=str(coco_root())).listing()[:200]]

    def scanned(pictures: Iterator[Image.Image]) -> int:
        texts = (cv2.QRCodeDetector().detectAndDecode(np.asarray(picture))[0] for picture in pictures)
        return sum(photo.secret.text in text for photo, text in zip(photos, texts, strict=True))

    plain, left = scanned(photo.load() for photo in photos), scanned(redact(photo.load()) for photo in photos)
    detail = f"{left} of {len(photos)}, and {plain} with no redaction"
    return Row("Planted QR codes that are still scanned", left / len(photos), 0.01, False, detail)


def measure() -> Iterator[Row]:
    for kind in KINDS:
        pages = (page(kind, seed) for seed in SEEDS)
        left = [one.left(blanked(one.image)) for one in pages]
        words = np.concatenate(left)
        detail = f"{words.sum()} of {len(words)} on {len(left)} pages; at worst {max(map(np.mean, left)):.3f}"
        yield Row(f"Words left of a scanned {kind}", words.mean(), 0.01, False, detail)

    photos = [load_image(file) for file in sorted((coco_root() / "val2017").glob("*.jpg"))[:200]]
    shares = [blanked(photo).mean() for photo in photos]
    detail = f"{len(shares)} of val2017; median {np.median(shares):.3f}, most {max(shares):.3f}"
    yield Row("Share blanked of a photograph", np.mean(shares), 0.06, False, detail)

    for work, draw, label, target in [
        ("Lines left, on a label at any angle", _lettering, True, 0.05),
        ("Lines left, straight on a photograph at any angle", _lettering, False, 0.3),
        ("Barcodes and QR codes left, at any angle", _barcode, True, 0.05),
    ]:
        rng = np.random.default_rng(SEEDS[0])
        left = [is_left(draw(rng), photo, rng, label=label) for photo in photos]
        yield Row(work, np.mean(left), target, False, f"{sum(left)} of {len(left)}")
    yield scanned_codes()
