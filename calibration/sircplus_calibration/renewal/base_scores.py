"""The part of a variant's confidence that rests on the bank, and that no new outlier changes."""

from sircplus.arrays import Tensors
from sircplus.backends.base import Backend
from sircplus.bundle.manifest import Variant
from sircplus.bundle.reading import Bundle
from sircplus.scores.recipe import Recipe
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.opinion import base_recipe
from sircplus_calibration.fitting.recipes import fit_secondary
from sircplus_calibration.fitting.score_names import PAPER_SECONDARIES
from sircplus_calibration.fitting.scoring import Scorer
from sircplus_calibration.fitting.variant import stored_columns


def base_columns(source: Bundle, variant: Variant, rows: Features, backend: Backend) -> Tensors:
    """As the bundle would store them for these rows, without outliers and a second opinion."""
    recipe = base_recipe(variant.recipe)
    names = [recipe.primary, *(PAPER_SECONDARIES if variant.statistics else ())]
    names += [name for each in recipe.secondaries or () for name in each.blend or [each.name]]
    scorer = Scorer(source.statistics(variant), recipe.parameters, backend)
    return stored_columns(recipe, scorer.table(rows.outputs, names))


def recentred(recipe: Recipe, unreserved: Tensors) -> Recipe:
    """The same scores and gates, about the μ and σ of these rows."""
    if not recipe.secondaries:
        return recipe
    secondaries = tuple(
        fit_secondary(
            old.name,
            unreserved[old.name],
            offset=(old.mean - old.a) / old.deviation,
            slope=old.b * old.deviation,
            blend=old.blend,
        )
        or old
        for old in recipe.secondaries
    )
    return recipe.model_copy(update={"secondaries": secondaries})
