"""The short table of operating points that a summary and a report show."""

from collections.abc import Iterator
from itertools import islice

from sircplus.backends.base import Precision
from sircplus.bundle.manifest import Alternative, Prices, Target
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant
from sircplus_calibration.fitting.thresholds.operating_point import expected_cost, judged_decisions
from sircplus_calibration.fitting.thresholds.rules import RuleFit
from sircplus_calibration.fitting.thresholds.shares import UnreachableTargetError

_RECALLS, _COVERAGES = (0.95, 0.8), (0.95, 0.8, 0.5)
_MAX_ERRORS = (0.01, 0.02, 0.05, 0.1, 0.2)
_EXAMPLE_PRICES = Prices(wrong=10, review=1)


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
