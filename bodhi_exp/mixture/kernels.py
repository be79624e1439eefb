"""EM's two products for the statistics [x, x^2] of wide float32 vectors, compiled.

With a handful of components, BLAS spends most of its time moving the statistics about. These loops read
only x, and take two components and several rows in each pass. The number of components must be even.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Singles = NDArray[np.float32]


def _compiled(function: Callable[[Singles, Singles], Singles]) -> Any:
    options: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # nowhere to keep the compiled code
        return numba.njit(**options)(function)


@_compiled
def score(values: Singles, coefficients: Singles) -> Singles:
    """Return coefficients (fits, K, terms) times each row of values (fits, n, terms), shape (fits, K, n)."""
    fits, n, terms = values.shape
    dim, scores = terms // 2, np.empty((fits, coefficients.shape[1], n), np.float32)
    for fit in range(fits):
        for k in range(0, coefficients.shape[1], 2):
            u, uu = coefficients[fit, k, :dim], coefficients[fit, k, dim:]
            v, vv = coefficients[fit, k + 1, :dim], coefficients[fit, k + 1, dim:]
            for row in range(0, n, 3):
                rows = row, min(row + 1, n - 1), min(row + 2, n - 1)
                x, y, z = values[fit, rows[0]], values[fit, rows[1]], values[fit, rows[2]]
                a = b = c = d = e = f = np.float32(0)
                for j in range(dim):
                    p, q, r = x[j], y[j], z[j]
                    a, d = a + p * (u[j] + p * uu[j]), d + p * (v[j] + p * vv[j])
                    b, e = b + q * (u[j] + q * uu[j]), e + q * (v[j] + q * vv[j])
                    c, f = c + r * (u[j] + r * uu[j]), f + r * (v[j] + r * vv[j])
                for offset, (first, second) in enumerate(((a, d), (b, e), (c, f))):
                    scores[fit, k, rows[offset]], scores[fit, k + 1, rows[offset]] = first, second
    return scores


@_compiled
def weigh(values: Singles, weights: Singles) -> Singles:
    """Return the rows of values (fits, n, terms) summed with weights (fits, K, n), shape (fits, K, terms)."""
    fits, n, terms = values.shape
    dim, sums = terms // 2, np.zeros((fits, weights.shape[1], terms), np.float32)
    for fit in range(fits):
        for k in range(0, weights.shape[1], 2):
            u, first, first_squares = weights[fit, k], sums[fit, k, :dim], sums[fit, k, dim:]
            v, second, second_squares = weights[fit, k + 1], sums[fit, k + 1, :dim], sums[fit, k + 1, dim:]
            for row in range(0, n - 3, 4):
                a, b, c, d = (
                    values[fit, row],
                    values[fit, row + 1],
                    values[fit, row + 2],
                    values[fit, row + 3],
                )
                u0, u1, u2, u3 = u[row], u[row + 1], u[row + 2], u[row + 3]
                v0, v1, v2, v3 = v[row], v[row + 1], v[row + 2], v[row + 3]
                for j in range(dim):
                    p, q, r, s = a[j], b[j], c[j], d[j]
                    first[j] += u0 * p + u1 * q + u2 * r + u3 * s
                    second[j] += v0 * p + v1 * q + v2 * r + v3 * s
                    p, q, r, s = p * p, q * q, r * r, s * s
                    first_squares[j] += u0 * p + u1 * q + u2 * r + u3 * s
                    second_squares[j] += v0 * p + v1 * q + v2 * r + v3 * s
            for row in range(n - n % 4, n):
                for j in range(terms):
                    sums[fit, k, j] += u[row] * values[fit, row, j]
                    sums[fit, k + 1, j] += v[row] * values[fit, row, j]
    return sums
