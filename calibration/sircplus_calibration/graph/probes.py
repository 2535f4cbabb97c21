"""Synthetic inputs whose outputs show whether other hardware computes the same thing."""

import numpy as np
from PIL import Image

from sircplus.arrays import Array
from sircplus.images.preprocessing import Preprocessing

PROBE_COUNT = 6


def probe_pixels(preprocessing: Preprocessing) -> Array:
    """Clouds with detail at every scale, which drive a network much as photographs do."""
    generator = np.random.default_rng(0)
    height, width, channels = preprocessing.shape

    def cloud() -> Array:
        total = np.zeros((height, width))
        for cells in (2, 4, 8, 16, 32, 64):
            grid = Image.fromarray(generator.normal(size=(cells, cells)).astype(np.float32))
            total += np.asarray(grid.resize((width, height), Image.Resampling.BICUBIC)) / cells**0.5
        return total

    probes = [
        cloud()[..., None] + 0.4 * np.stack([cloud() for _ in range(channels)], axis=-1)
        for _ in range(PROBE_COUNT)
    ]
    pixels: Array = np.clip(120 + 70 * np.stack(probes), 0, 255).astype(np.uint8)
    return pixels
