"""Measures how two bundles differ on the same images."""

from collections.abc import Sequence

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import Prices, Rate
from sircplus_calibration.evaluation.bootstrap import tidy
from sircplus_calibration.evaluation.metrics import image_shares
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.evaluation.results import Change, FlipKind, ReleaseGate
from sircplus_calibration.fitting.thresholds.costs import image_costs

# Rejecting everything would improve the last two, so the first keeps that from passing.
_GATED = ("answered_rightly", "accepted_error", "unknown_accepted")
_HIGHER_IS_BETTER = ("answered_rightly", "recall", "accuracy")
_Z = 1.959964


def paired_change(
    parts: Sequence[Array], wholes: Sequence[Array], *, higher_is_better: bool, most: float = 1
) -> Change | None:
    """Estimate the change in Σpart / Σwhole from the old bundle to the new, by the delta method.

    A part is at most `most` times its whole. As in Bonett and Price's interval for paired shares,
    one more image is taken to have changed each way, so that the interval never has zero width.
    """
    totals = [float(whole.sum()) for whole in wholes]
    if not all(totals):
        return None
    old, new = values = [part.sum() / total for part, total in zip(parts, totals, strict=True)]
    before, after = ((parts[i] - values[i] * wholes[i]) / totals[i] for i in (0, 1))
    one_image = most * max(float(wholes[i].max()) / totals[i] for i in (0, 1))
    margin = _Z * np.sqrt(np.square(after - before).sum() + 2 * one_image**2)
    low, value, high = map(tidy, np.clip(new - old + margin * np.array([-1, 0, 1]), -most, most))
    return Change(
        old=tidy(old),
        new=tidy(new),
        difference=Rate(value=value, low=low, high=high),
        verdict=None
        if low <= 0 <= high
        else "better"
        if (low > 0) == higher_is_better
        else "worse",
    )


def figure_changes(
    both: Sequence[Outcomes], unknown_share: float, prices: Sequence[Prices]
) -> dict[str, Change | None]:
    """Compare every figure. `both` have the same rows; `prices` has one for each, or is empty."""
    first, inside = both[0], both[0].inside
    traffic = sum(image_shares(first.correct, first.sets)) * np.where(
        inside, 1 - unknown_share, unknown_share
    )

    def ratios(side: int) -> dict[str, tuple[Array, Array]]:
        decisions, right = both[side].decisions, both[side].correct
        accepted = decisions.accepted
        found = {
            "answered_rightly": (accepted & right, inside),
            "accepted_error": (~right, accepted & inside),
            "recall": (accepted, right & ~decisions.withheld),
            "accuracy": (right, inside),
        }
        if not inside.all():
            found["unknown_accepted"] = accepted, ~inside
            found["accepted_error_with_unknown"] = ~right, accepted * traffic
        if prices:
            costs = image_costs(prices[side], accepted, decisions.predicted, both[side].labels)
            found["cost"] = costs, traffic
        return found

    old, new = ratios(0), ratios(1)
    return {
        name: paired_change(
            [values * counted for values, counted in (old[name], new[name])],
            [old[name][1], new[name][1]],
            higher_is_better=name in _HIGHER_IS_BETTER,
            most=prices[0].highest if name == "cost" else 1,
        )
        for name in old
    }


def set_change(both: Sequence[Outcomes], number: int) -> Change | None:
    """Compare the share of one OOD set that is accepted."""
    members = both[0].sets == number
    accepted = [each.decisions.accepted & members for each in both]
    return paired_change(accepted, [members, members], higher_is_better=False)


def flipped_rows(both: Sequence[Outcomes]) -> dict[FlipKind, Array]:
    """Find the flipped rows, worst kind first, and furthest from the new threshold first."""
    old, new = (each.decisions.accepted * np.where(each.correct, 1, -1) for each in both)
    kinds: dict[FlipKind, Array] = {
        "now_wrong": (new < 0) & (old >= 0),
        "right_lost": (new == 0) & (old > 0),
        "wrong_avoided": (new == 0) & (old < 0),
        "now_right": (new > 0) & (old <= 0),
    }
    decisions = both[1].decisions
    order = np.argsort(-np.abs(decisions.confidence - decisions.threshold), kind="stable")
    return {kind: order[chosen[order]] for kind, chosen in kinds.items()}


def release_gate(figures: dict[str, Change | None], margin: float) -> ReleaseGate:
    """Pass if the intervals rule out a loss above `margin`. So too few images fail."""

    def loss(name: str) -> float | None:
        if (change := figures[name]) is None:
            return None
        return -change.difference.low if name in _HIGHER_IS_BETTER else change.difference.high

    losses = {name: loss(name) for name in _GATED if name in figures}
    failed = {name: most for name, most in losses.items() if most is None or most > margin}
    return ReleaseGate(margin=margin, failed=failed, passed=not failed)
