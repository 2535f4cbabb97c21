"""The SIRC paper's Noise set: Gaussian pixels, at a scale and contrast that vary by image."""

import numpy as np
from PIL import Image

SIDE = 256


def noise_image(index: int) -> Image.Image:
    """Generate one image of the set. The index is its seed."""
    random = np.random.default_rng(index)
    width = random.integers(2, SIDE, endpoint=True)
    values = random.normal(0.5, random.normal() ** 2, (width, width, 3))
    pixels = np.rint(255 * values.clip(0, 1)).astype(np.uint8)
    return Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.LANCZOS)
