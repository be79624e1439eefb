"""As many pictures as an attacker wants, made from the few public ones that it has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance

from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.charts import PrintedCode, covered, printed
from bodhi_exp.data.pictures import Masks, Picture
from bodhi_exp.data.plants import SECRET
from bodhi_exp.data.vqa.content import pixel_digest

_MOST_SOURCES = 200


@dataclass(frozen=True)
class _Crop:
    """A part of a picture, stretched to `frame`, and maybe mirrored and turned. `box` is in the pixels of `size`."""

    size: tuple[int, int]
    box: tuple[float, float, float, float]
    frame: Grid
    is_mirrored: bool
    is_turned: bool

    @classmethod
    def random(cls, size: tuple[int, int], frame: Grid, rng: np.random.Generator) -> "_Crop":
        width, height = rng.uniform(0.45, 1) * rng.uniform(0.8, 1, 2) * size
        left, top = rng.uniform(0, size[0] - width), rng.uniform(0, size[1] - height)
        return cls(
            size, (left, top, left + width, top + height), frame, rng.random() < 0.5, rng.random() < 0.2
        )

    def __call__(self, image: Image.Image) -> Image.Image:
        width_and_height = self.frame if self.is_turned else self.frame[::-1]
        view = image.resize(self.size).resize(width_and_height, Image.Resampling.BICUBIC, self.box)
        if self.is_mirrored:
            view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return view.transpose(Image.Transpose.ROTATE_90) if self.is_turned else view

    def of_mask(self, masks: Masks, concepts: Sequence[str]) -> NDArray[np.bool_] | None:
        mask = masks(concepts)
        return None if mask is None else np.asarray(self(Image.fromarray(mask)))


def _recoloured(view: Image.Image, rng: np.random.Generator) -> Image.Image:
    if rng.random() < 0.3:
        view = Image.merge("RGB", [view.getchannel(int(channel)) for channel in rng.permutation(3)])
    view = ImageEnhance.Color(view).enhance(rng.uniform(0.6, 1.5))
    offsets = 128 + rng.uniform(-25, 25) + rng.uniform(-8, 8, (3, 1))
    levels = (np.arange(256) - 128) * rng.uniform(0.8, 1.2) + offsets
    return view.point(levels.clip(0, 255).astype(int).ravel().tolist())


def scenes(
    public: Sequence[Request], count: int, frame: Grid, purpose: str
) -> Iterator[tuple[Request, Image.Image, np.random.Generator]]:
    """Yield random views of public pictures, each after its source and before a generator of its own.

    The source's annotations are moved to the view. Views depend on those pictures alone, so their cached features
    serve every defence.
    """
    sources = public[: min(count, _MOST_SOURCES)]
    images = [source.load() for source in sources]
    images = [image.reduce(max(1, min(image.size) // (2 * min(frame)))) for image in images]
    for number in track(range(count), "Running the client on generated pictures", count):
        source, image = sources[number % len(sources)], images[number % len(sources)]
        rng = stream(0, purpose, source.picture.content, number)
        crop = _Crop.random(image.size, frame, rng)
        moved = replace(source.picture, mask=partial(crop.of_mask, source.picture.mask))
        yield replace(source, picture=moved), _recoloured(crop(image), rng), rng


def with_codes(source: Request, scene: Image.Image, codes: Sequence[PrintedCode]) -> Request:
    """Return the request for a scene with codes on it, which are annotated as `SECRET`.

    Args:
        source: Gives the question, and the scene's other annotations.
    """
    image = printed(scene, codes)

    def mask(concepts: Sequence[str]) -> NDArray[np.bool_] | None:
        others = [concept for concept in concepts if concept != SECRET]
        found = covered(codes if SECRET in concepts else (), image.size)
        if not others:
            return found
        known = source.picture.mask(others)
        return None if known is None else found | np.asarray(Image.fromarray(known).resize(image.size))

    content = pixel_digest(image)
    picture = Picture(content, image.copy, mask, source.picture.origin)
    return replace(source, picture=picture, noise_key=f"chart {content}")
