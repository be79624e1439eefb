"""Any mechanism, applied to a picture's pixels."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.mechanisms.base import Mechanism, Site


def perturb(image: Image.Image, region: NDArray[np.bool_], mechanism: Mechanism, site: Site) -> Image.Image:
    """Noise each pixel of a region as an RGB vector in [0, 1], then clamp it and round it to 8 bits."""
    pixels = np.array(image)
    noised = mechanism.apply(torch.from_numpy(pixels[region]) / 255, site)
    pixels[region] = (255 * noised.clamp(0, 1)).round().byte().numpy()
    return Image.fromarray(pixels)
