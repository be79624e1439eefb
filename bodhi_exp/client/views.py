"""Further pictures made from a few public ones, for statistics that need many tokens."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from bodhi_exp.data.photos import Photo

_LONGEST_SIDE = 512
# Photographs of other things than the built-in data set shows, by the package that ships them.
_SHIPPED = {
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
    "matplotlib": ["mpl-data/sample_data/grace_hopper.jpg"],
    "skimage": ["data/brick.png", "data/grass.png", "data/gravel.png", "data/text.png", "data/ihc.png"],
}


def shipped_photos() -> list[Photo]:
    """Return eight photographs that come with the libraries that we depend on."""
    photos = []
    for name, files in _SHIPPED.items():
        package = find_spec(name)
        assert package is not None and package.origin is not None
        photos += [Photo(file, Path(package.origin).parent / file) for file in files]
    return photos


def random_view(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Return a random crop of an RGB image. Half of the crops are mirrored, and half get other colours."""
    width, height = np.ceil(random.uniform(0.25, 0.9) * np.array(image.size))
    left, top = random.integers(image.width - width + 1), random.integers(image.height - height + 1)
    view = image.crop((left, top, left + width, top + height))
    view.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    if random.random() < 0.5:
        view = ImageOps.mirror(view)
    if random.random() < 0.5:
        gammas = np.exp(random.normal(0, 0.3, 3))
        channels = np.asarray(view)[..., random.permutation(3)] / 255
        view = Image.fromarray((255 * channels**gammas).round().astype(np.uint8))
    return view
