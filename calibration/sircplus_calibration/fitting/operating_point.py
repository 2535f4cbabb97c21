"""From stored scores and a target to the threshold, the cascade's exit and the expected rates."""

from collections.abc import Sequence

from scipy.stats import binomtest

from sircplus.arrays import Array
from sircplus.bundle.manifest import Expected, OperatingPoint, Rate, Target, Usual
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant, StoredScores
from sircplus.decision import Rule, before_threshold
from sircplus.errors import UsageError
from sircplus.reasons import fit_usual, reasons
from sircplus_calibration.fitting.cascade import choose_exit
from sircplus_calibration.fitting.guarantee import RISK, guaranteed_threshold
from sircplus_calibration.fitting.thresholds import UnreachableTargetError, share_threshold


def fit_operating_point(
    stages: Sequence[ScoredVariant],
    rows: CalibrationRows,
    target: Target,
    precisions_tried: int = 1,
) -> OperatingPoint:
    """`precisions_tried` share a guarantee's 5%, since all rows help to choose among them."""
    if target.kind != "coverage" and not rows.labelled:
        raise UsageError(
            f"--{target.kind.replace('_', '-')} needs labels: a folder for each class, or a CSV of "
            "path and label. Without labels, use --coverage."
        )
    scores = [stage.scores for stage in stages]
    exit_confidence = choose_exit(scores[0], scores[1], rows, target) if len(scores) > 1 else None
    try:
        threshold = _threshold(scores, exit_confidence, rows, target, RISK / precisions_tried)
    except UnreachableTargetError as error:
        if exit_confidence is None:
            raise
        raise UnreachableTargetError(f"{error} Or try without --fast-model.") from error
    usual = fit_usual(stages[-1].variant.recipe, scores[-1].validation, threshold)
    return OperatingPoint(
        precisions=tuple(stage.precision for stage in stages),
        threshold=threshold,
        exit_confidence=exit_confidence,
        usual=usual,
        expected=_expected(stages, rows, Rule(threshold, exit_confidence), usual),
    )


def rate(events: Array) -> Rate:
    """With its exact (Clopper-Pearson) interval."""
    if not len(events):
        return Rate(value=0, low=0, high=1)
    interval = binomtest(int(events.sum()), len(events)).proportion_ci()
    return Rate(value=float(events.mean()), low=interval.low, high=interval.high)


def _threshold(
    scores: Sequence[StoredScores],
    exit_confidence: float | None,
    rows: CalibrationRows,
    target: Target,
    risk: float,
) -> float:
    answers = before_threshold([stage.validation for stage in scores], exit_confidence)
    confidence, correct = answers.confidence, rows.correct(answers.predicted)
    if target.kind == "max_error":
        if not rows.reserved.any():
            raise UnreachableTargetError(
                f"With only {len(correct)} validation images, none were reserved to test a "
                "guarantee on. Calibrate with a few hundred."
            )
        return guaranteed_threshold(confidence, ~correct, rows.reserved, target.value, risk)
    if target.kind == "recall":
        threshold = share_threshold(
            confidence[correct], target.value, "correctly classified images"
        )
    else:
        threshold = share_threshold(confidence, target.value)
    return min(threshold, float(scores[-1].validation["confidence"].max()))


def _expected(
    stages: Sequence[ScoredVariant], rows: CalibrationRows, rule: Rule, usual: Usual
) -> Expected:
    columns = [stage.scores.validation for stage in stages]
    decisions = rule.decide(columns)
    accepted, correct = decisions.accepted, rows.correct(decisions.predicted)
    unfamiliar = reasons(decisions, stages[-1].variant, usual, columns[-1]) == "unfamiliar"
    return Expected(
        rejection_rate=rate(~accepted),
        unfamiliar_rate=rate(unfamiliar),
        early_exit_rate=rate(decisions.stage == 0) if len(stages) > 1 else None,
        accuracy=rate(correct) if rows.labelled else None,
        recall=rate(accepted[correct]) if rows.labelled else None,
        accepted_error=rate(~correct[accepted]) if rows.labelled else None,
    )
