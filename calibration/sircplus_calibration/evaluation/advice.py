"""What an evaluation's figures suggest doing."""

from collections.abc import Iterator

from sircplus.bundle.manifest import Manifest, Target
from sircplus.bundle.target_text import target_options
from sircplus_calibration.evaluation.formatting import percent
from sircplus_calibration.evaluation.results import SERVED, Evaluation

_MANY_UNKNOWNS = 0.2
_CHANCE_TOLERANCE = 0.05


def advise(evaluation: Evaluation, manifest: Manifest) -> Iterator[str]:
    """Yield advice, but only where a 95% interval supports it."""
    yield from _on_cost(evaluation, manifest)
    yield from _on_scores(evaluation)
    passing = evaluation.at_threshold.ood_accepted
    worst = max(passing, key=lambda name: passing[name].low, default=None)
    if worst is not None and passing[worst].low > _MANY_UNKNOWNS:
        yield (
            f"{percent(passing[worst])} of {worst!r} get an answer. To refuse more, calibrate with "
            "a few dozen other images of that kind in --outliers."
        )
    for quarter in evaluation.reliability:
        if quarter.stated > max(quarter.right.high, quarter.right.value + _CHANCE_TOLERANCE):
            yield (
                f"chance_right is too high for these images: where it says "
                f"{percent(quarter.stated)}, {percent(quarter.right)} are right. Calibrate on "
                "images like them."
            )
            break


def _on_cost(evaluation: Evaluation, manifest: Manifest) -> Iterator[str]:
    prices, cost, own = evaluation.prices, evaluation.at_threshold.cost, manifest.target
    if not prices or not cost:
        return
    # Without OOD images, nothing was learned of the bundle's own share.
    share = round(1 - evaluation.alpha, 10) if evaluation.ood_sets else own.unknown_share or 0
    traffic = f"If {percent(share)} of traffic is like --ood, " if evaluation.ood_sets else ""
    if cost.low > prices.review:
        times = f"costs {cost.value / prices.review:.2f} times as much as reviewing everything."
        yield f"{traffic}this {times}" if traffic else f"This {times}"
    if (own.prices, own.unknown_share) != (prices, share):
        target = Target.of_prices(prices, share)
        target = target.model_copy(update={"always_review": own.always_review})
        given = " Check the share first: it is this evaluation's 1 − α." if traffic else ""
        yield (
            f"The thresholds were not set for these costs.{given} To set them, run "
            f"`sircplus retarget` with {target_options(target, manifest.classes)}"
        )


def _on_scores(evaluation: Evaluation) -> Iterator[str]:
    gaps = {
        name: gap.high
        for name, figures in evaluation.scores.items()
        if (gap := figures.risk_at_95_minus_served) and gap.high < 0 and name != "odin"
    }
    if gaps:
        best = min(gaps, key=gaps.__getitem__)
        theirs, ours = (percent(evaluation.scores[name].risk_at_95) for name in (best, SERVED))
        yield (
            f"{best} beats the served confidence here: its Risk@95 is {theirs}, against {ours}. "
            f"To serve it, calibrate with --score {best}. It is the best of many, so confirm that "
            "on other images."
        )
