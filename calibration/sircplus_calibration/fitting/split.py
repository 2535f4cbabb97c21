"""Which validation images may shape the recipe, and which are reserved."""

from dataclasses import dataclass

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import CalibrationRows
from sircplus.errors import UsageError
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.run_log import RunLog

# With fewer images than this, half of them could neither fit a recipe nor test a guarantee.
_FEWEST_TO_RESERVE = 60
_FEWEST = 5


@dataclass(frozen=True)
class Split:
    """The distinct validation images in the order of their hashes, so file names do not matter."""

    positions: Array
    digests: Array
    labels: Array
    reserved: Array

    @property
    def rows(self) -> CalibrationRows:
        """As a bundle stores them, but without the images of the other sets."""
        return CalibrationRows(self.digests, self.labels, self.reserved, np.empty(0, np.int64))

    def align(self, features: Features) -> Features | None:
        """Another graph's rows for the same images; None if it failed on any of them."""
        if not np.isin(self.positions, features.positions).all():
            return None
        return features.rows(np.searchsorted(features.positions, self.positions))


def split_validation(
    features: Features, labels: Array, log: RunLog, spent: Array | None = None
) -> Split:
    """Count each image once, and reserve half of them if there are enough.

    `spent` has the positions of the images that chose the preprocessing. They are never reserved.
    """
    digests, first = np.unique(features.digests, return_index=True)
    if repeats := len(features) - len(first):
        # A copy in the bank would make its twin look familiar, and tests assume independent rows.
        log.warn(f"{repeats:,} repeated validation image(s) were counted once.")
    if len(first) < _FEWEST:
        raise UsageError(
            f"--val has only {len(first)} distinct readable image(s). Give a few hundred."
        )
    positions = features.positions[first]
    used = features.digests[np.isin(features.positions, () if spent is None else spent)]
    free = np.flatnonzero(~np.isin(digests, used))
    count = min(len(free), len(first) // 2)
    reserved = np.zeros(len(first), bool)
    reserved[free[np.arange(1, count + 1) * min(len(free), 2 * count) // max(1, count) - 1]] = True
    return Split(
        positions, digests, labels[positions], reserved & (len(first) >= _FEWEST_TO_RESERVE)
    )
