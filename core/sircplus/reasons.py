"""What caused a rejection.

Confidence is certainty less the penalty for being unfamiliar. Hard images of a known class lose
some of both, so a large penalty alone does not make `unfamiliar` the cause.
"""

import math
from collections.abc import Sequence

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Usual
from sircplus.chance import KNOWN_SHARE
from sircplus.decision import Decisions
from sircplus.prediction import ClassProbability, Reason
from sircplus.scores import SCORES
from sircplus.scores.recipe import Recipe

# A class is a rival if it has at least this much of the likeliest one's probability.
_RIVAL = 0.2
_MOST_NAMED = 3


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


def explain(
    reason: Reason,
    top_k: Sequence[ClassProbability],
    chance_right: float | None,
    *,
    less_familiar_than: float,
    disputed: bool,
) -> str:
    """Say why an image was rejected.

    `less_familiar_than` is the share of known images that look more familiar than this one.
    `disputed` means that the second opinion does not back the model's class.
    """
    best = top_k[0]
    if reason == "always_review":
        return f"Every answer of “{best.label}” goes to a person."
    if reason == "unfamiliar":
        share = math.floor(100 * less_familiar_than)
        known = "any of the" if share == 100 else f"{share}% of the"
        return f"The image is more unusual than {known} known images."
    rivals = [top for top in top_k[:_MOST_NAMED] if top.probability >= _RIVAL * best.probability]
    if len(rivals) > 1:
        *others, last = (f"“{top.label}” ({top.probability:.0%})" for top in rivals)
        also = f" The second opinion does not back “{best.label}” either." if disputed else ""
        return f"The model is torn between {', '.join(others)} and {last}.{also}"
    if disputed:
        return f"The model says “{best.label}”, but the second opinion does not back that."
    leaning = f"The model favours “{best.label}” over “{top_k[1].label}”"
    if chance_right is None:
        return f"{leaning}, but not clearly enough."
    wrong = 1 - chance_right
    often = f"{wrong:.0%}" if wrong >= 0.01 else "under 1%"
    return f"{leaning}, but not clearly enough: {often} of such answers are wrong."
