"""Arrays as fitting and scoring share them: their types, their tables and their normalizations."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]


class Columns:
    """The base of a dataclass whose fields are all arrays with a row for each image."""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The rows of each part, one after another."""
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def rows(self, selection: Array | slice) -> Self:
        return type(self)(*(column[selection] for column in vars(self).values()))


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


class Statistics:
    """`load` reads a group from a bundle, or fits it. A recipe pays only for the groups it uses."""

    def __init__(self, load: Callable[[str], Tensors]) -> None:
        self.load = load
        self.loaded: dict[str, Tensors] = {}

    def __getitem__(self, group: str) -> Tensors:
        if group not in self.loaded:
            self.loaded[group] = self.load(group)
        return self.loaded[group]
