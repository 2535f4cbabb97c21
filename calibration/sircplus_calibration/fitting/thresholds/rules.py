"""The decision rule that meets each kind of target."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.chance_fit import Evidence, fit_chance
from sircplus.bundle.manifest import Target
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant
from sircplus.decision import Rule
from sircplus_calibration.fitting.thresholds.costs import cost_thresholds, thresholds_at
from sircplus_calibration.fitting.thresholds.exit import choose_exit
from sircplus_calibration.fitting.thresholds.guarantee import (
    RISK,
    UnreachableTargetError,
    guaranteed_threshold,
    share_threshold,
)


class RuleFit:
    """Fits the rule for a target: first a cascade's exit, then the last stage's thresholds."""

    def __init__(
        self,
        stages: Sequence[ScoredVariant],
        rows: CalibrationRows,
        target: Target,
        precisions_tried: int = 1,
    ) -> None:
        self.stages, self.rows, self.target = stages, rows, target
        self.columns = [stage.scores.validation for stage in stages]
        self._risk = RISK / precisions_tried
        self._evidence = Evidence.of(stages[-1], rows, target.unknown_share or 0)
        # An early exit passes any threshold, so under this rule its confidence is infinite.
        self.exit_confidence = self._exit()
        self._unset = Rule(np.inf, self.exit_confidence, always_review=target.always_review)
        self._answers = self._unset.decide(self.columns)
        self._reaching = self._answers.stage == len(stages) - 1
        prices = target.prices
        named = [*prices.saying, *prices.missing] if prices else []
        seen = max(rows.labels.max(), self._evidence.predicted.max())
        self._class_count = 1 + max([1, int(seen), *named])

    def rule(self, *, advice: bool = True) -> Rule:
        """The fitted rule. Without `advice`, a refusal spends no time on what would work."""
        try:
            if self.target.kind == "cost":
                return self.cost_rule(np.ones(len(self._reaching), bool))
            return self._guaranteed(advice) if self.target.kind == "max_error" else self._by_share()
        except UnreachableTargetError as error:
            if self.exit_confidence is None:
                raise
            raise UnreachableTargetError(f"{error} Or try without --fast-model.") from error

    def cost_rule(self, used: Array) -> Rule:
        """For the cost target, from these rows alone."""
        used = used & self._reaching
        return self._with(*cost_thresholds(self._evidence, used, self.target, self._class_count))

    def _exit(self) -> float | None:
        if len(self.stages) == 1:
            return None
        scores, rows, target = [stage.scores for stage in self.stages], self.rows, self.target
        if target.kind != "cost":
            return choose_exit(scores[0], scores[1], rows, target)
        # The exit must keep the main model's quality, and pay for whatever class the fast one says.
        fast, main = (RuleFit([stage], rows, target).rule() for stage in self.stages)
        share = float(main.decide(self.columns[1:]).accepted.mean().clip(0.001, 0.999))
        as_many = Target(kind="coverage", value=share)
        planned = choose_exit(scores[0], scores[1], rows, as_many, target.prices)
        if planned is None:
            return None
        own = (t for c, t in fast.class_thresholds.items() if c not in target.always_review)
        lowest = max(planned, fast.threshold, *own)
        return lowest if lowest <= self.columns[0]["confidence"].max() else None

    def _by_share(self) -> Rule:
        """Recall is of the classes that may be answered. Coverage is of all images."""
        answers, share = self._answers, self.target.value
        if self.target.kind == "recall":
            counted = self.rows.correct(answers.predicted) & ~answers.withheld
            threshold = share_threshold(
                answers.confidence[counted], share, "correctly classified images"
            )
        else:
            threshold = share_threshold(self._answerable(answers.confidence), share)
        if threshold == -np.inf:
            raise UnreachableTargetError(
                f"--always-review withholds {answers.withheld.mean():.1%} of the images, so "
                f"{100 * share:g}% cannot be accepted. Ask for a lower --coverage."
            )
        return self._with(min(threshold, float(self.columns[-1]["confidence"].max())), {})

    def _guaranteed(self, advice: bool) -> Rule:
        """The rule for --max-error. Only the fitting rows set the classes' thresholds relative to
        each other, so the hold-out still tests one fixed sequence of rules."""
        answers, held_out = self._answers, self.rows.held_out
        if not held_out.any():
            raise UnreachableTargetError(
                f"With only {len(held_out)} validation images, none were held out to test a "
                "guarantee on. Calibrate with a few hundred."
            )

        def lowest_safe(order: Array) -> float:
            wrong, bound = ~self.rows.correct(answers.predicted), self.target.value
            order = self._answerable(order)
            return guaranteed_threshold(order, wrong, held_out, bound, self._risk, advice=advice)

        guide = ~held_out & self._reaching
        chance = fit_chance(self._evidence, guide) if self.target.by_class else None
        if not chance or not chance.class_offsets:
            return self._with(lowest_safe(answers.confidence), {})
        log_odds = chance.log_odds_of(self._evidence.confidence, self._evidence.predicted)
        needed = lowest_safe(np.where(self._reaching, log_odds, np.inf))
        # A little lower, so that rounding does not reject the images that lie on the threshold.
        return self._with(*thresholds_at(chance, np.full(self._class_count + 1, needed - 1e-9)))

    def _answerable(self, order: Array) -> Array:
        return np.where(self._answers.withheld, -np.inf, order)

    def _with(self, threshold: float, class_thresholds: dict[int, float]) -> Rule:
        return replace(self._unset, threshold=threshold, class_thresholds=class_thresholds)
