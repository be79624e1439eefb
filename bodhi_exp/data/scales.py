"""The values that are shown as black and as white, in pictures of more than 8 bits.

The scale is judged from the bits that the whole data set uses, whatever the limit or the split. Floats have a scale
of their own, usually 0 to 1. A range that the user states saves decoding every picture first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bodhi_exp.data.decoders import Samples

Range = tuple[float, float]  # black, white


def finite(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return the values with 0 in place of NaN and infinity."""
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)


@dataclass(frozen=True)
class Extent:
    """What one picture's values say about their range.

    Args:
        is_float: They are stored as floats.
        has_fractions: Some are not whole numbers.
        widened: They are 8-bit values, multiplied by 256 or 257.
    """

    low: float
    peak: float
    is_float: bool
    has_fractions: bool
    widened: bool

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Extent":
        """Measure an array of any shape."""
        is_float, values = values.dtype.kind == "f", finite(values)
        whole = values.astype(np.uint16) if 0 <= values.min() <= values.max() <= 65535 else None
        has_fractions = is_float and bool((values != np.floor(values)).any())
        widened = (
            whole is not None and not has_fractions and not ((whole % 257).any() and (whole % 256).any())
        )
        return cls(float(values.min()), float(values.max()), is_float, has_fractions, widened)


def range_in_use(extents: Sequence[Extent]) -> Range:
    """Return the range of some pictures by the bit depth in use: instruments often fill only 12 of 16 bits."""
    low, peak = min(0, *(one.low for one in extents)), max(one.peak for one in extents)
    if low < 0 or peak > 65535:
        return low, peak
    is_float, has_fractions = any(e.is_float for e in extents), any(e.has_fractions for e in extents)
    if is_float and peak < 16 and (peak <= 1 or has_fractions):
        return 0, max(peak, 1)  # on a scale of 0 to 1, which processing may overshoot
    if all(one.widened for one in extents):
        return 0, 65535
    return 0, 2 ** max(8, int(peak).bit_length()) - 1


def storage(samples: Samples) -> str | None:
    """Return "integers" or "floats"; or None for a picture with a range of its own, by a window or by 8 bits."""
    if samples.window is not None or samples.bands.dtype == np.uint8:
        return None
    return "floats" if samples.bands.dtype.kind == "f" else "integers"


def measured(samples: Samples) -> NDArray[Any]:
    """Return a picture's bands in the file's own units, such as a CT's Hounsfield units."""
    return samples.bands if samples.measured is None else samples.measured


@dataclass(frozen=True)
class Scale:
    """The ranges that a data set's pictures share. Integers and floats differ, as 4095 and 1.0 may both be white.

    Args:
        stated: The user's range, which holds for all of them and replaces any window.
    """

    integers: Range | None = None
    floats: Range | None = None
    stated: Range | None = None

    def applied(self, samples: Samples) -> Samples:
        """Return a picture's values with their range as their window."""
        judged = {"integers": self.integers, "floats": self.floats, None: None}[storage(samples)]
        window = self.stated or judged
        return samples if window is None else replace(samples, bands=measured(samples), window=window)

    def __str__(self) -> str:
        ranges = [one for one in (self.stated, self.integers, self.floats) if one]
        return " and ".join(f"{low:g} to {peak:g}" for low, peak in ranges)
