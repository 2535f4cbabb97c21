"""How much a cascade's fast model may answer on its own."""

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import Target
from sircplus.bundle.stored_scores import CalibrationRows, StoredScores
from sircplus.decision import Rule, before_threshold
from sircplus.scores.recipe import ScoreTable

_EXIT_SHARES = np.arange(5, 91) / 100
# What the cascade may lose against the main model alone, as shares of the images.
_ID_ALLOWANCE = 0.005
_OUTLIER_ALLOWANCE = 0.02


def choose_exit(
    fast: StoredScores, main: StoredScores, rows: CalibrationRows, target: Target
) -> float | None:
    """The lowest exit confidence down to which risk holds; None if the fast model cannot help."""
    used = ~rows.reserved if target.kind == "max_error" else np.ones(len(rows.labels), bool)
    labels = (rows.labels if rows.labelled else main.validation["predicted"])[used]
    stages = [ScoreTable(scores.validation).rows(used) for scores in (fast, main)]

    def outcome(exit_confidence: float | None) -> Array | None:
        """The shares accepted and right, accepted and wrong, and of outliers accepted."""
        answers = before_threshold(stages, exit_confidence)
        right = answers.predicted == labels
        threshold = _planned_threshold(answers.confidence, right, target)
        if not np.isfinite(threshold):
            return None
        rule = Rule(threshold, exit_confidence)
        accepted = rule.decide(stages).accepted
        outliers = rule.decide([fast.outliers, main.outliers]).accepted
        return np.array([(accepted & right).mean(), (accepted & ~right).mean(), outliers.mean()])

    chosen, alone = None, outcome(None)
    for candidate in np.quantile(stages[0]["confidence"], 1 - _EXIT_SHARES):
        if alone is None or (together := outcome(candidate)) is None:
            break
        losses = (together - alone) * (-1, 1, 1)
        if (losses > (_ID_ALLOWANCE, _ID_ALLOWANCE, _OUTLIER_ALLOWANCE)).any():
            break
        chosen = float(candidate)
    return chosen


def _planned_threshold(confidence: Array, right: Array, target: Target) -> float:
    """About where the threshold will fall. A guarantee needs a margin below its error."""
    if target.kind != "max_error":
        values = confidence[right] if target.kind == "recall" else confidence
        return (
            float(np.quantile(values, 1 - target.value, method="lower")) if len(values) else np.inf
        )
    order = np.argsort(-confidence, kind="stable")
    error = np.cumsum(~right[order]) / np.arange(1, len(order) + 1)
    within = np.flatnonzero(error <= target.value / 2)
    return float(confidence[order[within[-1]]]) if len(within) else np.inf
