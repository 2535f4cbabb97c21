"""What a bundle answers for some images, and what that comes to at its threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import betaincinv

from sircplus.arrays import Array, Tensors
from sircplus.bundle.chance_fit import Evidence, fit_chance
from sircplus.bundle.manifest import OperatingPoint, Prices, Rate
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.classifier import SelectiveClassifier
from sircplus.decision import Decisions, Rule
from sircplus_calibration.evaluation.bootstrap import tidy, with_intervals
from sircplus_calibration.evaluation.metrics import ID, Accepted, Costs, Sweep, image_shares
from sircplus_calibration.evaluation.results import AtThreshold, ClassFigures, Quarter
from sircplus_calibration.fitting.thresholds.costs import folds, image_costs, mean_cost, mixed
from sircplus_calibration.fitting.thresholds.operating_point import rate


@dataclass(frozen=True)
class Outcomes:
    """Each stage's columns for the same images. Those outside the ID set are `UNLABELLED`."""

    point: OperatingPoint
    stages: Sequence[Tensors]
    sets: Array
    labels: Array

    @cached_property
    def decisions(self) -> Decisions:
        return Rule.of(self.point).decide(self.stages)

    @cached_property
    def standing(self) -> Array:
        """Each confidence, shifted as if its class had the common threshold."""
        shifted: Array = self.decisions.confidence + (
            self.point.threshold - self.decisions.threshold
        )
        return shifted

    @cached_property
    def inside(self) -> Array:
        inside: Array = self.sets == ID
        return inside

    @cached_property
    def correct(self) -> Array:
        correct: Array = self.decisions.predicted == self.labels
        return correct

    @property
    def labelled(self) -> bool:
        return bool((self.labels != UNLABELLED).any())

    @property
    def shares(self) -> Accepted:
        return self._shares(self.decisions.accepted)

    def served_sweep(self) -> Sweep:
        return Sweep(self.decisions.confidence, self.correct, self.sets)

    def last_stage_sweep(self, confidence: Array) -> Sweep:
        """For another score of the last stage, whose own predictions then count."""
        return Sweep(confidence, self.stages[-1]["predicted"] == self.labels, self.sets)

    def at_threshold(
        self, ood_names: Sequence[str], costs: Costs, prices: Prices | None = None
    ) -> AtThreshold:
        accepted, inside, correct = self.decisions.accepted, self.inside, self.correct
        cascade = self.point.exit_confidence is not None
        answered, answerable = accepted & inside, correct & ~self.decisions.withheld
        ood_accepted = {
            name: rate(accepted[self.sets == number])
            for number, name in enumerate(ood_names, start=1)
        }
        # With β = ½ both kinds of mistake cost ½, so the error is twice the risk.
        half = self._risk(list(ood_accepted.values()), Costs(costs.alpha, 0.5))
        error = Rate(value=2 * half.value, low=2 * half.low, high=2 * half.high) if half else None
        return AtThreshold(
            threshold=self.point.threshold,
            coverage=rate(accepted[inside]),
            error_without_rejection=rate(~correct[inside]),
            accepted_error=rate(~correct[answered]) if answered.any() else None,
            accepted_error_with_unknown=error if ood_names else None,
            cost=self._cost(prices, costs.alpha) if prices else None,
            recall=rate(accepted[answerable]) if answerable.any() else None,
            early_exit_rate=rate(self.decisions.stage[inside] == 0) if cascade else None,
            ood_accepted=ood_accepted,
            risk=self._risk(list(ood_accepted.values()), costs),
            risk_without_rejection=tidy(self._shares(np.ones(len(inside))).risk(costs)),
        )

    def by_class(self, names: Sequence[str]) -> list[ClassFigures]:
        """By label, or by prediction without labels. Those rejected most come first."""
        classes = self.labels if self.labelled else self.decisions.predicted
        accepted, correct = self.decisions.accepted, self.correct
        images, answered, right, answered_right = (
            np.bincount(classes[self.inside & chosen], minlength=len(names))
            for chosen in (self.inside, accepted, correct, accepted & correct)
        )
        said = np.bincount(self.decisions.predicted[accepted & self.inside], minlength=len(names))
        rejected = images - answered
        # The rate's lower bound, so that 1 of 1 does not come before 40 of 50.
        surely = np.where(rejected, betaincinv(np.maximum(rejected, 1), answered + 1, 0.025), 0)
        return [
            ClassFigures(
                index=index,
                name=names[index],
                images=images[index],
                rejected=rejected[index],
                recall=answered_right[index] / right[index] if right[index] else None,
                accepted_error=(
                    (answered[index] - answered_right[index]) / answered[index]
                    if answered[index] and self.labelled
                    else None
                ),
                said=said[index],
                error_when_said=(
                    1 - answered_right[index] / said[index]
                    if said[index] and self.labelled
                    else None
                ),
            )
            for index in np.argsort(-surely, kind="stable").tolist()
            if images[index] or said[index]
        ]

    def _cost(self, prices: Prices, alpha: float) -> Rate:
        decisions = self.decisions
        each = image_costs(prices, decisions.accepted, decisions.predicted, self.labels)
        known, *unknown = (mean_cost(each[self.sets == n], prices) for n in np.unique(self.sets))
        return mixed([known, *unknown], [alpha, *((1 - alpha) / len(unknown) for _ in unknown)])

    def _risk(self, ood_accepted: Sequence[Rate], costs: Costs) -> Rate | None:
        accepted = self.decisions.accepted
        risk = with_intervals(
            lambda counts: {"risk": self._shares(counts * accepted).risk(costs)}, self.sets
        )["risk"]
        if not risk:
            return None
        high = max(risk.high, self._risk_not_ruled_out(ood_accepted, costs))
        return Rate(value=risk.value, low=risk.low, high=high)

    def _risk_not_ruled_out(self, ood_accepted: Sequence[Rate], costs: Costs) -> float:
        """With any one kind of mistake at its exact upper bound. The bootstrap cannot draw a kind
        that was not seen, and would call a risk of 0 certain."""
        seen = self.shares
        wrong = rate(~self.correct[self.inside & self.decisions.accepted]).high
        answered = seen.right + seen.wrong
        cases = [replace(seen, right=answered * (1 - wrong), wrong=answered * wrong)]
        cases += [
            replace(seen, ood=seen.ood + (each.high - each.value) / len(ood_accepted))
            for each in ood_accepted
        ]
        return max(tidy(case.risk(costs)) for case in cases)

    def _shares(self, counts: Array) -> Accepted:
        return Accepted(*(counts @ share for share in image_shares(self.correct, self.sets)))


def reliability(chance: Array, right: Array) -> list[Quarter]:
    """Compare stated chance with accuracy in each quarter of the images, lowest chance first."""
    return [
        Quarter(images=len(rows), stated=float(chance[rows].mean()), right=rate(right[rows]))
        for rows in np.array_split(np.argsort(chance, kind="stable"), 4)
        if len(rows)
    ]


def served_reliability(classifier: SelectiveClassifier, outcomes: Outcomes) -> list[Quarter]:
    """Measure the chances that the service gives the ID images. Empty if it gives none."""
    if not (curves := classifier.point.chances):
        return []
    count = len(outcomes.stages)
    by_stage = [
        chance.of(c["confidence"], c["predicted"], stage.variant.recipe.unfamiliarity(c))
        for chance, stage, c in zip(
            curves[-count:], classifier.stages[-count:], outcomes.stages, strict=True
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
