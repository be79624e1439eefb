"""Does noise on pixels cancel when they are pooled? The pixels show that directly, where their features hardly do."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.audit.checks.pooling import cancelling_finding, most_cancelled, sample_pools
from bodhi_exp.audit.checks.spanning import MOST_VECTORS, SpanningSample

_LEVEL = 1e-6  # so that it adds next to nothing to the simulations' false alarms
_ROW = 1 << 20  # longer than any picture's


def cancelling_pixel_noise(
    clean: Sequence[Image.Image],
    observed: Sequence[Image.Image],
    regions: Sequence[NDArray[np.bool_]],
    random: np.random.Generator,
) -> list[str]:
    """Return a finding if the noise on the first pixels of the pictures' regions cancels."""
    sample = SpanningSample(3)
    for number, (before, after, region) in enumerate(zip(clean, observed, regions, strict=True)):
        rows, columns = (axis[: MOST_VECTORS // len(clean)] for axis in np.nonzero(region))
        old, new = (np.asarray(picture)[rows, columns].astype(np.float32) for picture in (before, after))
        # The clamp to black and white cuts one side of the noise. Cutting the other alike keeps it symmetric.
        reach = np.minimum(old, 255 - old)
        residuals = (new - old).clip(-reach, reach) + random.random(old.shape, dtype=np.float32) - 0.5
        sample.add(residuals, np.column_stack([np.full(len(rows), number), rows * _ROW + columns]))
    p, words, ratio = most_cancelled([sample_pools(sample)], rounding=1e-6)
    if p > _LEVEL:
        return []
    return [cancelling_finding("on the pixels", words.replace("vectors", "pixels"), ratio)]
