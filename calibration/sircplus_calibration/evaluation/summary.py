"""From the measured images to the results, with the warnings that they call for."""

from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import Prices, Target
from sircplus.bundle.stored_scores import CalibrationRows
from sircplus.classifier import SelectiveClassifier
from sircplus.scores import Parameters
from sircplus_calibration.evaluation.advice import advise
from sircplus_calibration.evaluation.bootstrap import draw_count
from sircplus_calibration.evaluation.figures import score_figures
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
    """Every figure of an evaluation. `limit` is that of --fail-above."""
    manifest, outcomes = classifier.manifest, measured.outcomes
    ood_names = [images.name for images in sets[1:]]
    facts = set_facts(sets, measured, classifier.rows, log)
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
        id_set=facts[0],
        ood_sets=facts[1:],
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
    """The most confident wrong answers to ID images, then the most confident to OOD images."""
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
) -> list[SetFacts]:
    """With a warning for images that are unreadable, or that the bundle has seen."""
    return [
        _facts(images, measured, measured.outcomes.sets == number, rows, log)
        for number, images in enumerate(sets)
    ]


def _facts(
    images: ImageSet, measured: Measured, own: Array, rows: CalibrationRows, log: RunLog
) -> SetFacts:
    digests = measured.digests[own]
    used = np.isin(digests, np.concatenate([rows.validation, rows.others]))
    if paths := images.paths:
        name_images("Used in calibration", [paths[at] for at in measured.positions[own][used]])
    seen = int(used.sum())
    unreadable = len(images.labels) - len(digests)
    if seen:
        log.warn(
            f"{seen:,} of the {len(digests):,} images in {images.name!r} were used in calibration, "
            "so these figures are likely too good. Evaluate on other images."
        )
    if unreadable:
        log.warn(f"{unreadable:,} unreadable image(s) in {images.name!r} are in no figure.")
    return SetFacts(
        name=images.name, images=len(digests), unreadable=unreadable, used_in_calibration=seen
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
