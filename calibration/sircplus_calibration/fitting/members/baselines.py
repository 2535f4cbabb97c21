"""The statistics of the published scores that `evaluate` compares, which no default reads."""

from collections.abc import Callable

import numpy as np

from sircplus.arrays import Tensors
from sircplus.scores.baselines import REACT_QUANTILE
from sircplus_calibration.fitting.members.training import TrainingSums


def groups(sums: TrainingSums) -> dict[str, Callable[[TrainingSums], Tensors]]:
    """The function that fits each group which these sums allow."""
    templates = {"templates": _templates} if sums.softmax_sums.size else {}
    return {"gaussians": _gaussians, "pnml": _pnml, "react": _react, **templates}


def _gaussians(sums: TrainingSums) -> Tensors:
    seen = sums.class_counts > 0
    means = sums.class_sums[seen] / sums.class_counts[seen, None]
    # Rounding is relative to the raw sums, which may dwarf the scatter within classes.
    scatters, axes = sums.outer.spectrum(
        minus=[np.sqrt(sums.class_counts[seen, None]) * means], floor=1e-13 * sums.outer.trace
    )
    whitening = axes / np.sqrt(scatters / sums.count)[:, None]
    centre = sums.mean
    whitened = (means - centre) @ whitening.T
    return {
        "centre": centre,
        "whitening": whitening,
        "whitened_means": whitened,
        "squared_lengths": np.square(whitened).sum(axis=1),
    }


def _pnml(sums: TrainingSums) -> Tensors:
    values, axes = sums.unit_spectrum
    return {"whitening": axes / np.sqrt(values)[:, None]}


def _react(sums: TrainingSums) -> Tensors:
    return {"ceiling": np.quantile(sums.sample.rows, [REACT_QUANTILE])}


def _templates(sums: TrainingSums) -> Tensors:
    totals = sums.softmax_sums.sum(axis=1, keepdims=True)
    predicted = totals[:, 0] > 0
    means = sums.softmax_sums[predicted] / totals[predicted]
    return {"log_means": np.log(np.maximum(means, 1e-300))}
