"""The sum of zzᵀ over rows z, in memory that follows the smaller of rows and features."""

from collections.abc import Sequence

import numpy as np

from sircplus.arrays import Array
from sircplus.errors import UsageError

# The largest matrix that is decomposed has this many numbers on each side, or as many in all.
_WIDEST = 8_192
# Features are float32: directions with less than this share of the largest variance are rounding.
_VARIANCE_CUTOFF = 1e-10


def check_width(name: str, length: int, images: int) -> None:
    """Refuse a network whose statistics would take too much memory and time."""
    most = _WIDEST**2 // length
    if length > _WIDEST and images > most:
        raise UsageError(
            f"{name} passes {length:,} features to its last layer. With more than {_WIDEST:,}, "
            f"features × images is limited to {_WIDEST**2:,}: give at most {most:,} images in "
            f"each of --train and --val, not {images:,}, or pool before the last layer."
        )


class Scatter:
    """Holds the rows themselves while they are few, and then the matrix."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._rows = [np.empty((0, length))]
        self._matrix: Array | None = None
        self.trace = 0.0

    def add(self, rows: Array) -> None:
        """`rows` are float64."""
        self.trace += float(np.vdot(rows, rows))
        if self._matrix is not None:
            self._matrix += rows.T @ rows
            return
        self._rows.append(rows)
        if self._length <= min(_WIDEST, 2 * sum(map(len, self._rows))):
            held, self._rows = np.concatenate(self._rows), []
            self._matrix = held.T @ held

    def spectrum(
        self, plus: Sequence[Array] = (), minus: Sequence[Array] = (), floor: float = 0.0
    ) -> tuple[Array, Array]:
        """Eigenvalues above rounding, largest first, and their eigenvectors as rows.

        They are those of the sum with the rows in `plus` added and those in `minus` taken away.
        """
        rows = np.vstack([np.empty((0, self._length)), *self._rows, *plus, *minus])
        signs = np.ones(len(rows))
        signs[len(rows) - sum(len(np.atleast_2d(part)) for part in minus) :] = -1
        if self._matrix is None:
            basis, coordinates = np.linalg.qr(rows.T)
            values, vectors = np.linalg.eigh(coordinates * signs @ coordinates.T)
            vectors = basis @ vectors
        else:
            values, vectors = np.linalg.eigh(self._matrix + rows.T * signs @ rows)
        kept = np.flatnonzero(values > max(floor, _VARIANCE_CUTOFF * values[-1], 0))[::-1]
        return values[kept], vectors.T[kept]
