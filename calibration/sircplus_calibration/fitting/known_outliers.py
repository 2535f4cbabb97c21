"""`--outliers`: one more secondary score, from examples of what should be refused."""

import numpy as np

from sircplus.arrays import Array
from sircplus.errors import UsageError
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.features.extraction import Features
from sircplus_calibration.fitting.recipes import fit_secondary
from sircplus_calibration.journal import Journal

KNOWN_SCORE = "known_outliers"
# Every request is compared with each example.
MAX_EXAMPLES = 500

_OFFSET = 1.75
_ORDINARY_QUANTILE = 0.25


def usable_examples(examples: Features, validation_digests: Array, journal: Journal) -> Features:
    distinct = examples.rows(np.unique(examples.digests, return_index=True)[1])
    own = distinct.rows(~np.isin(distinct.digests, validation_digests))
    if not len(own):
        raise UsageError("Every image in --outliers is also in --val.")
    if len(own) < len(distinct):
        journal.warn(
            f"{len(distinct) - len(own):,} image(s) in --outliers are in --val, and were ignored."
        )
    if len(own) > MAX_EXAMPLES:
        journal.note(f"Of {len(own):,} outliers, a random {MAX_EXAMPLES} are used.")
    return own.rows(slice(MAX_EXAMPLES))


def with_known_outliers(recipe: Recipe, validation: ScoreTable) -> Recipe:
    secondary = fit_secondary(KNOWN_SCORE, validation[KNOWN_SCORE], offset=_OFFSET)
    secondaries = (*(recipe.secondaries or ()), *filter(None, [secondary]))
    return recipe.model_copy(update={"secondaries": secondaries})


def look_ordinary(
    recipe: Recipe, examples: ScoreTable, embeddings: Array, correct_confidence: Array
) -> Array:
    """Which examples, judged by the other ones alone, outscore a quarter of correct images."""
    similarities = embeddings @ embeddings.T
    np.fill_diagonal(similarities, -1)
    left_out = ScoreTable(examples | {KNOWN_SCORE: -similarities.max(axis=1)})
    usual = np.quantile(correct_confidence, _ORDINARY_QUANTILE)
    ordinary: Array = recipe.apply(left_out)["confidence"] > usual
    return ordinary
