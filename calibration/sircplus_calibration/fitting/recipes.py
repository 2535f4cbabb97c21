"""Fitting μ and σ, and with them SIRC's a and b."""

from collections.abc import Mapping

from sircplus.arrays import Array
from sircplus.scores import Parameters
from sircplus.scores.recipe import Recipe, Secondary
from sircplus_calibration.fitting.score_names import Combination

# A smaller spread than this, relative to the mean, is float32 rounding.
_CONSTANT = 1e-5


def fit_secondary(
    name: str,
    values: Array,
    *,
    offset: float = 3.0,
    slope: float = 1.0,
    blend: dict[str, float] | None = None,
) -> Secondary | None:
    """a = μ − offset·σ and b = slope/σ. None for a score that does not vary."""
    mean, deviation = float(values.mean()), float(values.std())
    if deviation <= _CONSTANT * max(abs(mean), 0.1):
        return None
    return Secondary(
        name=name,
        blend=blend,
        mean=mean,
        deviation=deviation,
        a=mean - offset * deviation,
        b=slope / deviation,
    )


def fit_combination(
    combination: Combination, scores: Mapping[str, Array], parameters: Parameters
) -> Recipe:
    """With the paper's a and b, from the scores of ID images that are not in the bank."""
    secondaries = None
    if combination.secondaries is not None:
        fitted = (fit_secondary(name, scores[name]) for name in combination.secondaries)
        secondaries = tuple(secondary for secondary in fitted if secondary)
    return Recipe(primary=combination.primary, secondaries=secondaries, parameters=parameters)
