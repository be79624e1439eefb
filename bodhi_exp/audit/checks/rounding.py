"""How coarsely floating-point formats, and even grids, hold values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bodhi_exp.core.arrays import PRECISIONS
from bodhi_exp.mechanisms.families import Floats

NEGLIGIBLE_GAP = 1e-4
_ERASING_GAP = 1.35  # most draws of either family are below half of this
_ERASING_STEP = 2.7  # of a grid, on which discrete noise is rightly 0 more often
_GENERATOR_GAP = 2.0**-21  # float32 generators are no finer, and do return exact zeros


def detect_precision(values: Floats) -> torch.dtype:
    """Return the coarsest format that holds every value, so that half precision saved wider is recognised."""
    flat = torch.from_numpy(values.reshape(-1))
    # That a constant fits in eight bits says nothing.
    constant = values.flat[0] == values.flat[-1] and not np.ptp(values)
    for dtype in (dtype for dtype in PRECISIONS.values() if dtype.itemsize > constant):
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


@dataclass(frozen=True)
class Rounding:
    """Each value's rounding, in units of the declared scale: as scalars, if all of it is negligible.

    All but `gaps` ignore the noise that was drawn, so selecting by them biases nothing.

    Args:
        gaps: The widest gap that the value met.
        clean_gaps: The gap at the clean value.
        live: Whether noise can survive that.
        fine: Whether it leaves the noise's sign a fair coin, whatever the feature.
        on_grid: Whether the clean value lies on the observed values' grid, so that the residual is whole steps.
    """

    gaps: Any
    clean_gaps: Any
    live: Any = np.True_
    fine: Any = np.True_
    on_grid: Any = np.False_

    @classmethod
    def of(
        cls,
        base: Floats,
        observed: Floats,
        precision: torch.dtype,
        step: Floats | None,
        scale: Any,
        *,
        clipped: bool,
    ) -> "Rounding":
        """Return the rounding of some values before the noise (`base`) and after it, shape (n, dim).

        `step` is that of any grid, and `scale` the declared one, which may be one for each channel.
        """
        stretch = (2 if clipped else 1) / scale  # clipping in the same format rounds again
        peak = np.array([max(base.max(), -base.min(), observed.max(), -observed.min())], dtype=np.float64)
        widest = max(float(spacing(peak, precision)[0]), 0 if step is None else float(step.max())) * np.max(
            stretch
        )
        if widest < NEGLIGIBLE_GAP:
            gap = np.float32(max(widest, _GENERATOR_GAP))
            return cls(gap, gap)
        at_clean = spacing(base, precision)
        live = at_clean < _ERASING_GAP * scale
        on_grid: Any = np.False_
        fine = spacing((np.abs(base) + 3 * scale).astype(base.dtype), precision) <= scale / 2
        gaps = [np.maximum(at_clean, spacing(observed, precision)) * stretch, at_clean * stretch]
        if step is not None:
            steps, coarser = (observed - base) / step, step >= at_clean
            on_grid = coarser & (np.abs(steps - np.round(steps)) < 0.02)
            live = np.where(coarser, step < _ERASING_STEP * scale, live)
            fine = (fine & (step <= scale / 2)) | on_grid
            gaps = [np.maximum(values, step / scale) for values in gaps]
        widest_met, clean_gaps = (
            values.clip(_GENERATOR_GAP, 1e15).astype(np.float32) * live for values in gaps
        )
        return cls(widest_met, clean_gaps, live, fine, on_grid)


def scale_margin(ratio: Any, mean_square_gap: Any, count: Any) -> Any:
    """Return how far rounding can move a scale that is measured on `count` values.

    Gaps of h bias it by less than h^2 / 10 of a unit scale, whether the observed values were rounded or the
    clean ones too. The second term covers rounding errors that have not averaged out.
    """
    gap = np.sqrt(mean_square_gap)
    return mean_square_gap / np.maximum(10 * ratio, gap + 1e-30) + gap / np.sqrt(np.maximum(count, 1))
