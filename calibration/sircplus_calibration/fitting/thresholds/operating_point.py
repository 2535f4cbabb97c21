"""From stored scores and a target to the thresholds, the cascade's exit and the expected rates."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from scipy.stats import binomtest

from sircplus.arrays import Array
from sircplus.backends.base import Precision
from sircplus.bundle.chance_fit import ASSUMED_UNKNOWNS, Evidence, fit_chances
from sircplus.bundle.manifest import (
    Alternative,
    Expected,
    OperatingPoint,
    Prices,
    Rate,
    Target,
    Usual,
)
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import UNLABELLED, CalibrationRows, ScoredVariant
from sircplus.decision import Decisions, Rule
from sircplus.errors import UsageError
from sircplus.reasons import fit_usual, reasons
from sircplus_calibration.fitting.thresholds.costs import folds, image_costs, mean_cost, mixed
from sircplus_calibration.fitting.thresholds.guarantee import UnreachableTargetError
from sircplus_calibration.fitting.thresholds.rules import RuleFit
from sircplus_calibration.run_log import RunLog, logger

_WIDE_INTERVAL = 0.1

_RECALLS, _COVERAGES = (0.95, 0.8), (0.95, 0.8, 0.5)
_MAX_ERRORS = (0.01, 0.02, 0.05, 0.1, 0.2)
_EXAMPLE_PRICES = Prices(wrong=10, review=1)


def fit_operating_point(
    stages: Sequence[ScoredVariant],
    rows: CalibrationRows,
    target: Target,
    precisions_tried: int = 1,
) -> OperatingPoint:
    """Fit the rule for one lineup's stored scores, and measure what to expect of it.

    `precisions_tried` share a guarantee's 5%, since all rows help to choose among them.
    """
    if target.kind != "coverage" and not rows.labelled:
        option = "cost-wrong" if target.prices else target.kind.replace("_", "-")
        raise UsageError(
            f"--{option} needs labels: a folder for each class, or a CSV of path and label. "
            "Without labels, use --coverage."
        )
    fit = RuleFit(stages, rows, target, precisions_tried)
    rule = fit.rule()
    usual = fit_usual(stages[-1].recipe, fit.columns[-1], rule.threshold)
    return OperatingPoint(
        precisions=tuple(stage.precision for stage in stages),
        threshold=rule.threshold,
        class_thresholds=rule.class_thresholds,
        always_review=rule.always_review,
        exit_confidence=rule.exit_confidence,
        usual=usual,
        chances=fit_chances(stages, rows, rule.exit_confidence, target.unknown_share or 0),
        expected=_expected(fit, rule, usual),
    )


def warn_if_cascade_is_slower(bundle: Bundle) -> None:
    """Warn if a new target or new images have left the fast model too little to answer."""
    manifest = bundle.manifest
    point = manifest.operating_points[manifest.fastest_precision]
    measured = manifest.provenance.milliseconds_per_image
    times = [measured.get(variant.graph, 0) for variant in manifest.variants(point)]
    if point.mean_time(times) > times[-1]:
        logger.warning(
            "The fast model now answers too few images to save time. Calibrate again, with "
            "--fast-model auto or with none."
        )


def warn_if_rough(point: OperatingPoint, images: int, log: RunLog) -> None:
    """Warn where the validation images leave the rejection rate wide open."""
    expected = point.expected.rejection_rate
    if expected.high - expected.low > _WIDE_INTERVAL:
        log.warn(
            f"With {images:,} validation images the threshold is rough: the rejection rate may be "
            f"anywhere from {expected.low:.0%} to {expected.high:.0%}. A few hundred images make "
            "it steady."
        )


def rate(events: Array) -> Rate:
    """The share of events, with its exact (Clopper-Pearson) interval."""
    if not len(events):
        return Rate(value=0, low=0, high=1)
    interval = binomtest(int(events.sum()), len(events)).proportion_ci()
    return Rate(value=float(events.mean()), low=interval.low, high=interval.high)


def judged_decisions(fit: RuleFit, rule: Rule) -> Decisions:
    """The decisions on the validation images, cross-validated for a cost target.

    Its thresholds go where mistakes happen to be few, which would flatter the cost.
    """
    decisions = rule.decide(fit.columns)
    if fit.target.prices:
        for held_out in folds(len(fit.rows.labels)):
            others = fit.cost_rule(~held_out).decide(fit.columns)
            decisions.threshold[held_out] = others.threshold[held_out]
            decisions.confidence[held_out] = others.confidence[held_out]
    return decisions


def expected_cost(
    decisions: Decisions,
    last: ScoredVariant,
    rows: CalibrationRows,
    prices: Prices,
    unknown_share: float | None,
) -> Rate:
    """The mean cost of an image, in traffic that has this share of OOD images."""
    accepted, predicted = decisions.accepted, decisions.predicted
    known = mean_cost(image_costs(prices, accepted, predicted, rows.labels), prices)
    if not unknown_share:
        return known
    costs = image_costs(prices, accepted, predicted, np.full(len(predicted), UNLABELLED))
    examples = ASSUMED_UNKNOWNS + len(last.scores.unknown.get("confidence", ()))
    unknown = mean_cost(costs, prices, Evidence.of(last, rows, unknown_share).unknown, examples)
    return mixed([known, unknown], [1 - unknown_share, unknown_share])


def _expected(fit: RuleFit, rule: Rule, usual: Usual) -> Expected:
    rows, last, target = fit.rows, fit.stages[-1], fit.target
    decisions = rule.decide(fit.columns)
    accepted, correct = decisions.accepted, rows.correct(decisions.predicted)
    unfamiliar = reasons(decisions, last.recipe, usual, fit.columns[-1]) == "unfamiliar"
    cost = None
    if target.prices:
        judged = judged_decisions(fit, rule)
        cost = expected_cost(judged, last, rows, target.prices, target.unknown_share)
    return Expected(
        rejection_rate=rate(~accepted),
        unfamiliar_rate=rate(unfamiliar),
        early_exit_rate=rate(decisions.stage == 0) if len(fit.stages) > 1 else None,
        accuracy=rate(correct) if rows.labelled else None,
        recall=rate(accepted[correct & ~decisions.withheld]) if rows.labelled else None,
        accepted_error=rate(~correct[accepted]) if rows.labelled and accepted.any() else None,
        cost=cost,
    )


def fit_alternatives(
    lineups: dict[Precision, list[ScoredVariant]], rows: CalibrationRows, own: Target, tried: int
) -> tuple[Alternative, ...]:
    """The bundle's own target and a few others that it can meet, from most answers to fewest."""

    def reachable(*targets: Target) -> Iterator[Alternative]:
        for plain in targets:
            target = plain.model_copy(update={"always_review": own.always_review})
            fits = [RuleFit(stages, rows, target, tried) for stages in lineups.values()]
            try:  # `retarget` must succeed in every precision
                rules = [fit.rule(advice=False) for fit in fits]
            except UnreachableTargetError:
                continue
            fit, rule = fits[-1], rules[-1]  # the fastest precision's
            decisions = rule.decide(fit.columns)
            accepted, cost = decisions.accepted, None
            wrong = ~rows.correct(decisions.predicted)[accepted]
            if own.prices:
                judged = judged_decisions(fit, rule)
                cost = expected_cost(judged, fit.stages[-1], rows, own.prices, own.unknown_share)
            yield Alternative(
                target=target,
                answered=float(accepted.mean()),
                wrong=float(wrong.mean()) if rows.labelled and len(wrong) else None,
                cost=cost and cost.value,
            )

    if rows.labelled:
        recalls = (Target(kind="recall", value=value) for value in _RECALLS)
        found = [*reachable(own, *recalls, Target(kind="coverage", value=_COVERAGES[-1]))]
        bounds = (Target(kind="max_error", value=value, by_class=True) for value in _MAX_ERRORS)
        found += islice(reachable(*bounds), 1)
        if not own.prices:
            found += reachable(Target.of_prices(_EXAMPLE_PRICES))
    else:
        found = [*reachable(own, *(Target(kind="coverage", value=value) for value in _COVERAGES))]
    distinct = {each.target.model_dump_json(): each for each in found}
    return tuple(sorted(distinct.values(), key=lambda each: -each.answered))
