"""Outliers made from ID images, on which a cascade's exit is checked."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from sircplus.arrays import Array, Tensors
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.table import SYNTHETIC, block

Random = np.random.Generator

_PER_KIND, _SOURCE_IMAGES = 100, 300


def synthetic_block(validation: Tensors, extraction: Extraction) -> Tensors:
    """The table's rows for outliers of every kind, made from the first of its fitting rows."""
    rows = np.flatnonzero(~validation["held_out"])[:_SOURCE_IMAGES]
    images = extraction.pixels(validation["images"][rows].tolist())
    random = np.random.default_rng(0)
    kinds = np.repeat(np.arange(len(MAKERS)), _PER_KIND)
    sources = np.concatenate(
        [np.resize(random.permutation(len(images)), _PER_KIND) for _ in MAKERS]
    )
    pixels = [
        MAKERS[kind](images[source], random) for kind, source in zip(kinds, sources, strict=True)
    ]
    return block(SYNTHETIC, pixels, parents=rows[sources])


def _jigsaw(image: Array, random: Random) -> Array:
    count = min(8, *image.shape[:2])
    height, width, channels = image.shape[0] // count, image.shape[1] // count, image.shape[2]
    grid = image[: count * height, : count * width].reshape(count, height, count, width, channels)
    tiles = random.permutation(grid.swapaxes(1, 2).reshape(-1, height, width, channels))
    mixed = tiles.reshape(count, count, height, width, channels).swapaxes(1, 2)
    return _resized(mixed.reshape(count * height, count * width, channels), image.shape)


def _texture(image: Array, random: Random) -> Array:
    return _mirrored(_patch(image, 6, random), image.shape)


def _zoom(image: Array, random: Random) -> Array:
    return _resized(np.rot90(_patch(image, 3, random), int(random.integers(1, 4))), image.shape)


def _kaleidoscope(image: Array, random: Random) -> Array:
    height, width, _ = image.shape
    turned = np.rot90(image, 2 * int(random.integers(2)))
    return _mirrored(turned[: (height + 1) // 2, : (width + 1) // 2], image.shape)


def _warp(image: Array, random: Random) -> Array:
    size = np.array(image.shape[:2])[:, None, None]
    field = _resized(random.normal(0, 0.12, (6, 6, 2)).astype(np.float32), image.shape)
    moved = np.indices(image.shape[:2]) + np.rint(field.transpose(2, 0, 1) * size).astype(int)
    moved %= 2 * size
    rows, columns = np.minimum(moved, 2 * size - 1 - moved)  # reflected at the edges
    warped: Array = image[rows, columns]
    return warped


def _poster(image: Array, random: Random) -> Array:
    """Three flat colours on a warped outline, which stands in for drawings and logos."""
    height, width, channels = image.shape
    grey = _warp(image, random).mean(axis=2, keepdims=True).astype(np.uint8)
    blurred = _resized(_resized(grey, (max(7, height // 4), max(7, width // 4))), image.shape)[
        ..., 0
    ]
    colours = random.integers(256, size=(3, channels), dtype=np.uint8)
    poster: Array = colours[np.digitize(blurred, np.quantile(blurred, [0.3, 0.6]))]
    return poster


MAKERS: tuple[Callable[[Array, Random], Array], ...] = (
    *(_jigsaw, _texture, _zoom),
    *(_kaleidoscope, _warp, _poster),
)


def _resized(image: Array, shape: tuple[int, ...]) -> Array:
    planes = (Image.fromarray(plane) for plane in image.transpose(2, 0, 1))
    size = (shape[1], shape[0])
    return np.dstack([np.asarray(plane.resize(size, Image.Resampling.BICUBIC)) for plane in planes])


def _patch(image: Array, parts: int, random: Random) -> Array:
    height, width = (max(1, side // parts) for side in image.shape[:2])
    top, left = random.integers((image.shape[0] - height + 1, image.shape[1] - width + 1))
    return image[top : top + height, left : left + width]


def _mirrored(patch: Array, shape: tuple[int, ...]) -> Array:
    growth = [(0, whole - part) for whole, part in zip(shape, patch.shape, strict=True)]
    return np.pad(patch, growth, mode="symmetric")
