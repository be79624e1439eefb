"""How coarsely floating-point formats hold values."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bodhi_exp.core.arrays import PRECISIONS
from bodhi_exp.mechanisms.families import Floats
from bodhi_exp.mechanisms.noise import Noise

NEGLIGIBLE_GAP = 1e-4
_ERASING_GAP = 1.35  # most draws of either family are below half of this
_GENERATOR_GAP = 2.0**-21  # float32 generators are no finer, and do return exact zeros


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


def rounding_gaps(
    base: Floats, observed: Floats, precision: torch.dtype, noise: Noise
) -> tuple[Any, Any, Any, Any]:
    """Describe each value's rounding, in units of the declared scale: as scalars, if all of it is negligible.

    Returns:
        The widest gap that the value met; the gap at the clean value; whether noise can survive that; and
        whether it is too fine to tie the noise's sign to the feature. The last three ignore the noise that
        was drawn, so selecting by them biases nothing.
    """
    scale = noise.noise_scale
    stretch = (1 if noise.clip_norm is None else 2) / scale  # clipping in the same format rounds again
    peak = np.array([max(base.max(), -base.min(), observed.max(), -observed.min())], dtype=np.float64)
    if (widest := float(spacing(peak, precision)[0]) * stretch) < NEGLIGIBLE_GAP:
        gap = np.float32(max(widest, _GENERATOR_GAP))
        return gap, gap, np.True_, np.True_
    at_clean = spacing(base, precision)
    live = at_clean < _ERASING_GAP * scale
    gaps, clean_gaps = (
        (values * stretch).clip(_GENERATOR_GAP, 1e15).astype(np.float32) * live
        for values in (np.maximum(at_clean, spacing(observed, precision)), at_clean)
    )
    return gaps, clean_gaps, live, spacing(np.abs(base) + 3 * scale, precision) <= scale / 2


def scale_margin(ratio: Any, mean_square_gap: Any, count: Any) -> Any:
    """Return how far rounding can move a scale that is measured on `count` values.

    Gaps of h bias it by less than h^2 / 10 of a unit scale, whether the observed values were rounded or the
    clean ones too. The second term covers rounding errors that have not averaged out.
    """
    gap = np.sqrt(mean_square_gap)
    return mean_square_gap / np.maximum(10 * ratio, gap + 1e-30) + gap / np.sqrt(np.maximum(count, 1))
