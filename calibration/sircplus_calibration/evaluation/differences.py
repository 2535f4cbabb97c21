"""How two bundles differ on the same images, and the schema of `compare`'s JSON."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from sircplus.arrays import Array
from sircplus.backends.base import Precision
from sircplus.bundle.manifest import Prices, Rate, Target
from sircplus_calibration.evaluation.bootstrap import tidy
from sircplus_calibration.evaluation.metrics import image_shares
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.evaluation.results import SetFacts
from sircplus_calibration.fitting.thresholds.costs import image_costs

Kind = Literal["now_wrong", "right_lost", "wrong_avoided", "now_right"]

# Rejecting everything would improve the last two, so the first keeps that from passing.
GATED = ("answered_rightly", "accepted_error", "unknown_accepted")
_HIGHER_IS_BETTER = ("answered_rightly", "recall", "accuracy")
_Z = 1.959964


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Change(_Record):
    """`difference` is new − old, with its 95% interval. A `verdict` needs that to exclude 0."""

    old: float
    new: float
    difference: Rate
    verdict: Literal["better", "worse"] | None


class Side(_Record):
    """One of the two bundles."""

    bundle_id: str
    name: str
    note: str
    precision: Precision
    target: Target
    id_set: SetFacts
    ood_sets: list[SetFacts]


class Answer(_Record):
    accepted: bool
    predicted: str
    confidence: float
    threshold: float


class Flip(_Record):
    """An image that moved between a right answer, a rejection and a wrong answer."""

    kind: Kind
    set: str
    path: str | None
    label: str | None
    old: Answer
    new: Answer


class ReleaseGate(_Record):
    """`failed` has each figure that may be worse by more than the margin, and by how much. That
    is null if one of the bundles leaves the figure undefined."""

    margin: float
    failed: dict[str, float | None]
    passed: bool


class BundleComparison(_Record):
    """What `compare` finds. A figure that is undefined for either bundle is null."""

    created: str
    old: Side
    new: Side
    unknown_share: float
    figures: dict[str, Change | None]
    ood_accepted: dict[str, Change | None]
    flips: list[Flip]
    gate: ReleaseGate | None
    warnings: list[str]


def paired_change(
    parts: Sequence[Array], wholes: Sequence[Array], *, higher_is_better: bool, most: float = 1
) -> Change | None:
    """Of Σpart / Σwhole, old and then new, by the delta method. A part is at most `most` wholes.

    As in Bonett and Price's interval for paired shares, one more image is taken to have changed
    in each direction. Without that, a set in which nothing changed would prove that nothing can.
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
    """`both` have the same rows. `prices` are by each one's own class numbers, if there are any."""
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
    """In the share of one OOD set that is accepted."""
    members = both[0].sets == number
    accepted = [each.decisions.accepted & members for each in both]
    return paired_change(accepted, [members, members], higher_is_better=False)


def flipped_rows(both: Sequence[Outcomes]) -> dict[Kind, Array]:
    """From the worst kind to the best. Within one, the furthest from the new threshold lead."""
    old, new = (each.decisions.accepted * np.where(each.correct, 1, -1) for each in both)
    kinds: dict[Kind, Array] = {
        "now_wrong": (new < 0) & (old >= 0),
        "right_lost": (new == 0) & (old > 0),
        "wrong_avoided": (new == 0) & (old < 0),
        "now_right": (new > 0) & (old <= 0),
    }
    decisions = both[1].decisions
    order = np.argsort(-np.abs(decisions.confidence - decisions.threshold), kind="stable")
    return {kind: order[chosen[order]] for kind, chosen in kinds.items()}


def release_gate(figures: dict[str, Change | None], margin: float) -> ReleaseGate:
    """A figure passes only if its interval rules out a larger loss: too few images fail."""

    def loss(name: str) -> float | None:
        if (change := figures[name]) is None:
            return None
        return -change.difference.low if name in _HIGHER_IS_BETTER else change.difference.high

    losses = {name: loss(name) for name in GATED if name in figures}
    failed = {name: most for name, most in losses.items() if most is None or most > margin}
    return ReleaseGate(margin=margin, failed=failed, passed=not failed)
