"""Turns the measured images into an evaluation's results, warnings and advice."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np

from sircplus.bundle.manifest import Manifest, Prices, Target
from sircplus.bundle.target_text import target_options
from sircplus_calibration.evaluation.bootstrap import draw_count, score_figures
from sircplus_calibration.evaluation.comparison import Compared
from sircplus_calibration.evaluation.measuring import Measured
from sircplus_calibration.evaluation.metrics import Costs
from sircplus_calibration.evaluation.outcomes import Outcomes, served_reliability
from sircplus_calibration.evaluation.results import (
    SERVED,
    AtThreshold,
    Evaluation,
    Gate,
    Mistake,
    SetFacts,
    percent,
)
from sircplus_calibration.run_log import RunLog, name_images

_MISTAKES_OF_EACH_KIND = 12

_MANY_UNKNOWNS = 0.2
_CHANCE_TOLERANCE = 0.05


def summarize(
    measured: Compared, costs: Costs, prices: Prices | None, limit: float | None, log: RunLog
) -> Evaluation:
    """Compute every figure of an evaluation. `limit` is that of --fail-above."""
    classifier, outcomes = measured.classifier, measured.outcomes
    manifest, ood_names = classifier.manifest, [images.name for images in measured.sets[1:]]
    id_set, *ood_sets = set_facts(measured, log)
    at_threshold = outcomes.at_threshold(ood_names, costs, prices)
    _check_target(manifest.target, at_threshold, log)
    risk = at_threshold.risk.value if at_threshold.risk else None
    gate = None
    if limit is not None:
        gate = Gate(limit=limit, risk=risk, passed=risk is not None and risk <= limit)
    with log.step("Computing the metrics"):
        threads = classifier.backend.threads
        scores = score_figures(measured.sweeps, outcomes.sets, ood_names, costs, threads)
    evaluation = Evaluation(
        bundle_id=manifest.id,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        precision=classifier.precision,
        device=classifier.backend.name,
        served_score=str(classifier.stages[-1].variant.recipe),
        target=manifest.target,
        alpha=costs.alpha,
        beta=costs.beta,
        prices=prices,
        parameters=measured.parameters,
        bootstrap_draws=draw_count(len(outcomes.sets)),
        id_set=id_set,
        ood_sets=ood_sets,
        at_threshold=at_threshold,
        reliability=served_reliability(classifier, outcomes),
        gate=gate,
        scores=scores,
        skipped_scores=measured.skipped,
        classes=outcomes.by_class(manifest.classes),
        mistakes=[
            Mistake(**measured.image(row), **measured.answer(row).model_dump(exclude={"threshold"}))
            for row in mistake_rows(outcomes)
        ],
        warnings=log.warnings,
    )
    return evaluation.model_copy(update={"advice": list(advise(evaluation, manifest))})


def mistake_rows(outcomes: Outcomes) -> list[int]:
    """Find the most confident wrong answers to ID images, and then to OOD images."""
    order = np.argsort(-outcomes.decisions.confidence, kind="stable")
    kinds = (outcomes.inside & ~outcomes.correct, ~outcomes.inside)
    return [row for kind in kinds for row in order[kind[order]][:_MISTAKES_OF_EACH_KIND].tolist()]


def set_facts(measured: Measured, log: RunLog) -> Iterator[SetFacts]:
    """Count each set's images, and warn of those that are unreadable or that calibration used."""
    rows, columns = measured.classifier.rows, measured.columns
    used = np.isin(columns["digest"], np.concatenate([rows.validation, rows.others]))
    for number, images in enumerate(measured.sets):
        own = measured.outcomes.sets == number
        read, seen = int(own.sum()), columns["position"][own & used]
        if paths := images.paths:
            name_images("Used in calibration", [paths[position] for position in seen])
        if len(seen):
            log.warn(
                f"{len(seen):,} of the {read:,} images in {images.name!r} were used in "
                "calibration, so these figures are likely too good. Evaluate on other images."
            )
        if unreadable := len(images.labels) - read:
            log.warn(f"{unreadable:,} unreadable image(s) in {images.name!r} are in no figure.")
        yield SetFacts(
            name=images.name, images=read, unreadable=unreadable, used_in_calibration=len(seen)
        )


def _check_target(target: Target, found: AtThreshold, log: RunLog) -> None:
    if target.kind == "cost":
        return
    if target.kind == "max_error":
        rate = found.accepted_error
        missed = rate is not None and rate.low > target.value
    else:
        rate = found.recall if target.kind == "recall" else found.coverage
        missed = rate is not None and rate.high < target.value
    if rate and missed:
        log.warn(
            f"The bundle misses its target ({target}): here it is {rate.value:.1%}. These images "
            "differ from the validation images, or those were too few."
        )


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
