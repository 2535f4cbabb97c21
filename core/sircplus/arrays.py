"""Array aliases and the normalizations that fitting and scoring share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]


def unit_rows(rows: Array) -> Array:
    """Scale each row to length one. A zero row stays zero."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    scaled: Array = rows / np.where(lengths > 0, lengths, 1)
    return scaled


def embed(directions: Array, embedding: Tensors) -> Array:
    """Unit features, centred, with their strongest axes damped, and made unit again.

    Those few axes would otherwise decide every cosine.
    """
    centred = directions - embedding["centre"]
    axes = embedding["axes"]
    return unit_rows(centred - (centred @ axes.T * embedding["damping"]) @ axes)
