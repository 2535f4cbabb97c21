"""Building a variant in lower precision, and keeping it only if it costs no real quality."""

from dataclasses import replace

import numpy as np

from sircplus.backends.base import Precision
from sircplus.decision import Rule
from sircplus.errors import UsageError
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.operating_point import fit_operating_point
from sircplus_calibration.fitting.study import Study, validate
from sircplus_calibration.fitting.variant import FittedVariant, fit_variant
from sircplus_calibration.graph.half_range import HalfOverflowError
from sircplus_calibration.graph.precision import in_precision, milliseconds_per_image

MAX_LOSS = 0.01
_RANGE_IMAGES = 100


class DroppedError(UsageError):
    """Why a variant is not worth keeping."""


def faster_main(
    study: Study, exact: FittedVariant, precision: Precision, extraction: Extraction
) -> FittedVariant | None:
    """The main model in that precision; None, with a warning, if it is not worth serving."""
    try:
        faster = fit_faster(study, exact, precision, extraction, MAX_LOSS)
        loss = _accepted_and_wrong(study, faster, exact) - _accepted_and_wrong(study, exact, exact)
        _check_loss("accepts and gets wrong {:.1f} points more of the images", loss, MAX_LOSS)
    except UsageError as reason:
        extraction.log.warn(f"{precision} was dropped, so fp32 is served. {reason}")
        return None
    return faster


def fit_faster(
    study: Study,
    exact: FittedVariant,
    precision: Precision,
    extraction: Extraction,
    max_loss: float,
) -> FittedVariant:
    """Raises `DroppedError` if it is slower, overflows, or loses over `max_loss` of accuracy."""
    network, rows = exact.graph.network, study.split.rows
    try:
        with extraction.log.step(f"{network.name}: converting to {precision}"):
            content = in_precision(network, precision, study.samples[:_RANGE_IMAGES])
            milliseconds = milliseconds_per_image(content, study.probes, extraction.backend)
    except HalfOverflowError as error:
        raise DroppedError(error) from error
    except Exception as error:  # the converters raise anything on graphs they do not expect
        raise DroppedError(f"The conversion failed ({type(error).__name__}).") from error
    if study.options.precision == "auto" and milliseconds >= exact.graph.milliseconds:
        raise DroppedError("It is no faster on this machine.")
    graph = replace(exact.graph, precision=precision, content=content, milliseconds=milliseconds)
    validation = validate(study, graph, extraction)
    if validation is None:
        raise DroppedError("Its outputs overflow.")
    before, after = exact.scores.validation["predicted"], validation.predicted
    loss = float(rows.correct(before).mean() - rows.correct(after).mean())
    _check_loss("is {:.1f} points less accurate on --val", loss, max_loss)
    return fit_variant(study, graph, validation, extraction)


def _accepted_and_wrong(study: Study, fitted: FittedVariant, exact: FittedVariant) -> float:
    """Without labels, an answer counts as wrong where it is not fp32's."""
    rows = study.split.rows
    point = fit_operating_point([fitted], rows, study.target, precisions_tried=2)
    decisions = Rule.of(point).decide([fitted.scores.validation])
    truth = rows.labels if rows.labelled else exact.scores.validation["predicted"]
    return float(np.mean(decisions.accepted & (decisions.predicted != truth)))


def _check_loss(finding: str, loss: float, limit: float) -> None:
    if loss > limit + 1e-9:
        raise DroppedError(f"It {finding.format(100 * loss)}; the limit is {100 * limit:g}.")
