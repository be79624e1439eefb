"""Finding the even grid that values lie on, as after int8 rounding or with discrete noise."""

import numpy as np

from bodhi_exp.mechanisms.families import Floats

_SAMPLE, _FEWEST, _FIRST_LOOK = 8192, 12, 8
_NEAR, _ENOUGH = 16, 24  # so many gaps of up to so many steps, all of them whole, are no coincidence
_SYMMETRIC_LEVELS, _AFFINE_LEVELS = (7, 127), (15, 255)  # of 4 and of 8 bits
_HALF = 2.0**-10, 2.0**-7  # the relative gaps of float16 and bfloat16
_GROUPS = (128, 64, 32, 16)  # channels that quantisers give one step


def _from_gaps(gaps: Floats) -> Floats:
    """Take the smallest gap between sorted values as the step, if the others are whole multiples of it."""
    step, distinct = gaps.min(axis=1, keepdims=True), np.isfinite(gaps)
    for reach in (2, _NEAR):
        multiples = np.round(gaps / step)
        near = multiples <= reach
        step = gaps.sum(axis=1, where=near, keepdims=True) / multiples.sum(axis=1, where=near, keepdims=True)
    whole = (~near | (np.abs(gaps / step - multiples) < 0.2)).all(axis=1)
    few_levels = (distinct.mean(axis=1) < 0.5) & (near == distinct).all(axis=1) & (near.sum(axis=1) > 1)
    return np.where(whole & (few_levels | (near.sum(axis=1) >= _ENOUGH)), step[:, 0], 0.0)


def _through_half_precision(ordered: Floats, peak: Floats, eps: float) -> Floats:
    """Return the step of rows that were stored coarsely afterwards, which leaves only the levels near zero sharp."""
    sizes, found = np.abs(ordered), np.zeros(len(ordered))
    for step in (peak / _SYMMETRIC_LEVELS[-1], sizes.min(axis=1, where=sizes > 0, initial=np.inf)):
        multiples = ordered / step[:, None]
        levels, slack = np.round(multiples), 0.02 + eps * np.abs(multiples)
        sharp = (np.diff(levels, axis=1) > 0) & (slack[:, 1:] < 0.2)
        fits = (np.abs(multiples - levels) < slack).all(axis=1) & (sharp.sum(axis=1) >= _FEWEST - 3)
        found = np.where((found == 0) & fits, step, found)
    return found


def _steps(rows: Floats, eps: float) -> Floats:
    """Return each row's step, or 0 where it has none."""
    if rows.shape[1] < _FEWEST:
        return np.zeros(len(rows))
    ordered = np.sort(rows, axis=1).astype(np.float64)
    peak, gaps = np.abs(ordered[:, [0, -1]]).max(axis=1), np.diff(ordered, axis=1)
    gaps[gaps <= 4e-7 * peak[:, None]] = np.inf  # the same level
    with np.errstate(invalid="ignore", divide="ignore"):
        found, offsets = _from_gaps(gaps), ordered - ordered[:, :1]
        # A short row may have no two neighbouring levels, but its step then follows from its extremes.
        guesses = [*(peak / n for n in _SYMMETRIC_LEVELS), *(offsets[:, -1] / n for n in _AFFINE_LEVELS)]
        for step in guesses if not found.all() else ():
            multiples = offsets / step[:, None]
            levels = np.round(multiples)
            fits = (np.abs(multiples - levels) < 0.07).all(axis=1)
            several = np.count_nonzero(np.diff(levels, axis=1), axis=1) >= _FEWEST - 3
            found = np.where((found == 0) & fits & several, step, found)
        if _HALF[0] <= eps <= _HALF[1] and not found.all():
            found = np.where(found > 0, found, _through_half_precision(ordered, peak, eps))
    return found


def _of_rows(rows: Floats, eps: float) -> Floats | None:
    if not (_steps(rows[:_FIRST_LOOK], eps) > 0).mean() > 0.5:
        return None
    steps = _steps(rows, eps)
    return np.where(steps > 0, steps, steps.max()) if (steps > 0).mean() > 0.5 else None


def detect_grid(values: Floats, eps: float = 0.0) -> Floats | None:
    """Return the step of all the values, or of each vector, channel or group, in a shape that broadcasts; or None.

    Args:
        eps: The relative gap of the format that holds them.
    """
    flat, dim = values.ravel(), values.shape[1]
    step = _steps(flat[None, :: -(-len(flat) // _SAMPLE) | 1], eps)[0]
    if step and step > eps * np.abs(flat).max():
        return np.asarray(step)
    # A step that is finer than the format's widest gap may be the format's own, over a coarser grid.
    for axis, rows in ((1, values), (0, values.T)):
        if (steps := _of_rows(rows, eps)) is not None and np.median(steps) > 2 * step:
            return np.expand_dims(steps, axis)
    for size in () if flat.all() else _GROUPS:  # without zeros, so fine a grid misleads no check
        if size < dim and not dim % size and (steps := _of_rows(flat.reshape(-1, size), eps)) is not None:
            return steps.repeat(size).reshape(values.shape)
    return np.asarray(step) if step else None
