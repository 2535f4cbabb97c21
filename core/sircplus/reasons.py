"""What caused a rejection.

Confidence is certainty less the penalty for being unfamiliar. Hard images of a known class lose
some of both, so a large penalty alone does not make `unfamiliar` the cause.
"""

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Usual
from sircplus.chance import KNOWN_SHARE
from sircplus.decision import Decisions
from sircplus.scores import SCORES
from sircplus.scores.recipe import Recipe


def strangeness(recipe: Recipe, columns: Tensors) -> Array:
    """Orders images from familiar to unfamiliar, also for a recipe of one score."""
    return recipe.unfamiliarity(columns) if recipe.secondaries else -columns["confidence"]


def fit_usual(recipe: Recipe, validation: Tensors, threshold: float) -> Usual:
    """Summarize the last stage's validation columns, for `reasons` to compare with."""
    confidence, penalty = validation["confidence"], recipe.unfamiliarity(validation)
    answered = confidence >= min(threshold, confidence.max())
    return Usual(
        primary=float(np.median((confidence + validation["penalty"])[answered])),
        disagreement=float(np.median(recipe.disagreement(validation)[answered])),
        unfamiliarity=float(np.median(penalty[answered])),
        unfamiliarity_limit=float(np.quantile(penalty, KNOWN_SHARE)),
    )


def reasons(decisions: Decisions, recipe: Recipe, usual: Usual, columns: Tensors) -> Array:
    """Why each image is rejected, from the last stage's columns. Empty where it is accepted."""
    cause = np.where(_unfamiliar(recipe, usual, columns), "unfamiliar", "uncertain")
    return np.where(decisions.withheld, "always_review", np.where(decisions.accepted, "", cause))


def disputed(recipe: Recipe, usual: Usual, columns: Tensors) -> Array:
    """Where another model's doubt cost more confidence than the model's own."""
    penalty = recipe.disagreement(columns)
    own_doubt = usual.primary - (columns["confidence"] + columns["penalty"])
    found: Array = penalty - usual.disagreement > np.maximum(own_doubt, 0)
    return found


def _unfamiliar(recipe: Recipe, usual: Usual, columns: Tensors) -> Array:
    """Where that cost more confidence than doubt did, or goes beyond nearly all known images."""
    if not recipe.secondaries:
        return np.array(SCORES[recipe.primary].reads == "features")
    penalty = recipe.unfamiliarity(columns)
    doubt = np.maximum(usual.primary - usual.disagreement - (columns["confidence"] + penalty), 0)
    found: Array = (penalty - usual.unfamiliarity > doubt) | (penalty > usual.unfamiliarity_limit)
    return found
