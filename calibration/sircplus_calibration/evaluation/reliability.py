"""Measures how well `chance_right` is calibrated."""

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.chance_fit import Evidence, fit_chance
from sircplus.bundle.manifest import OperatingPoint
from sircplus.bundle.reading import Bundle
from sircplus.classifier import SelectiveClassifier
from sircplus.decision import Rule
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.evaluation.results import Quarter
from sircplus_calibration.fitting.thresholds.costs import folds
from sircplus_calibration.fitting.thresholds.operating_point import rate


def reliability(chance: Array, right: Array) -> list[Quarter]:
    """Compare stated chance with accuracy in each quarter of the images, lowest chance first."""
    return [
        Quarter(images=len(rows), stated=float(chance[rows].mean()), right=rate(right[rows]))
        for rows in np.array_split(np.argsort(chance, kind="stable"), 4)
        if len(rows)
    ]


def served_reliability(classifier: SelectiveClassifier, outcomes: Outcomes) -> list[Quarter]:
    """Measure the chances that the service gives the ID images. Empty if it gives none."""
    if not classifier.chances:
        return []
    count = len(outcomes.stages)
    by_stage = [
        chance.of(c["confidence"], c["predicted"], stage.variant.recipe.unfamiliarity(c))
        for chance, stage, c in zip(
            classifier.chances[-count:], classifier.stages[-count:], outcomes.stages, strict=True
        )
    ]
    chances, inside = np.choose(outcomes.decisions.stage, by_stage), outcomes.inside
    return reliability(chances[inside], outcomes.correct[inside])


def held_out_reliability(bundle: Bundle, point: OperatingPoint) -> list[Quarter]:
    """Measure the chances on the validation images by cross-validation, assuming no OOD."""
    rows, stages = bundle.rows(), bundle.scored_variants(point)
    if not rows.labelled:
        return []
    decisions = Rule.of(point).decide([stage.scores.validation for stage in stages])
    chances = np.empty(len(rows.labels))
    for index, stage in enumerate(stages):
        evidence = Evidence.of(stage, rows)
        for held_out in folds(len(chances)):
            chance = fit_chance(evidence, ~held_out & (decisions.stage >= index))
            judged = held_out & (decisions.stage == index)
            theirs = evidence.rows(judged)
            chances[judged] = chance.of(theirs.confidence, theirs.predicted, theirs.unfamiliarity)
    return reliability(chances, rows.correct(decisions.predicted))
