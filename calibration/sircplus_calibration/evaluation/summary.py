"""Turns the measured images into an evaluation's results and warnings."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from sircplus.bundle.manifest import Prices, Target
from sircplus.bundle.stored_scores import CalibrationRows
from sircplus.classifier import SelectiveClassifier
from sircplus.scores import Parameters
from sircplus_calibration.evaluation.advice import advise
from sircplus_calibration.evaluation.bootstrap import draw_count, score_figures
from sircplus_calibration.evaluation.image_sets import ImageSet, as_text
from sircplus_calibration.evaluation.measuring import Measured
from sircplus_calibration.evaluation.metrics import Costs
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.evaluation.reliability import served_reliability
from sircplus_calibration.evaluation.results import AtThreshold, Evaluation, Gate, Mistake, SetFacts
from sircplus_calibration.run_log import RunLog, name_images

_MISTAKES_OF_EACH_KIND = 12


def summarize(
    classifier: SelectiveClassifier,
    sets: Sequence[ImageSet],
    measured: Measured,
    costs: Costs,
    prices: Prices | None,
    parameters: Parameters,
    limit: float | None,
    log: RunLog,
) -> Evaluation:
    """Compute every figure of an evaluation. `limit` is that of --fail-above."""
    manifest, outcomes = classifier.manifest, measured.outcomes
    ood_names = [images.name for images in sets[1:]]
    id_set, *ood_sets = set_facts(sets, measured, classifier.rows, log)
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
        parameters=parameters,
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
            _mistake(row, sets, measured, manifest.classes) for row in mistake_rows(outcomes)
        ],
        warnings=log.warnings,
    )
    return evaluation.model_copy(update={"advice": list(advise(evaluation, manifest))})


def mistake_rows(outcomes: Outcomes) -> list[int]:
    """Find the most confident wrong answers to ID images, and then to OOD images."""
    order = np.argsort(-outcomes.decisions.confidence, kind="stable")
    kinds = (outcomes.inside & ~outcomes.correct, ~outcomes.inside)
    return [row for kind in kinds for row in order[kind[order]][:_MISTAKES_OF_EACH_KIND].tolist()]


def _mistake(
    row: int, sets: Sequence[ImageSet], measured: Measured, classes: Sequence[str]
) -> Mistake:
    outcomes = measured.outcomes
    images, decisions = sets[outcomes.sets[row]], outcomes.decisions
    return Mistake(
        set=images.name,
        path=as_text(images.paths[measured.positions[row]]) if images.paths else None,
        label=classes[outcomes.labels[row]] if outcomes.inside[row] else None,
        predicted=classes[decisions.predicted[row]],
        confidence=decisions.confidence[row],
        accepted=bool(decisions.accepted[row]),
    )


def set_facts(
    sets: Sequence[ImageSet], measured: Measured, rows: CalibrationRows, log: RunLog
) -> Iterator[SetFacts]:
    """Count each set's images, and warn of those that are unreadable or that calibration used."""
    used = np.isin(measured.digests, np.concatenate([rows.validation, rows.others]))
    for number, images in enumerate(sets):
        own = measured.outcomes.sets == number
        read, seen = int(own.sum()), measured.positions[own & used]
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
