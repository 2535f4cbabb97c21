"""Recipes: which scores make the confidence, their μ and σ, and with those SIRC's a and b."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass

from sircplus.arrays import Array
from sircplus.errors import UsageError
from sircplus.scores import SCORES, Parameters
from sircplus.scores.recipe import OPINION_SCORES, Recipe, Secondary
from sircplus_calibration.options import CalibrateOptions

PAPER_PRIMARIES = ("msp", "doctor", "entropy")
PAPER_SECONDARIES = ("knn", "residual", "l1_norm")
NEAREST, DIRECTION = KNOWN_SCORES = ("known_outliers", "known_direction")

_PRIMARY = "msp"
# Each counts in its own standard deviations. None reads the bank, which holds few of a rare class.
_BLEND = {"margin": 2, "nci": 1, "residual": 1}
# Each secondary's (μ − a)/σ and bσ. The paper's 3 and 1 let so good a score act too late.
_GATES = {"familiarity": (1.25, 3.0), NEAREST: (1.75, 1.0), DIRECTION: (2.0, 3.0)}
_FEWEST_FOR_DIRECTION = 20
# A smaller spread than this, relative to the mean, is float32 rounding.
_CONSTANT = 1e-5


@dataclass(frozen=True)
class Combination:
    """A primary score, alone if `secondaries` is None."""

    primary: str
    secondaries: tuple[str, ...] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.primary, *(self.secondaries or ()))


PAPER_RECIPE = Combination("entropy", PAPER_SECONDARIES)

PAPER_COMBINATIONS = {
    f"sirc_plus_{primary}": Combination(primary, PAPER_SECONDARIES) for primary in PAPER_PRIMARIES
} | {
    f"sirc_{primary}_{secondary}": Combination(primary, (secondary,))
    for primary in PAPER_PRIMARIES
    for secondary in PAPER_SECONDARIES
}


def parse_score(name: str) -> Combination:
    """A score, a paper's combination such as `sirc_msp_knn`, or any `primary+secondary+…`."""
    if name in PAPER_COMBINATIONS:
        return PAPER_COMBINATIONS[name]
    primary, *secondaries = parts = [part.strip() for part in name.split("+")]
    offered = [key for key, score in SCORES.items() if score.offered]
    for part in parts:
        if part == "odin":
            raise UsageError(
                "odin needs gradients, so it cannot be served. See `evaluate --model`."
            )
        if part in KNOWN_SCORES:
            raise UsageError(f"{part} cannot be asked for by name: --outliers adds it.")
        if part not in offered:
            nearest = difflib.get_close_matches(part, [*offered, *PAPER_COMBINATIONS], 1, 0)[0]
            raise UsageError(
                f"There is no score {part!r}; the nearest is {nearest!r}. The scores are: "
                f"{', '.join(offered)}. Join several with +, as in entropy+knn."
            )
    if len(set(parts)) < len(parts):
        raise UsageError(f"{name} names a score twice.")
    if secondaries and SCORES[primary].upper_bound is None:
        bounded = ", ".join(key for key, score in SCORES.items() if score.upper_bound is not None)
        raise UsageError(
            f"SIRC's primary score needs an upper bound, which {primary} lacks. Use: {bounded}."
        )
    return Combination(primary, tuple(secondaries) or None)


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
    """The recipe that was asked for, with μ and σ from one graph's fitting rows."""
    if options.tuned:
        return default_recipe(validation, parameters)
    return fit_combination(_combination(options), validation, parameters)


def default_recipe(validation: Mapping[str, Array], parameters: Parameters) -> Recipe:
    """`msp`, with one secondary that blends the feature scores which vary."""
    spreads = filter(None, (fit_secondary(name, validation[name]) for name in _BLEND))
    blend = {spread.name: _BLEND[spread.name] / spread.deviation for spread in spreads}
    values = 0 * validation[_PRIMARY] + sum(w * validation[name] for name, w in blend.items())
    secondary = fit_secondary("familiarity", values, *_GATES["familiarity"], blend)
    secondaries = (secondary,) if secondary else ()
    return Recipe(primary=_PRIMARY, secondaries=secondaries, parameters=parameters)


def fit_combination(
    combination: Combination, scores: Mapping[str, Array], parameters: Parameters
) -> Recipe:
    """With the paper's a and b, from the scores of ID images that are not in the bank."""
    secondaries = None
    if combination.secondaries is not None:
        fitted = (fit_secondary(name, scores[name]) for name in combination.secondaries)
        secondaries = tuple(secondary for secondary in fitted if secondary)
    return Recipe(primary=combination.primary, secondaries=secondaries, parameters=parameters)


def outlier_secondaries(validation: Mapping[str, Array], examples: int) -> list[Secondary]:
    """The scores against --outliers that so many examples support."""
    names = KNOWN_SCORES if examples >= _FEWEST_FOR_DIRECTION else (NEAREST,)
    return list(filter(None, (fit_secondary(n, validation[n], *_GATES[n]) for n in names)))


def base_recipe(recipe: Recipe) -> Recipe:
    """The recipe without the scores against --outliers and those of a second opinion."""
    return recipe.without((*KNOWN_SCORES, *OPINION_SCORES))


def recentred(recipe: Recipe, validation: Mapping[str, Array]) -> Recipe:
    """The same scores and gates, about the μ and σ of these rows."""

    def moved(old: Secondary) -> Secondary:
        gate = (old.mean - old.a) / old.deviation, old.b * old.deviation
        return fit_secondary(old.name, validation[old.name], *gate, old.blend) or old

    secondaries = recipe.secondaries and tuple(map(moved, recipe.secondaries))
    return recipe.model_copy(update={"secondaries": secondaries})


def fit_secondary(
    name: str,
    values: Array,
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


def _combination(options: CalibrateOptions) -> Combination:
    return parse_score(options.score) if options.score else PAPER_RECIPE
