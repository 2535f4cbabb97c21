"""`--outliers`: further secondary scores, from examples of what should be refused."""

from pathlib import Path

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.errors import UsageError
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.recipes import fit_secondary
from sircplus_calibration.run_log import RunLog, logger, name_images

NEAREST, DIRECTION = KNOWN_SCORES = ("known_outliers", "known_direction")
# Every request is compared with each example.
MAX_EXAMPLES = 500

# (μ − a)/σ and bσ
_GATES = {NEAREST: (1.75, 1.0), DIRECTION: (2.0, 3.0)}
_FEWEST_FOR_DIRECTION = 20


def usable_examples(
    examples: Features, paths: list[Path], validation_digests: Array, log: RunLog
) -> Features:
    """The distinct outliers that are not also validation images, up to `MAX_EXAMPLES`."""
    distinct = examples.rows(np.unique(examples.digests, return_index=True)[1])
    own = distinct.rows(~np.isin(distinct.digests, validation_digests))
    if not len(own):
        raise UsageError("Every image in --outliers is also in --val.")
    if len(own) < len(distinct):
        name_images(
            "Also in --val", [paths[at] for at in np.setdiff1d(distinct.positions, own.positions)]
        )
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


def with_known_scores(base: Recipe, validation: ScoreTable, example_count: int) -> Recipe:
    """`base` and the scores that the examples support. `validation` holds unreserved rows only."""
    names = KNOWN_SCORES if example_count >= _FEWEST_FOR_DIRECTION else (NEAREST,)
    added = (
        fit_secondary(name, validation[name], offset=_GATES[name][0], slope=_GATES[name][1])
        for name in names
    )
    secondaries = (*(base.secondaries or ()), *filter(None, added))
    return base.model_copy(update={"secondaries": secondaries})


def reach(
    recipe: Recipe, examples: ScoreTable, validation: ScoreTable, correct: Array, share: float
) -> Array:
    """Which examples outscore that share of the correctly classified images."""
    usual = recipe.apply(validation)["confidence"][correct]
    reached: Array = recipe.apply(examples)["confidence"] >= np.quantile(usual, share)
    return reached


def point_out_ordinary(paths: list[Path], log: RunLog) -> None:
    """Name the examples that may have been filed under --outliers by mistake."""
    for path in sorted(paths):
        logger.info("Looks like an ordinary image: %r", str(path))
    if paths:
        log.warn(
            f"{len(paths):,} image(s) in --outliers look like ordinary images of a class. "
            "If they are, remove them: images like them will be rejected more often."
        )
