"""Percentile intervals, from resampling the ID images and each OOD set on its own."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import Rate
from sircplus.parallel import threaded_map

Key = TypeVar("Key")

_FEWEST_DRAWS, _MOST_DRAWS = 200, 500
_IMAGES_DRAWN = 10_000_000
_IMAGES_PER_BLOCK = 50_000  # a block's arrays stay in the processor's cache


def draw_count(images: int) -> int:
    """Large sets get fewer draws: their intervals are narrow, and each draw costs more."""
    return min(_MOST_DRAWS, max(_FEWEST_DRAWS, _IMAGES_DRAWN // images))


def resampled_counts(sets: Array, draws: int, seed: int = 0) -> Array:
    """How often each draw holds each image. Each set keeps its size."""
    members = [np.flatnonzero(sets == number) for number in np.flatnonzero(np.bincount(sets))]
    random, counts = np.random.default_rng(seed), np.empty((draws, len(sets)))
    for row in counts:
        picks = [random.choice(images, len(images)) for images in members]
        row[:] = np.bincount(np.concatenate(picks), minlength=len(sets))
    return counts


def with_intervals(
    measure: Callable[[Array], dict[Key, Array]], sets: Array, threads: int = 1
) -> dict[Key, Rate | None]:
    """`measure` takes counts of draws × images, and gives each figure for each draw."""
    draws, step = draw_count(len(sets)), max(1, _IMAGES_PER_BLOCK // len(sets))

    def block(start: int) -> dict[Key, Array]:
        return measure(resampled_counts(sets, min(step, draws - start), seed=start))

    observed = measure(np.ones((1, len(sets))))
    blocks = list(threaded_map(block, range(0, draws, step), threads))
    return {
        key: _interval(float(value[0]), np.concatenate([block[key] for block in blocks]))
        for key, value in observed.items()
    }


def _interval(value: float, draws: Array) -> Rate | None:
    if np.isnan(value):
        return None
    low, high = np.nanquantile(draws, [0.025, 0.975]).tolist()
    return Rate(value=tidy(value), low=tidy(low), high=tidy(high))


def tidy(value: float | Array) -> float:
    """Without the rounding of long sums, which would put a perfect AUROC just above 1."""
    return round(float(value), 10) + 0.0
