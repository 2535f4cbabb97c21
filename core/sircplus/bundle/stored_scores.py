"""The scores that calibration leaves in a bundle, for percentiles, probes and retargeting."""

from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Precision
from sircplus.scores.recipe import Recipe

UNLABELLED = -1
_ROW_KEYS = ("validation", "labels", "reserved", "others")


@dataclass(frozen=True)
class StoredScores:
    """One variant's columns (`predicted`, `confidence`, `penalty`, its scores) for each set.

    `outliers` are synthetic. `unknown` are real images of no class, if calibration had any, each
    scored as if it had not been given. Only their `confidence` is read.
    """

    validation: Tensors
    outliers: Tensors
    probes: Tensors
    unknown: Tensors = field(default_factory=dict)

    @classmethod
    def unpack(cls, tensors: Tensors) -> Self:
        parts: dict[str, Tensors] = {part.name: {} for part in fields(cls)}
        for key, column in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = column
        return cls(**parts)

    def pack(self) -> Tensors:
        return {
            f"{part}/{name}": column
            for part, columns in vars(self).items()
            for name, column in columns.items()
        }


@dataclass(frozen=True)
class ScoredVariant:
    """One stage of an operating point, with the scores that its threshold is fitted on."""

    precision: Precision
    recipe: Recipe
    scores: StoredScores


@dataclass(frozen=True)
class CalibrationRows:
    """The calibration images, known only by a 64-bit hash of their preprocessed pixels.

    `labels` and `held_out` follow `validation`. A hold-out row has shaped no statistic or recipe.
    """

    validation: Array
    labels: Array
    held_out: Array
    others: Array

    @classmethod
    def unpack(cls, tensors: Tensors) -> Self:
        return cls(*(tensors[key] for key in _ROW_KEYS))

    def pack(self) -> Tensors:
        return dict(zip(_ROW_KEYS, vars(self).values(), strict=True))

    @property
    def labelled(self) -> bool:
        return bool((self.labels != UNLABELLED).any())

    def correct(self, predicted: Array) -> Array:
        """Which predictions are right. Without labels, all count as such."""
        return predicted == self.labels if self.labelled else np.ones(len(predicted), bool)
