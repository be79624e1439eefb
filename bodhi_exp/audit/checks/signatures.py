"""Sixty-four bits of each vector's noise, by which a repeat is found wherever it lies."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bodhi_exp.mechanisms.families import Floats

BITS = 64
_FEWEST_ALIKE = 10  # nearly all signs the same is another fault


def _of_signs(positive: NDArray[np.bool_]) -> NDArray[np.uint64]:
    """The first 64 signs from each vector on. A narrow vector's run on into the next ones."""
    if positive.size < BITS:
        return np.empty(0, np.uint64)
    windows = sliding_window_view(positive.ravel(), BITS)[:: positive.shape[1]]
    codes = np.ascontiguousarray(np.packbits(windows, axis=1)).view(np.uint64)[:, 0]
    return np.minimum(codes, ~codes)  # the same for noise and its opposite


def _of_digits(residuals: Floats) -> NDArray[np.uint64]:
    """Each value's sign and the fraction of its logarithm, which is all but uniform at any scale (Benford's law)."""
    bits = -(-(BITS + 1) // residuals.shape[1])
    signs = (residuals > 0) == (residuals[:, :1] > 0)
    fractions = np.log2(np.abs(residuals).clip(1e-30)) % 1
    codes = (fractions * 2 ** (bits - 1)).astype(np.uint64) * np.uint64(2) + signs
    weights = (
        np.random.default_rng(0).integers(2**63, size=residuals.shape[1], dtype=np.uint64) * np.uint64(2) + 1
    )
    return np.asarray((codes * weights).sum(axis=1, dtype=np.uint64))


@dataclass
class Signatures:
    """A 64-bit code of each vector's noise, and where the vector is. Equal codes reveal a repeat, of either sign.

    That takes sixteen bytes for each vector, or twice that for one of under 64 values.

    Args:
        agreement: The most that one bit of two independent signatures is the same.
    """

    codes: list[NDArray[np.uint64]] = field(default_factory=list)
    origins: list[NDArray[np.int32]] = field(default_factory=list)
    agreement: float = 0.52

    def add(self, positive: NDArray[np.bool_], smooth: Floats, origins: Any) -> None:
        """Take each value's sign, and its residual with any rounding smoothed over, or 0 if it has none."""
        codes = _of_signs(positive)
        mixed = np.abs(np.bitwise_count(codes).astype(int) - BITS // 2) <= BITS // 2 - _FEWEST_ALIKE
        self._keep(codes[mixed], origins[: len(codes)][mixed])
        if 4 <= smooth.shape[1] < BITS:
            whole = (smooth != 0).all(axis=1) & (smooth[:, 0] != smooth[:, 1])
            self._keep(_of_digits(smooth[whole]), origins[whole])

    def _keep(self, codes: NDArray[np.uint64], origins: Any) -> None:
        self.codes.append(codes)
        self.origins.append(origins.astype(np.int32))
