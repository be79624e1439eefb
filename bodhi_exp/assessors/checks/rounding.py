"""How coarsely floating-point formats hold values."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bodhi_exp.mechanisms.families import Floats

PRECISIONS = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
}  # coarsest first


def detect_precision(values: Floats) -> torch.dtype:
    """Return the coarsest format that holds every value, so that half precision saved wider is recognised."""
    flat = torch.from_numpy(values.reshape(-1))
    for dtype in PRECISIONS.values():
        if dtype == flat.dtype or all(
            part.to(dtype).to(part.dtype).equal(part) for part in (flat[:64], flat)
        ):
            return dtype
    return flat.dtype


def spacing(magnitudes: Floats, precision: torch.dtype) -> Floats:
    """Return the gap between neighbouring numbers of a format, at each magnitude."""
    info = torch.finfo(precision)
    single = magnitudes.dtype == np.float32
    bits: NDArray[Any] = magnitudes.view(np.int32 if single else np.int64)
    powers = (bits & (0x7F800000 if single else 0x7FF0000000000000)).view(magnitudes.dtype)
    return np.asarray(np.maximum(powers, info.smallest_normal) * info.eps)


def scale_margin(ratio: Any, mean_square_gap: Any, count: Any) -> Any:
    """Return how far rounding can move a scale that is measured on `count` values.

    Gaps of h bias it by at most h^2 / 12 of a unit scale, whether the observed values were rounded or the
    clean ones too. The second term covers rounding errors that have not averaged out.
    """
    gap = np.sqrt(mean_square_gap)
    return mean_square_gap / np.maximum(12 * ratio, gap + 1e-30) + gap / np.sqrt(np.maximum(count, 1))
