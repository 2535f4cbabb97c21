"""What caused a rejection.

Confidence is certainty less the penalty for being unfamiliar. Hard images of a known class lose
some of both, so a large penalty alone does not make `unfamiliar` the cause.
"""

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Usual, Variant
from sircplus.decision import Decisions
from sircplus.scores import SCORES
from sircplus.scores.recipe import Recipe

KNOWN_SHARE = 0.98


def unfamiliarity(recipe: Recipe, columns: Tensors) -> Array:
    """The part of the penalty that is for being unlike the known images."""
    return columns["penalty"] - disagreement(recipe, columns)


def disagreement(recipe: Recipe, columns: Tensors) -> Array:
    """The part of the penalty that is another model's doubt about the predicted class."""
    total = np.zeros(len(columns["penalty"]))
    for secondary in recipe.secondaries or ():
        if secondary.measures == "agreement":
            total += secondary.penalty(columns[secondary.name])
    return total


def strangeness(recipe: Recipe, columns: Tensors) -> Array:
    """Orders images from familiar to unfamiliar, also for a recipe of one score."""
    return unfamiliarity(recipe, columns) if recipe.secondaries else -columns["confidence"]


def fit_usual(recipe: Recipe, validation: Tensors, threshold: float) -> Usual:
    """From the last stage's columns."""
    confidence, penalty = validation["confidence"], unfamiliarity(recipe, validation)
    answered = confidence >= min(threshold, confidence.max())
    return Usual(
        primary=float(np.median((confidence + validation["penalty"])[answered])),
        disagreement=float(np.median(disagreement(recipe, validation)[answered])),
        unfamiliarity=float(np.median(penalty[answered])),
        unfamiliarity_limit=float(np.quantile(penalty, KNOWN_SHARE)),
    )


def reasons(decisions: Decisions, variant: Variant, usual: Usual | None, columns: Tensors) -> Array:
    """Why each image is rejected, from the last stage's columns. Empty where it is accepted."""
    cause = np.where(_unfamiliar(variant, usual, columns), "unfamiliar", "uncertain")
    return np.where(decisions.withheld, "always_review", np.where(decisions.accepted, "", cause))


def disputed(recipe: Recipe, usual: Usual | None, columns: Tensors) -> Array:
    """Where another model's doubt cost more confidence than the model's own."""
    penalty = disagreement(recipe, columns)
    if usual is None:
        return np.zeros(len(penalty), bool)
    own_doubt = usual.primary - (columns["confidence"] + columns["penalty"])
    found: Array = penalty - usual.disagreement > np.maximum(own_doubt, 0)
    return found


def _unfamiliar(variant: Variant, usual: Usual | None, columns: Tensors) -> Array:
    """Where that cost more confidence than doubt did, or goes beyond nearly all known images."""
    recipe = variant.recipe
    if not recipe.secondaries:
        return np.array(SCORES[recipe.primary].reads == "features")
    penalty = unfamiliarity(recipe, columns)
    if usual is None:  # format 1
        return penalty > (variant.unfamiliar_penalty or 0)
    doubt = np.maximum(usual.primary - usual.disagreement - (columns["confidence"] + penalty), 0)
    found: Array = (penalty - usual.unfamiliarity > doubt) | (penalty > usual.unfamiliarity_limit)
    return found
