"""One EM step for diagonal components on wide float32 vectors, compiled.

With a handful of components, BLAS spends most of its time moving the statistics [x, x^2] about. These loops read
x once, a block at a time, and take two components and four rows in each pass. The number of components must be even.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Singles = NDArray[np.float32]

_BLOCK = 32  # rows, which stay in the fastest cache between the E step and the M step
_LEAST_LOGIT = -50.0  # subnormal numbers are a hundred times slower


def _compiled(function: Callable[..., Any]) -> Any:
    options: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # nowhere to keep the compiled code
        return numba.njit(**options)(function)


@_compiled
def _score(block: Singles, coefficients: Singles, logits: Singles) -> None:
    """Set logits (K, rows) to coefficients (K, 2 dim) times each row's statistics."""
    last, dim = len(block) - 1, block.shape[1]
    for k in range(0, len(coefficients), 2):
        u, uu = coefficients[k, :dim], coefficients[k, dim:]
        v, vv = coefficients[k + 1, :dim], coefficients[k + 1, dim:]
        for row in range(0, len(block), 4):
            w, x = block[row], block[min(row + 1, last)]
            y, z = block[min(row + 2, last)], block[min(row + 3, last)]
            a = b = c = d = e = f = g = h = np.float32(0)
            for j in range(dim):
                p, q, r, s = w[j], x[j], y[j], z[j]
                a, e = a + p * (u[j] + p * uu[j]), e + p * (v[j] + p * vv[j])
                b, f = b + q * (u[j] + q * uu[j]), f + q * (v[j] + q * vv[j])
                c, g = c + r * (u[j] + r * uu[j]), g + r * (v[j] + r * vv[j])
                d, h = d + s * (u[j] + s * uu[j]), h + s * (v[j] + s * vv[j])
            first, second = logits[k], logits[k + 1]
            first[row], first[row + 1], first[row + 2], first[row + 3] = a, b, c, d
            second[row], second[row + 1], second[row + 2], second[row + 3] = e, f, g, h


@_compiled
def _exp(x: float) -> float:
    """Return exp(x) to nine digits, from -50 to 0. Unlike the library's, it runs on several values at once."""
    small, series = x / 128, 1.0
    for order in range(10, 0, -1):
        series = 1 + series * small * (1 / order)
    for _ in range(7):
        series *= series
    return series


@_compiled
def _normalise(logits: Singles, offsets: Singles, rows: int, peaks: Singles, totals: Singles) -> float:
    """Turn logits into responsibilities, with zeros beyond the block's rows. Return the rows' log-likelihood."""
    for row in range(_BLOCK):
        peaks[row], totals[row] = -np.inf, 0
    for k in range(len(offsets)):
        for row in range(_BLOCK):
            logits[k, row] += offsets[k]
            peaks[row] = max(peaks[row], logits[k, row])
    for k in range(len(offsets)):
        for row in range(_BLOCK):
            logits[k, row] = _exp(max(logits[k, row] - peaks[row], _LEAST_LOGIT))
            totals[row] += logits[k, row]
    for k in range(len(logits)):
        for row in range(_BLOCK):
            logits[k, row] = logits[k, row] / totals[row] if row < rows and k < len(offsets) else 0
    likelihood, product = 0.0, 1.0
    for row in range(rows):
        likelihood, product = likelihood + peaks[row], product * totals[row]
    return likelihood + float(np.log(product))


@_compiled
def _weigh(block: Singles, weights: Singles, sums: Singles) -> None:
    """Add the rows' statistics to sums (K, 2 dim), with weights (K, rows)."""
    last, dim = len(block) - 1, block.shape[1]
    for k in range(0, len(sums), 2):
        u, first, first_squares = weights[k], sums[k, :dim], sums[k, dim:]
        v, second, second_squares = weights[k + 1], sums[k + 1, :dim], sums[k + 1, dim:]
        for row in range(0, len(block), 4):
            w, x = block[row], block[min(row + 1, last)]
            y, z = block[min(row + 2, last)], block[min(row + 3, last)]
            u0, u1, u2, u3 = u[row], u[row + 1], u[row + 2], u[row + 3]
            v0, v1, v2, v3 = v[row], v[row + 1], v[row + 2], v[row + 3]
            for j in range(dim):
                p, q, r, s = w[j], x[j], y[j], z[j]
                first[j] += u0 * p + u1 * q + u2 * r + u3 * s
                second[j] += v0 * p + v1 * q + v2 * r + v3 * s
                p, q, r, s = p * p, q * q, r * r, s * s
                first_squares[j] += u0 * p + u1 * q + u2 * r + u3 * s
                second_squares[j] += v0 * p + v1 * q + v2 * r + v3 * s


@_compiled
def step(x: Singles, coefficients: Singles, offsets: Singles) -> tuple[Singles, Singles, Singles]:
    """Return what `Statistics.expect` does, for x (fits, n, dim). Components with no offset are padding."""
    (fits, n, _), components = x.shape, offsets.shape[1]
    counts, sums, likelihood = np.zeros(offsets.shape), np.zeros_like(coefficients), np.zeros(fits)
    weights = np.zeros((coefficients.shape[1], _BLOCK), np.float32)
    peaks, totals = np.empty(_BLOCK, np.float32), np.empty(_BLOCK, np.float32)
    for fit in range(fits):
        for start in range(0, n, _BLOCK):
            block = x[fit, start : start + _BLOCK]
            _score(block, coefficients[fit], weights)
            likelihood[fit] += _normalise(weights, offsets[fit], len(block), peaks, totals)
            _weigh(block, weights, sums[fit])
            for k in range(components):
                for row in range(_BLOCK):
                    counts[fit, k] += weights[k, row]
    return counts.astype(np.float32), sums[:, :components], (likelihood / n).astype(np.float32)
