"""The probes: generated image files, by which a machine checks its decoder, resizer and engine."""

import io
from functools import cache

import numpy as np
from PIL import Image

from sircplus.arrays import Array
from sircplus.images.decoding import decode_views
from sircplus.images.preprocessing import Preprocessing

# Wide and tall, enlarged and reduced, and one that is large enough to be decoded at half size.
_SIZES = ((500, 375), (333, 500), (97, 64), (256, 256), (400, 300), (900, 701))


def probe_pixels(*views: Preprocessing) -> Array:
    """The last of these views of each probe."""
    return np.stack([decode_views(file, views)[-1] for file in probe_files()])


@cache
def probe_files() -> list[bytes]:
    """JPEGs of clouds with detail at every scale, which drive a network much as photographs do."""
    generator, files = np.random.default_rng(0), []
    for size in _SIZES:
        light, *tints = (_cloud(size, generator) for _ in range(4))
        values = 120 + 70 * (light[..., None] + 0.4 * np.stack(tints, axis=-1))
        Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return files


def _cloud(size: tuple[int, int], generator: np.random.Generator) -> Array:
    total = np.zeros(size[::-1])
    for cells in (2, 4, 8, 16, 32, 64):
        grid = Image.fromarray(generator.normal(size=(cells, cells)).astype(np.float32))
        total += np.asarray(grid.resize(size, Image.Resampling.BICUBIC)) / cells**0.5
    return total
