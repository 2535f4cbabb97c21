"""From the measured images to the results, with the warnings that they call for."""

from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import Target
from sircplus.bundle.stored_scores import Rows
from sircplus.classifier import SelectiveClassifier
from sircplus.scores import Parameters
from sircplus_calibration.evaluation.answers import Answers
from sircplus_calibration.evaluation.bootstrap import draw_count
from sircplus_calibration.evaluation.figures import score_figures
from sircplus_calibration.evaluation.image_sets import ImageSet, as_text
from sircplus_calibration.evaluation.measuring import Measured
from sircplus_calibration.evaluation.metrics import Costs
from sircplus_calibration.evaluation.results import AtThreshold, Evaluation, Gate, Mistake, SetFacts
from sircplus_calibration.progress import Journal

_MISTAKES_OF_EACH_KIND = 12


def summarize(
    classifier: SelectiveClassifier,
    sets: Sequence[ImageSet],
    measured: Measured,
    costs: Costs,
    parameters: Parameters,
    limit: float | None,
    journal: Journal,
) -> Evaluation:
    manifest, answers = classifier.manifest, measured.answers
    ood_names = [images.name for images in sets[1:]]
    facts = [
        _facts(images, measured.digests[answers.sets == number], classifier.rows, journal)
        for number, images in enumerate(sets)
    ]
    at_threshold = answers.at_threshold(ood_names, costs)
    _check_target(manifest.target, at_threshold, journal)
    risk = at_threshold.risk.value if at_threshold.risk else None
    gate = None
    if limit is not None:
        gate = Gate(limit=limit, risk=risk, passed=risk is not None and risk <= limit)
    with journal.step("Computing the metrics"):
        threads = classifier.backend.threads
        scores = score_figures(measured.sweeps, answers.sets, ood_names, costs, threads)
    return Evaluation(
        bundle_id=manifest.id,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        precision=classifier.precision,
        device=classifier.backend.name,
        served_score=str(classifier.stages[-1].variant.recipe),
        target=manifest.target,
        alpha=costs.alpha,
        beta=costs.beta,
        parameters=parameters,
        bootstrap_draws=draw_count(len(answers.sets)),
        id_set=facts[0],
        ood_sets=facts[1:],
        at_threshold=at_threshold,
        gate=gate,
        scores=scores,
        skipped_scores=measured.skipped,
        classes=answers.by_class(manifest.classes),
        mistakes=[_mistake(row, sets, measured, manifest.classes) for row in mistake_rows(answers)],
        warnings=journal.warnings,
    )


def mistake_rows(answers: Answers) -> list[int]:
    """The most confident wrong answers to ID images, then the most confident to OOD images."""
    order = np.argsort(-answers.decisions.confidence, kind="stable")
    kinds = (answers.inside & ~answers.correct, ~answers.inside)
    return [row for kind in kinds for row in order[kind[order]][:_MISTAKES_OF_EACH_KIND].tolist()]


def _mistake(
    row: int, sets: Sequence[ImageSet], measured: Measured, classes: Sequence[str]
) -> Mistake:
    answers = measured.answers
    images, decisions = sets[answers.sets[row]], answers.decisions
    return Mistake(
        set=images.name,
        path=as_text(images.paths[measured.positions[row]]) if images.paths else None,
        label=classes[answers.labels[row]] if answers.inside[row] else None,
        predicted=classes[decisions.predicted[row]],
        confidence=decisions.confidence[row],
        accepted=bool(decisions.accepted[row]),
    )


def _facts(images: ImageSet, digests: Array, rows: Rows, journal: Journal) -> SetFacts:
    seen = int(np.isin(digests, np.concatenate([rows.validation, rows.others])).sum())
    unreadable = len(images.labels) - len(digests)
    if seen:
        journal.warn(
            f"{seen:,} of the {len(digests):,} images in {images.name!r} were used in calibration, "
            "so these figures are likely too good. Evaluate on other images."
        )
    if unreadable:
        journal.warn(f"{unreadable:,} unreadable image(s) in {images.name!r} are in no figure.")
    return SetFacts(
        name=images.name, images=len(digests), unreadable=unreadable, used_in_calibration=seen
    )


def _check_target(target: Target, found: AtThreshold, journal: Journal) -> None:
    if target.kind == "max_error":
        rate = found.accepted_error
        missed = rate is not None and rate.low > target.value
    else:
        rate = found.recall if target.kind == "recall" else found.coverage
        missed = rate is not None and rate.high < target.value
    if rate and missed:
        journal.warn(
            f"The bundle misses its target ({target}): here it is {rate.value:.1%}. These images "
            "differ from the validation images, or those were too few."
        )
