"""`--outliers`: further secondary scores, from examples of what should be refused."""

from dataclasses import dataclass

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.errors import UsageError
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.recipes import fit_secondary
from sircplus_calibration.run_log import RunLog

NEAREST, DIRECTION = KNOWN_SCORES = ("known_outliers", "known_direction")
# Every request is compared with each example.
MAX_EXAMPLES = 500

# (μ − a)/σ and bσ
_GATES = {NEAREST: (1.75, 1.0), DIRECTION: (2.0, 3.0)}
# The direction costs a little on outliers of other kinds, so it must clearly help on these.
_DIRECTION_GAIN = 0.15
_FEWEST_FOR_DIRECTION = 20
_ORDINARY_QUANTILE = 0.25


def usable_examples(examples: Features, validation_digests: Array, log: RunLog) -> Features:
    distinct = examples.rows(np.unique(examples.digests, return_index=True)[1])
    own = distinct.rows(~np.isin(distinct.digests, validation_digests))
    if not len(own):
        raise UsageError("Every image in --outliers is also in --val.")
    if len(own) < len(distinct):
        log.warn(
            f"{len(distinct) - len(own):,} image(s) in --outliers are in --val, and were ignored."
        )
    if len(own) > MAX_EXAMPLES:
        log.note(f"Of {len(own):,} outliers, a random {MAX_EXAMPLES} are used.")
    return own.rows(slice(MAX_EXAMPLES))


def left_out(examples: ScoreTable, known: Tensors) -> ScoreTable:
    """Each example's scores as if only the other examples had been given."""
    similarities = known["embeddings"] @ known["embeddings"].T
    np.fill_diagonal(similarities, -1)
    return ScoreTable(examples | {NEAREST: -similarities.max(axis=1), DIRECTION: known["left_out"]})


@dataclass(frozen=True)
class KnownOutliers:
    """`validation` holds the unreserved rows only, and `examples` comes from `left_out`."""

    base: Recipe
    validation: ScoreTable
    correct: Array
    examples: ScoreTable

    def choose(self) -> tuple[tuple[str, ...], str]:
        """The scores to add, and why. The direction is for outliers that resemble a class."""
        before, nearest, both = (self._accepted(KNOWN_SCORES[:count]) for count in range(3))
        helps = (
            len(self.examples[NEAREST]) >= _FEWEST_FOR_DIRECTION
            and both <= nearest - _DIRECTION_GAIN
        )
        names = KNOWN_SCORES if helps else (NEAREST,)
        return names, (
            f"Added {' and '.join(names)}. Each left out, {both if helps else nearest:.0%} of "
            f"the outliers are accepted at 95% recall, against {before:.0%} without."
        )

    def recipe(self, names: tuple[str, ...]) -> Recipe:
        added = (
            fit_secondary(
                name, self.validation[name], offset=_GATES[name][0], slope=_GATES[name][1]
            )
            for name in names
        )
        secondaries = (*(self.base.secondaries or ()), *filter(None, added))
        return self.base.model_copy(update={"secondaries": secondaries})

    def look_ordinary(self, names: tuple[str, ...]) -> Array:
        """Which examples outscore a quarter of the correctly classified images."""
        return self._reach(names, _ORDINARY_QUANTILE)

    def _accepted(self, names: tuple[str, ...]) -> float:
        return float(self._reach(names, 0.05).mean())

    def _reach(self, names: tuple[str, ...], quantile: float) -> Array:
        recipe = self.recipe(names)
        usual = recipe.apply(self.validation)["confidence"][self.correct]
        reached: Array = recipe.apply(self.examples)["confidence"] >= np.quantile(usual, quantile)
        return reached
