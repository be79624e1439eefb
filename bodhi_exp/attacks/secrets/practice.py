"""Pictures that an attacker makes for itself, by planting secrets of its own in public photographs."""

import io
from collections.abc import Sequence
from itertools import product

import numpy as np
from PIL import Image

from bodhi_exp.core.streams import stream
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.plants import Plant, Planted

_SIDE, _SMALLEST = 448, 0.45


def _view(picture: Image.Image, side: int, rng: np.random.Generator) -> Image.Image:
    extent = rng.uniform(_SMALLEST, 1, 2) * picture.size
    corner = rng.random(2) * (picture.size - extent)
    view = picture.resize((side, side), box=(*corner, *(corner + extent)))
    return view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else view


def _scene(pictures: Sequence[Image.Image], number: int) -> Image.Image:
    """Return a view of one picture or, every other time, a mosaic of four, which is as cluttered as a street."""
    turn, is_mosaic = divmod(number, 2)
    if not is_mosaic:
        return _view(pictures[turn % len(pictures)], _SIDE, stream(0, "practice", turn))
    rng, mosaic, half = stream(0, "mosaic", turn), Image.new("RGB", (_SIDE, _SIDE)), _SIDE // 2
    for corner in product((0, half), (0, half)):
        mosaic.paste(_view(pictures[int(rng.integers(len(pictures)))], half, rng), corner)
    return mosaic


def practice_photos(scenes: Sequence[Photo], plant: Plant, count: int) -> list[Planted]:
    """Return random views of the scenes, each with a secret. They are the same in every run, and so are cached."""
    pictures, made = [scene.load() for scene in scenes], []
    for number in range(count):
        file = io.BytesIO()
        _scene(pictures, number).save(file, "JPEG", quality=90)
        made.append(plant.into(Photo(f"practice {number}", file.getvalue()), 0))
    return made
