"""Which validation images may shape the recipe, and which are reserved."""

from dataclasses import dataclass

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import CalibrationRows
from sircplus.errors import UsageError
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.independence import Independence

# With fewer images than this, half of them could neither fit a recipe nor test a guarantee.
FEWEST_TO_RESERVE = 60
# From fewer images, σ is noise or zero.
FEWEST_ROWS = 5


@dataclass(frozen=True)
class Split:
    """The validation images that count, in the order of their hashes, so names do not matter.

    `left_out` has the hashes of the others, and `why_fewer` says why there are any.
    """

    positions: Array
    digests: Array
    labels: Array
    reserved: Array
    left_out: Array
    why_fewer: str

    @property
    def rows(self) -> CalibrationRows:
        """As a bundle stores them, but without the images of the other sets."""
        return CalibrationRows(self.digests, self.labels, self.reserved, np.empty(0, np.int64))

    @property
    def surely_unreserved(self) -> Array:
        """Three quarters of the unreserved rows, which a few more images would leave so."""
        rows = np.flatnonzero(~self.reserved)
        return rows[np.argsort(_lots(self.digests[rows]))][: len(rows) - len(rows) // 4]

    def align(self, features: Features) -> Features | None:
        """Another graph's rows for the same images; None if it failed on any of them."""
        if not np.isin(self.positions, features.positions).all():
            return None
        return features.rows(np.searchsorted(features.positions, self.positions))


def _lots(digests: Array) -> Array:
    """The highest are reserved. Not by the whole hash, since a group is known by its lowest."""
    return digests & 0xFFFF_FFFF


def reserve(digests: Array, unspent: Array) -> Array:
    """Half of the rows, if there are enough, from among those that have shaped nothing yet."""
    free, reserved = np.flatnonzero(unspent), np.zeros(len(digests), bool)
    count = len(digests) // 2 if len(digests) >= FEWEST_TO_RESERVE else 0
    reserved[free[np.argsort(-_lots(digests[free]))[:count]]] = True
    return reserved


def split_validation(
    features: Features, labels: Array, independence: Independence, spent: Array | None = None
) -> Split:
    """Reserve half of the images that count, if there are enough. `labels` are by position.

    `spent` has the positions of the images that chose the preprocessing. Their groups are never
    reserved.
    """
    kept, groups = independence.kept, independence.groups
    if len(kept) < FEWEST_ROWS:
        raise UsageError(
            f"--val has only {len(kept)} distinct readable image(s). Give a few hundred."
        )
    used = groups[np.isin(features.positions, () if spent is None else spent)]
    positions, digests = features.positions[kept], features.digests[kept]
    reserved = reserve(digests, ~np.isin(groups[kept], used))
    left_out = np.setdiff1d(features.digests, digests)
    why_fewer = independence.explained() if independence.findings else ""
    return Split(positions, digests, labels[positions], reserved, left_out, why_fewer)
