"""One EM step for diagonal components on wide float32 vectors, compiled.

With a handful of components, BLAS spends most of its time moving the statistics [x, x^2] about. These loops read
x once, a block at a time, and keep their sums in registers. Rows, columns and components are padded with zeros.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from bodhi_exp.mixture.lanes import WIDTH, load, prefetch, repeated, store, total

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
def _aligned(rows: int, columns: int) -> Singles:
    """Return zeros that start on a cache line, so that no register's load spans two."""
    spare = np.zeros(rows * columns + 16, np.float32)
    start = -np.intp(spare.ctypes.data) % 64 // 4
    return spare[start : start + rows * columns].reshape(rows, columns)


def padded(x: Singles, factors: Singles | float = 1) -> Singles:
    """Return x (fits, n, dim) times some factors, with n and dim filled up to whole blocks."""
    fits, n, dim = x.shape
    rows, columns = n + -n % _BLOCK, dim + -dim % _BLOCK
    result: Singles = _aligned(fits * rows, columns).reshape(fits, rows, columns)
    np.multiply(x, factors, out=result[:, :n, :dim])
    return result


@_compiled
def _score(block: Singles, coefficients: Singles, logits: Singles) -> None:
    """Set logits (K, rows) to each row's statistics times the coefficients (2 K, dim): those of x, then of x^2."""
    for row in range(0, _BLOCK, 4):
        for k in range(0, len(logits), 2):
            a = b = c = d = e = f = g = h = repeated(0)
            for j in range(0, block.shape[1], WIDTH):
                u, uu = load(coefficients, 2 * k, j), load(coefficients, 2 * k + 1, j)
                v, vv = load(coefficients, 2 * k + 2, j), load(coefficients, 2 * k + 3, j)
                p, q = load(block, row, j), load(block, row + 1, j)
                r, s = load(block, row + 2, j), load(block, row + 3, j)
                a, e = a + p * (u + p * uu), e + p * (v + p * vv)
                b, f = b + q * (u + q * uu), f + q * (v + q * vv)
                c, g = c + r * (u + r * uu), g + r * (v + r * vv)
                d, h = d + s * (u + s * uu), h + s * (v + s * vv)
            logits[k, row], logits[k + 1, row] = total(a), total(e)
            logits[k, row + 1], logits[k + 1, row + 1] = total(b), total(f)
            logits[k, row + 2], logits[k + 1, row + 2] = total(c), total(g)
            logits[k, row + 3], logits[k + 1, row + 3] = total(d), total(h)


@_compiled
def _exp(x: float) -> float:
    """Return exp(x) to eight digits, from -50 to 0. Unlike the library's, it runs on several values at once."""
    small, series = x * (1 / 128), 1 / 362880
    for factorial in (40320, 5040, 720, 120, 24, 6, 2, 1, 1):
        series = series * small + 1 / factorial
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
    for k in range(len(offsets)):  # the padding's logits are zero already
        for row in range(_BLOCK):
            logits[k, row] *= np.float32(row < rows) / totals[row]
    likelihood, product = 0.0, 1.0
    for row in range(rows):
        likelihood, product = likelihood + peaks[row], product * totals[row]
    return likelihood + float(np.log(product))


@_compiled
def _weigh(block: Singles, weights: Singles, sums: Singles) -> None:
    """Add the rows' statistics, with weights (K, rows), to sums that are laid out as the coefficients are."""
    for j in range(0, block.shape[1], 2 * WIDTH):
        for k in range(0, len(weights), 2):
            a = b = c = d = e = f = g = h = repeated(0)
            for row in range(_BLOCK):
                prefetch(block, row + _BLOCK, j + k // 2 % 2 * WIDTH)
                u, v = repeated(weights[k, row]), repeated(weights[k + 1, row])
                p, q = load(block, row, j), load(block, row, j + WIDTH)
                a, b, c, d = a + u * p, b + u * (p * p), c + v * p, d + v * (p * p)
                e, f, g, h = e + u * q, f + u * (q * q), g + v * q, h + v * (q * q)
            for term, (left, right) in enumerate(((a, e), (b, f), (c, g), (d, h)), 2 * k):
                store(load(sums, term, j) + left, sums, term, j)
                store(load(sums, term, j + WIDTH) + right, sums, term, j + WIDTH)


@_compiled
def step(x: Singles, n: int, coefficients: Singles, offsets: Singles) -> tuple[Singles, Singles, Singles]:
    """Return what `Statistics.expect` does, for the first n rows of each fit of a `padded` x."""
    (fits, components), dim = offsets.shape, coefficients.shape[2] // 2
    counts, sums, likelihood = np.zeros(offsets.shape), np.empty_like(coefficients), np.zeros(fits)
    weights = _aligned(components + components % 2, _BLOCK)
    own_coefficients, own_sums = (
        _aligned(2 * len(weights), x.shape[2]),
        _aligned(2 * len(weights), x.shape[2]),
    )
    peaks, totals = np.empty(_BLOCK, np.float32), np.empty(_BLOCK, np.float32)
    for fit in range(fits):
        _copy(coefficients[fit].reshape(-1, dim), own_coefficients, 2 * components, dim)
        own_sums[:] = 0
        for start in range(0, n, _BLOCK):
            block = x[fit, start : start + _BLOCK]
            _score(block, own_coefficients, weights)
            likelihood[fit] += _normalise(weights, offsets[fit], min(_BLOCK, n - start), peaks, totals)
            _weigh(block, weights, own_sums)
            for k in range(components):
                for row in range(_BLOCK):
                    counts[fit, k] += weights[k, row]
        _copy(own_sums, sums[fit].reshape(-1, dim), 2 * components, dim)
    return counts.astype(np.float32), sums, (likelihood / n).astype(np.float32)


@_compiled
def _copy(source: Singles, target: Singles, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(columns):
            target[row, column] = source[row, column]
