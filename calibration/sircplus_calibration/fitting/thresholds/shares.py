"""The threshold that accepts a given share of new images."""

import math
from fractions import Fraction

import numpy as np

from sircplus.arrays import Array
from sircplus.errors import UsageError


class UnreachableTargetError(UsageError):
    """The validation data cannot support the target."""


def rows_needed(share: float) -> int:
    """The fewest rows from which `share_threshold` can promise this share."""
    return math.ceil(1 / (1 - Fraction(str(share)))) - 1


def share_threshold(confidences: Array, share: float, what: str = "images") -> float:
    """The ⌊(1 − share)(n + 1)⌋-th smallest value: a new one reaches it with probability ≥ share."""
    # In exact fractions: in floating point ⌊(1 − 0.9)·100⌋ is 9.
    rank = math.floor((1 - Fraction(str(share))) * (len(confidences) + 1))
    if rank < 1:
        most = 100 * len(confidences) // (len(confidences) + 1) / 100
        raise UnreachableTargetError(
            f"A threshold that accepts {100 * share:g}% needs at least {rows_needed(share)} {what} "
            f"in --val, and there are {len(confidences)}. Add images (a few hundred give a steady "
            f"threshold), or ask for at most {most:g}."
        )
    return float(np.partition(confidences, rank - 1)[rank - 1])
