"""The table: a row for each image that the members score, with its role, label and hash."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.stored_scores import UNLABELLED, CalibrationRows, StoredScores
from sircplus.scores.recipe import ScoreTable

# The roles, in the order of their rows. Each is also the heading that a bundle stores them under.
VALIDATION, OUTLIER, SYNTHETIC, PROBE = _STORED = "validation", "unknown", "outliers", "probes"
# An outlier from reviewers that is no fair sample of OOD traffic. It teaches, and is not stored.
REVIEWED = "reviewed"
NO_ROW = -1

# With fewer images than this, half of them could neither fit a recipe nor test a guarantee.
FEWEST_TO_HOLD_OUT = 60
# From fewer images, σ is noise or zero.
FEWEST_ROWS = 5


@dataclass(frozen=True)
class Table:
    """Validation rows come first, in the order of their hashes, so file names do not matter.

    An image is a path, or pixels. A row that is carried over from an earlier bundle has none, and
    `carried` is its place among that bundle's rows of the same role. A synthetic outlier's parent
    is the validation row that it was made from.

    Training images can be millions, so they are streamed and have no rows. `others` holds their
    hashes, and those of every other image that must never become a validation image.
    """

    roles: Array
    images: Array
    digests: Array
    labels: Array
    held_out: Array
    parents: Array
    carried: Array
    others: Array
    training_count: int

    @classmethod
    def of(cls, blocks: Iterable[Tensors], others: Array, training_count: int) -> Self:
        """Join blocks of rows, each from `block`."""
        return cls(**ScoreTable.join(list(blocks)), others=others, training_count=training_count)

    def __len__(self) -> int:
        return len(self.roles)

    @cached_property
    def validation(self) -> Array:
        return np.isin(self.roles, VALIDATION)

    @cached_property
    def fitting(self) -> Array:
        """The validation rows that may shape a member: those outside the hold-out."""
        return np.logical_and(self.validation, ~self.held_out)

    @cached_property
    def outliers(self) -> Array:
        return np.isin(self.roles, (OUTLIER, REVIEWED))

    @cached_property
    def new(self) -> Array:
        """The rows that have an image, on which a graph can run."""
        return np.isin(self.carried, NO_ROW)

    @cached_property
    def rows(self) -> CalibrationRows:
        """The validation rows, as a bundle stores them."""
        at = self.validation
        return CalibrationRows(self.digests[at], self.labels[at], self.held_out[at], self.others)

    @property
    def surely_fitting(self) -> Array:
        """Three quarters of the fitting rows, which a few more images would not hold out."""
        rows = np.flatnonzero(self.fitting)
        return rows[np.argsort(_lots(self.digests[rows]))][: len(rows) - len(rows) // 4]

    def correct(self, predicted: Array) -> Array:
        """Which rows are classified rightly. Without labels, all count as such."""
        return predicted == self.labels if self.rows.labelled else np.ones(len(self), bool)

    def by_role(self, columns: Tensors) -> StoredScores:
        """Split columns that have an entry for each row, as a bundle stores them."""
        parts = {role: self.roles == role for role in _STORED}
        table = ScoreTable(columns)
        return StoredScores(**{r: table.rows(at) if at.any() else {} for r, at in parts.items()})

    def merged(self, new: Tensors, stored: StoredScores) -> ScoreTable:
        """Columns for every row, from those of the new rows and those of the earlier bundle."""
        parts, places = [new], [np.flatnonzero(self.new)]
        for role in np.unique(self.roles[~self.new]):
            places.append(np.flatnonzero(~self.new & (self.roles == role)))
            parts.append(ScoreTable(getattr(stored, role)).rows(self.carried[places[-1]]))
        return ScoreTable.join(parts).rows(np.concatenate(places).argsort())


def block(
    role: str | Array, images: Iterable[Path | Array | None], **columns: Array | int
) -> Tensors:
    """Rows for `Table.of`. The keywords are those of its columns that apply to them."""
    held = np.fromiter(images, object)
    blank = {"digests": 0, "labels": UNLABELLED, "held_out": False}
    values = {"roles": role, **blank, "parents": NO_ROW, "carried": NO_ROW, **columns}
    return {name: np.broadcast_to(v, len(held)) for name, v in values.items()} | {"images": held}


def by_group(keys: Array, score: Callable[[Array], Tensors]) -> ScoreTable:
    """Score each group of rows with one key, given its mask, and put the rows back in order.

    Rounding depends on a row's batch. With each role apart, no score depends on another role.
    """
    parts = [score(keys == key) for key in np.unique(keys)]
    return ScoreTable.join(parts).rows(keys.argsort(kind="stable").argsort())


def hold_out(digests: Array, eligible: Array) -> Array:
    """Mark half of the rows, if there are enough, from among those that have shaped nothing yet."""
    free, held_out = np.flatnonzero(eligible), np.zeros(len(digests), bool)
    count = len(digests) // 2 if len(digests) >= FEWEST_TO_HOLD_OUT else 0
    held_out[free[np.argsort(-_lots(digests[free]))[:count]]] = True
    return held_out


def _lots(digests: Array) -> Array:
    """The highest are held out. Not by the whole hash, since a group is known by its lowest."""
    return digests & 0xFFFF_FFFF
