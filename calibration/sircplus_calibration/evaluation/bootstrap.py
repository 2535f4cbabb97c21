"""Metrics with bootstrap intervals, from resampling the ID images and each OOD set apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import Rate
from sircplus.parallel import threaded_map
from sircplus_calibration.evaluation.metrics import Costs, Curve, Sweep
from sircplus_calibration.evaluation.results import SERVED, ScoreFigures, Separation

Key = TypeVar("Key")

_FEWEST_DRAWS, _MOST_DRAWS = 200, 500
_IMAGES_DRAWN = 10_000_000
_IMAGES_PER_BLOCK = 50_000  # a block's arrays stay in the processor's cache


def score_figures(
    sweeps: Mapping[str, Sweep],
    sets: Array,
    ood_names: Sequence[str],
    costs: Costs,
    threads: int = 1,
) -> dict[str, ScoreFigures]:
    """Compute every score's metrics. They share the draws, so differences have intervals too."""

    def measure(counts: Array) -> dict[tuple[str, str], Array]:
        found = {name: _headlines(sweep.curve(counts), costs) for name, sweep in sweeps.items()}
        for figures in found.values():
            figures["risk_at_95_minus_served"] = figures["risk_at_95"] - found[SERVED]["risk_at_95"]
        return {(name, key): values for name in found for key, values in found[name].items()}

    rates = with_intervals(measure, sets, threads)
    results = {}
    for name, sweep in sweeps.items():
        curve = sweep.curve()
        results[name] = ScoreFigures(
            **{figure: rate for (score, figure), rate in rates.items() if score == name},
            aurc=tidy(curve.aurc(costs)),
            augrc=tidy(curve.augrc(costs)),
            ood_sets={
                ood_name: _separation(sweep.curve_against(number))
                for number, ood_name in enumerate(ood_names, start=1)
            },
        )
    return results


def _headlines(curve: Curve, costs: Costs) -> dict[str, Array]:
    return {
        "wrong_auroc": curve.auroc(curve.wrong),
        "wrong_fpr_at_95": curve.fpr_at_95(curve.wrong),
        "ood_auroc": curve.auroc(curve.ood),
        "ood_fpr_at_95": curve.fpr_at_95(curve.ood),
        "risk_at_95": curve.risk_at_95(costs),
        "aurr": curve.aurr(costs),
    }


def _separation(curve: Curve) -> Separation:
    auroc, fpr = (
        None if np.isnan(value) else tidy(value)
        for value in (curve.auroc(curve.ood), curve.fpr_at_95(curve.ood))
    )
    return Separation(auroc=auroc, fpr_at_95=fpr)


def draw_count(images: int) -> int:
    """Choose the number of draws. Large sets get fewer, since their intervals are narrow."""
    return min(_MOST_DRAWS, max(_FEWEST_DRAWS, _IMAGES_DRAWN // images))


def resampled_counts(sets: Array, draws: int, seed: int = 0) -> Array:
    """Count how often each draw holds each image. Each set keeps its size."""
    members = [np.flatnonzero(sets == number) for number in np.flatnonzero(np.bincount(sets))]
    random, counts = np.random.default_rng(seed), np.empty((draws, len(sets)))
    for row in counts:
        picks = [random.choice(images, len(images)) for images in members]
        row[:] = np.bincount(np.concatenate(picks), minlength=len(sets))
    return counts


def with_intervals(
    measure: Callable[[Array], dict[Key, Array]], sets: Array, threads: int = 1
) -> dict[Key, Rate | None]:
    """Return each figure of `measure` with its 95% percentile interval.

    `measure` takes counts of draws × images, and gives each figure for each draw.
    """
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
    """Round off the error of long sums, which would put a perfect AUROC just above 1."""
    return round(float(value), 10) + 0.0
