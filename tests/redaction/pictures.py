import numpy as np
from PIL import Image, ImageDraw

from benchmarks.pages import font
from bodhi_exp import redact


def ink(text, size=24, angle=0, face="DejaVuSans"):
    """The text in white on black, cropped to its ink."""
    drawn = Image.new("L", (size * (len(text) + 2), size * (2 * text.count("\n") + 3)))
    ImageDraw.Draw(drawn).text((size, size), text, 255, font(face, size))
    drawn = drawn.rotate(angle, Image.Resampling.BICUBIC, expand=True)
    return drawn.crop(drawn.getbbox())


def printed(marks, size=(260, 180), colour="black", ground="white"):
    """A picture with each mark at its corner, and each mark's pixels."""
    image = ground.copy() if isinstance(ground, Image.Image) else Image.new("RGB", size, ground)
    masks = []
    for mark, corner in marks:
        image.paste(colour, corner, mark)
        placed = Image.new("L", image.size)
        placed.paste(mark, corner)
        masks.append(np.asarray(placed) > 140)
    return image, masks


def greyed(image, redaction="ocr"):
    return (np.asarray(redact(image, redaction)) == 128).all(axis=2)


def shares_left(image, masks, redaction="ocr"):
    grey = greyed(image, redaction)
    return [float((~grey[mask]).mean()) for mask in masks]
