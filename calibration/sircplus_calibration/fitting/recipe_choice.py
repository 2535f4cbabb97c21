"""Which recipe a model gets, from the options and its unreserved validation rows."""

from dataclasses import dataclass

from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.fitting.known_outliers import KNOWN_SCORES, KnownOutliers
from sircplus_calibration.fitting.recipes import fit_combination
from sircplus_calibration.fitting.score_names import (
    PAPER_RECIPE,
    PAPER_SECONDARIES,
    Combination,
    parse_score,
)
from sircplus_calibration.fitting.tuning import NEEDED_SCORES, Tuning
from sircplus_calibration.options import CalibrateOptions


@dataclass(frozen=True)
class RecipeChoice:
    """Which scores a model uses, and why. All its precisions share it, so that they agree.

    `combination` applies where `tuned_primary` is None.
    """

    combination: Combination
    tuned_primary: str | None = None
    known_scores: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def needed_scores(options: CalibrateOptions) -> list[str]:
    """Every score that choosing and fitting the recipe may read."""
    return [
        *_combination(options).names,
        *PAPER_SECONDARIES,
        *(NEEDED_SCORES if options.tuned else ()),
        *(KNOWN_SCORES if options.outliers else ()),
    ]


def choose_recipe(
    options: CalibrateOptions, tuning: Tuning, known: ScoreTable | None
) -> RecipeChoice:
    """`known` holds the scores of --outliers, each left out of the examples."""
    choice = RecipeChoice(_combination(options))
    if options.tuned:
        tuned = tuning.choose()
        choice = RecipeChoice(choice.combination, tuned.primary, notes=(tuned.why,))
    if known is None:
        return choice
    base = fit_recipe(choice, tuning, None)
    names, why = KnownOutliers(base, tuning.validation, tuning.correct, known).choose()
    return RecipeChoice(choice.combination, choice.tuned_primary, names, (*choice.notes, why))


def fit_recipe(choice: RecipeChoice, tuning: Tuning, known: ScoreTable | None) -> Recipe:
    """The chosen scores, with μ, σ and weights from this graph's own outputs."""
    if choice.tuned_primary:
        base = tuning.recipe(choice.tuned_primary)
    else:
        base = fit_combination(choice.combination, tuning.validation, tuning.parameters)
    if known is None:
        return base
    return KnownOutliers(base, tuning.validation, tuning.correct, known).recipe(choice.known_scores)


def _combination(options: CalibrateOptions) -> Combination:
    return parse_score(options.score) if options.score else PAPER_RECIPE
