"""The marked pixels of a mask, however a tool saved it.

A mark that is dropped hides a region that got no noise, so in doubt a pixel counts as marked.

The background is 0 in a binary mask or a label map, black in a colour mask, and the transparent part of one that
has any. In a palette it is index 0, or black if that is at another index. With a page, a frame or a band for each
object, it is what none of them marks. In a lossy format, it is all that is under half as bright as the brightest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.decoders import Samples, as_samples
from bodhi_exp.data.images import Source, name_of_picture, open_picture

Background = int | Sequence[int] | None
_RIPPLE = 4  # levels that lossy compression moves a flat area by
_BLEED = 12  # pixels that it spreads a colour by


def _has_labels(image: Image.Image) -> bool:
    """Tell whether a palette's index 0 is the background. Optimisers put the colours in any order."""
    palette = np.reshape(image.getpalette() or [0, 0, 0], (-1, 3))
    used = palette[np.unique(np.asarray(image)).clip(max=len(palette) - 1)]
    return not palette[0].any() or bool(used.any(axis=1).all() and (used < 255).any())


def _samples(image: Image.Image, background: Background) -> Samples:
    colours = np.asarray(image.convert("RGBA"))
    by_index = image.mode == "P" and (
        _has_labels(image) if background is None else isinstance(background, int)
    )
    return Samples(np.asarray(image)[..., None] if by_index else colours[..., :3], colours[..., 3])


def _by_transparency(bands: NDArray[Any], alpha: NDArray[Any] | None) -> NDArray[np.bool_] | None:
    """Return the marks of a mask that is drawn on a transparent ground, or None for any other."""
    if alpha is None or alpha.all():
        return None
    hidden = bands[alpha == 0]
    marks = hidden.any(axis=1)
    # With an object in each of four channels, or an alpha that nobody set, marks lie under the transparency.
    are_marks = not marks.all() and (not alpha.any() or len(np.unique(hidden)) <= 2)
    return np.asarray((alpha > 0) | (bands.any(axis=2) & are_marks))


def _through_compression(levels: NDArray[Any], name: str) -> NDArray[np.bool_]:
    """Drop the ripples that lossy compression leaves around a mask of two levels."""
    marked = levels > max(levels.max() / 2, _RIPPLE)
    ripple = np.where(ndimage.maximum_filter(marked, 2 * _BLEED + 1), levels.max() / 6, _RIPPLE)
    # Far from any edge the ground is flat, so even one level above it is a label, as beside a void of 255.
    if (far := ~ndimage.maximum_filter(marked, 4 * _BLEED + 1)).any():
        ripple[far] = min(levels[far].min(), _RIPPLE)
    faint_areas = ndimage.binary_erosion((levels > ripple) & ~marked, np.ones((5, 5)))
    problem = f"{name} has faint marks, which its lossy compression blurs: save the mask as PNG."
    require((not faint_areas.any() and not 0 < levels.max() < 8 * _RIPPLE, problem))
    return np.asarray(marked)


def marked_pixels(source: Source, max_pixels: int, background: Background = None) -> NDArray[np.bool_]:
    """Return every pixel that is not background, shape (height, width).

    Args:
        background: Its value, palette index or colour. By default it is transparent, or else 0.
    """
    with open_picture(source, max_pixels) as opened:
        decoded, name = as_samples(opened.decode()), name_of_picture(source)
        samples = decoded if isinstance(decoded, Samples) else _samples(decoded, background)
    # tifffile saves True as black, and paint programs save white as 0, in files that look the same.
    advice = (
        "set dataset.mask_background=0 if what is stored as True or above 0 is marked, or else save it as PNG"
    )
    require((not samples.inverted or background is not None, f"{name} shows 0 as white: {advice}."))
    if background is None and (marked := _by_transparency(samples.bands, samples.alpha)) is not None:
        return marked
    ground = np.atleast_1d(background or 0)
    problem = f"{name} has no colours: give dataset.mask_background as one number."
    require((len(ground) in (1, samples.bands.shape[2]), problem))
    levels = np.abs(np.nan_to_num(samples.bands.astype(np.float64) - ground)).max(axis=2)
    marked = _through_compression(levels, name) if opened.lossy else levels > 0
    if background is None and marked.all() and (samples.bands != samples.bands[0, 0]).any():
        warn_once(
            f"{name} has no pixel of 0, so all of it is declared. Otherwise set dataset.mask_background."
        )
    return marked
