"""Building a variant in lower precision, and keeping it only if it costs no real quality."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sircplus.arrays import Array
from sircplus.backends.base import Precision
from sircplus.decision import Decisions, Rule
from sircplus.errors import UsageError
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.agreement import MAX_LOSS, Leaders, is_harm
from sircplus_calibration.fitting.operating_point import fit_operating_point
from sircplus_calibration.fitting.sound_int8 import DroppedError, Fidelity, sound_int8
from sircplus_calibration.fitting.study import Graph, Study, validate
from sircplus_calibration.fitting.variant import FittedVariant, fit_variant
from sircplus_calibration.graph.half_range import HalfOverflowError
from sircplus_calibration.graph.precision import in_fp16, milliseconds_per_image

_RANGE_IMAGES = 100


def faster_main(
    study: Study, exact: FittedVariant, precision: Precision, extraction: Extraction
) -> FittedVariant | None:
    """The main model in that precision; None, with a note, if it is not worth serving."""
    try:
        graph = faster_graph(study, exact.graph, Fidelity(exact.leaders), precision, extraction)
        faster = _fit_checked(study, exact, graph, extraction)
    except UsageError as reason:
        extraction.log.note(f"{precision} was dropped, so the model is served in fp32. {reason}")
        return None
    if graph.share_in_fp32:
        extraction.log.note(
            f"{graph.share_in_fp32:.0%} of the layers are too sensitive for {precision}, and stay "
            "in fp32."
        )
    return faster


def faster_graph(
    study: Study, exact: Graph, fidelity: Fidelity, precision: Precision, extraction: Extraction
) -> Graph:
    """Raises `DroppedError` if it fails or is no faster."""

    def convert() -> tuple[bytes, float]:
        if precision != "int8":
            return in_fp16(exact.network, range_samples(study, extraction)), 0
        made = sound_int8(study, exact.network, fidelity, extraction)
        return made.content, made.share_in_fp32

    return converted(study, exact, precision, convert, study.probes, extraction)


def range_samples(study: Study, extraction: Extraction) -> Array:
    """Pixels from which to learn how large a network's values get."""
    some = study.split.positions[~study.split.reserved][:_RANGE_IMAGES]
    return extraction.pixels([study.inputs.val.paths[at] for at in some])


def converted(
    study: Study,
    exact: Graph,
    precision: Precision,
    convert: Callable[[], tuple[bytes, float]],
    probes: Array,
    extraction: Extraction,
) -> Graph:
    """Time what `convert` gives: a graph's content, and the share of it that stays in fp32."""
    try:
        with extraction.log.step(f"{exact.network.name}: converting to {precision}"):
            content, share = convert()
            milliseconds = milliseconds_per_image(content, probes, extraction.backend)
    except (HalfOverflowError, DroppedError) as error:
        raise DroppedError(error) from error
    except Exception as error:  # the converters raise anything on graphs they do not expect
        raise DroppedError(f"The conversion failed ({type(error).__name__}).") from error
    if study.options.precision == "auto" and milliseconds >= exact.milliseconds:
        raise DroppedError("It is no faster on this machine.")
    return replace(
        exact, precision=precision, content=content, milliseconds=milliseconds, share_in_fp32=share
    )


def _fit_checked(
    study: Study, exact: FittedVariant, graph: Graph, extraction: Extraction
) -> FittedVariant:
    """--val is checked by itself, and first: a model is surer of the images that it trained on."""
    rows, validation = study.split.rows, validate(study, graph, extraction)
    if validation is None:
        raise DroppedError("Its outputs overflow.")
    before, after = exact.scores.validation["predicted"], validation.predicted
    _check("is {} less accurate on --val", 1.0 * rows.correct(before) - rows.correct(after))
    regret = "is about {} less accurate, by the answers that it changes"
    _check(regret, exact.leaders.regret(Leaders.of(validation)))

    faster = fit_variant(study, graph, validation, extraction)
    _check(regret, exact.leaders.regret(faster.leaders))
    truth = rows.labels if rows.labelled else before  # without labels, fp32 counts as right
    losses = more_accepted_mistakes(_decisions(study, exact), _decisions(study, faster), truth)
    _check("accepts and gets wrong {} more of the images", losses)
    return faster


def _decisions(study: Study, fitted: FittedVariant) -> Decisions:
    point = fit_operating_point([fitted], study.split.rows, study.target, precisions_tried=2)
    return Rule.of(point).decide([fitted.scores.validation])


def more_accepted_mistakes(exact: Decisions, faster: Decisions, truth: Array) -> Array:
    """For each image, with both accepting as many. Each threshold falls where it does partly by
    luck, which moves many images one way and would pass for harm."""
    margins = np.where(faster.withheld, -np.inf, faster.confidence - faster.threshold)
    accepted = (-margins).argsort(kind="stable").argsort() < exact.accepted.sum()
    before = exact.accepted & (exact.predicted != truth)
    return np.asarray(1.0 * (accepted & (faster.predicted != truth)) - before)


def _check(finding: str, losses: Array) -> None:
    if is_harm(losses):
        points = f"{100 * losses.mean():.1f} points"
        raise DroppedError(f"It {finding.format(points)}; the limit is {100 * MAX_LOSS:g}.")
