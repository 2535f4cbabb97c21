"""Which recipe a model gets, from the options and its unreserved validation rows."""

from collections.abc import Mapping

from sircplus.arrays import Array
from sircplus.scores import Parameters
from sircplus.scores.recipe import Recipe
from sircplus_calibration.fitting.known_outliers import KNOWN_SCORES
from sircplus_calibration.fitting.recipes import fit_combination, fit_secondary
from sircplus_calibration.fitting.score_names import (
    PAPER_RECIPE,
    PAPER_SECONDARIES,
    Combination,
    parse_score,
)
from sircplus_calibration.options import CalibrateOptions

FAMILIARITY = "familiarity"

_PRIMARY = "msp"
# Each counts in its own standard deviations. None reads the bank, which holds few of a rare class.
_BLEND = {"margin": 2, "nci": 1, "residual": 1}
# (μ − a)/σ and bσ. The paper's 3 and 1 let so good a secondary act too late.
_OFFSET, _SLOPE = 1.25, 3.0


def needed_scores(options: CalibrateOptions) -> list[str]:
    """Every score that fitting the recipe may read."""
    return [
        *((_PRIMARY, *_BLEND) if options.tuned else _combination(options).names),
        *PAPER_SECONDARIES,
        *(KNOWN_SCORES if options.outliers else ()),
    ]


def fit_recipe(
    options: CalibrateOptions, validation: Mapping[str, Array], parameters: Parameters
) -> Recipe:
    """The recipe that was asked for, with μ and σ from one graph's unreserved rows."""
    if options.tuned:
        return default_recipe(validation, parameters)
    return fit_combination(_combination(options), validation, parameters)


def default_recipe(validation: Mapping[str, Array], parameters: Parameters) -> Recipe:
    """`msp`, with one secondary that blends the feature scores which vary."""
    spreads = filter(None, (fit_secondary(name, validation[name]) for name in _BLEND))
    blend = {spread.name: _BLEND[spread.name] / spread.deviation for spread in spreads}
    values = 0 * validation[_PRIMARY] + sum(w * validation[name] for name, w in blend.items())
    secondary = fit_secondary(FAMILIARITY, values, offset=_OFFSET, slope=_SLOPE, blend=blend)
    secondaries = (secondary,) if secondary else ()
    return Recipe(primary=_PRIMARY, secondaries=secondaries, parameters=parameters)


def _combination(options: CalibrateOptions) -> Combination:
    return parse_score(options.score) if options.score else PAPER_RECIPE
