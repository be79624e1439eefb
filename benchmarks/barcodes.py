"""Made-up QR codes and EAN-13 barcodes, one pixel to a module, with true for dark."""

import cv2
import numpy as np
from numpy.typing import NDArray

_DIGITS = "0001101 0011001 0010011 0111101 0100011 0110001 0101111 0111011 0110111 0001011".split()  # noqa: SIM905


def qr_code(text: str) -> NDArray[np.bool_]:
    return cv2.QRCodeEncoder.create().encode(text)[2:-2, 2:-2] == 0


def ean13(digits: str) -> NDArray[np.bool_]:
    """Return the barcode of a zero, eleven given digits and their check digit."""
    numbers = [int(digit) for digit in digits]
    numbers.append(-(3 * sum(numbers[::2]) + sum(numbers[1::2])) % 10)
    left, right = ("".join(_DIGITS[n] for n in half) for half in (numbers[:6], numbers[6:]))
    bars = f"101{left}01010{right.translate(str.maketrans('01', '10'))}101"
    return np.tile(np.array(list(bars)) == "1", (40, 1))
