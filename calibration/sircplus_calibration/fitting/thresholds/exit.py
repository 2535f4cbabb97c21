"""How much a cascade's fast model may answer on its own."""

import numpy as np
from scipy.optimize import isotonic_regression

from sircplus.arrays import Array
from sircplus.bundle.manifest import Prices, Target
from sircplus.bundle.stored_scores import CalibrationRows, StoredScores
from sircplus.decision import Rule
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.fitting.table import Table
from sircplus_calibration.fitting.thresholds.costs import mistake_costs

# A fast stage's validation column: the share of the other images that were less confident than this
# one, under a head that had never seen its class; on that stage's features, and on the main
# model's. NaN where there was no such head.
HELD_OUT_RANK = "held_out_rank"

_EXIT_SHARES = np.arange(5, 91) / 100
# What the cascade may lose against the main model alone, as shares of the images.
_ID_ALLOWANCE = 0.005
_OUTLIER_ALLOWANCE = 0.02


def rank_column(ranks: Array, table: Table) -> Array:
    """The validation rows' ranks as a column of the table, whose other rows get NaN."""
    return np.pad(ranks, ((0, len(table) - len(ranks)), (0, 0)), constant_values=np.nan)


def exit_rows(rows: CalibrationRows, target: Target) -> Array:
    """The rows that may shape a cascade. Under a guarantee, the hold-out may not."""
    return ~rows.held_out if target.kind == "max_error" else np.ones(len(rows.labels), bool)


def choose_exit(
    fast: StoredScores,
    main: StoredScores,
    rows: CalibrationRows,
    target: Target,
    prices: Prices | None = None,
) -> float | None:
    """The lowest exit confidence down to which risk holds; None if the fast model cannot help.

    With `prices`, a mistake counts as many times as it is dearer than an ordinary one.
    """
    used = exit_rows(rows, target)
    labels = (rows.labels if rows.labelled else main.validation["predicted"])[used]
    stages = [ScoreTable(scores.validation).rows(used) for scores in (fast, main)]
    ood = [[fast.outliers, main.outliers]]
    ood += [[fast.unknown, main.unknown]] if fast.unknown and main.unknown else []

    def outcome(exit_confidence: float | None) -> Array | None:
        """What should stay low: the shares not answered rightly, answered wrongly, and of each
        kind of unknown image accepted."""
        answers = Rule(np.inf, exit_confidence).decide(stages)  # an early exit passes any threshold
        right = answers.predicted == labels
        threshold = _planned_threshold(answers.confidence, right, target)
        if not np.isfinite(threshold):
            return None
        rule = Rule(threshold, exit_confidence)
        accepted = rule.decide(stages).accepted
        weights = mistake_costs(prices, answers.predicted, labels) / prices.wrong if prices else 1
        known = [1 - (accepted & right).mean(), (weights * (accepted & ~right)).mean()]
        unknown = [rule.decide(both).accepted.mean() for both in ood]
        return np.array([*known, *unknown, _held_out_accepted(stages, labels, rule)])

    if (alone := outcome(None)) is None:
        return None
    candidates, losses = np.quantile(stages[0]["confidence"], 1 - _EXIT_SHARES), []
    for candidate in candidates:
        if (together := outcome(candidate)) is None:
            break
        losses.append(together - alone)
    if not losses:
        return None
    # Losses grow as the exit falls. Fitting them so keeps one unlucky image from ending the search.
    steady = np.array([isotonic_regression(column).x for column in np.transpose(losses)])
    within = (steady[:2] <= _ID_ALLOWANCE).all(0) & (steady[2:] <= _OUTLIER_ALLOWANCE).all(0)
    return float(candidates[within.sum() - 1]) if within.any() else None


def _held_out_accepted(stages: list[ScoreTable], labels: Array, rule: Rule) -> float:
    """The share of held-out classes' images that the cascade can be expected to accept."""
    fast, main = stages
    ranks = fast.get(HELD_OUT_RANK, np.empty((0, 2)))
    ranks, right = ranks[~np.isnan(ranks).any(axis=1)], main["predicted"] == labels
    if not len(ranks) or not right.any():
        return 0.0
    bars = 1 - rule.exits_early(fast).mean(), (main["confidence"][right] < rule.threshold).mean()
    return float((ranks > bars).any(axis=1).mean())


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
