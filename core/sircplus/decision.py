"""The decision rule, on arrays. Serving, calibration and evaluation all use these functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Variant
from sircplus.scores import SCORES


def exits_early(first_confidence: Array, exit_confidence: float | None) -> Array:
    """Where a cascade's first stage answers."""
    return first_confidence >= (np.inf if exit_confidence is None else exit_confidence)


def lifted(first_confidence: Array, exit_confidence: float, threshold: float) -> Array:
    """An early exit's confidence on the last stage's scale: in order, and never rejected."""
    return threshold + (first_confidence - exit_confidence)


def is_unfamiliar(variant: Variant, penalty: Array) -> Array:
    """Where a rejection would be for the reason `unfamiliar` rather than `uncertain`."""
    recipe = variant.recipe
    if not recipe.secondaries:
        return np.full(len(penalty), SCORES[recipe.primary].evidence == "features")
    return penalty > variant.unfamiliar_penalty


@dataclass(frozen=True)
class Decisions:
    """What the service would answer for images that every stage has scored."""

    stage: Array
    predicted: Array
    confidence: Array
    accepted: Array


def decide(stages: Sequence[Tensors], threshold: float, exit_confidence: float | None) -> Decisions:
    """`stages` holds the columns `confidence` and `predicted` of each stage."""
    first, last = stages[0], stages[-1]
    early = exits_early(first["confidence"], exit_confidence)
    confidence = last["confidence"].copy()
    if exit_confidence is not None:
        confidence[early] = lifted(first["confidence"][early], exit_confidence, threshold)
    return Decisions(
        stage=np.where(early, 0, len(stages) - 1),
        predicted=np.where(early, first["predicted"], last["predicted"]),
        confidence=confidence,
        accepted=confidence >= threshold,
    )
