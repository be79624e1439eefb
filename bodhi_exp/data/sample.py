"""The built-in photographs: real pictures that ship with scikit-image."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from bodhi_exp.data.images import upright_size
from bodhi_exp.data.photos import Photo, PhotoSource
from bodhi_exp.data.regions import Annotation, Region

FILES = [
    "astronaut.png", "camera.png", "chelsea.png", "coffee.png",
    "motorcycle_left.png", "rocket.jpg", "coins.png", "page.png",
]  # fmt: skip

# Rough, model-labelled outlines, as x, y pairs. They show what the localisation figures mean; no more.
_PEOPLE = {
    "astronaut.png": [
        222, 15, 268, 28, 297, 70, 290, 125, 275, 165, 300, 200, 310, 232, 355, 262, 368, 345, 310, 360,
        282, 420, 285, 512, 35, 512, 8, 420, 10, 330, 28, 250, 70, 222, 130, 205, 150, 170, 172, 150,
        152, 110, 155, 60, 180, 28,
    ],
    "camera.png": [
        205, 63, 250, 72, 272, 105, 255, 135, 252, 175, 285, 170, 300, 200, 280, 240, 250, 260, 240, 310,
        185, 300, 165, 400, 140, 460, 120, 512, 0, 512, 0, 240, 45, 175, 100, 130, 155, 115, 168, 80,
    ],
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Sample(PhotoSource):
    """Eight photographs, two of them of people. Only `person` is annotated."""

    def listing(self) -> list[Photo]:
        package = find_spec("skimage")  # importing it takes a second
        assert package is not None and package.origin is not None
        photos = []
        for name in FILES:
            path = Path(package.origin).parent / "data" / name
            regions = [Region("person", (0, 0, 0, 0), [_PEOPLE[name]])] if name in _PEOPLE else []
            photos.append(
                Photo(name, path, Annotation(*upright_size(path), ["person"], regions), self.max_pixels)
            )
        return photos
