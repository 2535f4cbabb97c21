"""Putting a fast model in front of each variant of the main one."""

from functools import partial

from sircplus.errors import UsageError
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.cascade import exit_rows
from sircplus_calibration.fitting.faster_variant import faster_graph
from sircplus_calibration.fitting.rules import RuleFit
from sircplus_calibration.fitting.sound_int8 import Fidelity
from sircplus_calibration.fitting.study import Graph, Study, validate
from sircplus_calibration.fitting.variant import FittedVariant, fit_variant

_LEAST_AGREEMENT = 0.25
# A weaker first stage only answers less, so it may drift far more than the main one.
_MAX_DRIFT = 0.05


def fit_first_stage(
    study: Study, graph: Graph, main: FittedVariant, extraction: Extraction
) -> FittedVariant:
    """The fast model, checked against the main one."""
    validation = validate(study, graph, extraction)
    if validation is None:
        raise UsageError("--fast-model gives NaN or infinite outputs on --val.")
    agreement = (validation.predicted == main.scores.validation["predicted"]).mean()
    if agreement < _LEAST_AGREEMENT:
        raise UsageError(
            f"--fast-model agrees with --model on only {agreement:.0%} of --val. Both must have "
            "the same classes in the same order."
        )
    return fit_variant(study, graph, validation, extraction)


def cascade_milliseconds(study: Study, first: FittedVariant, main: FittedVariant) -> float:
    """The networks' time for an average image."""
    rows, target = study.split.rows, study.target
    lowest = RuleFit([first, main], rows, target).exit_confidence
    if lowest is None:
        return main.graph.milliseconds
    passed_on = first.scores.validation["confidence"][exit_rows(rows, target)] < lowest
    return first.graph.milliseconds + float(passed_on.mean()) * main.graph.milliseconds


def quickest_cascade(
    study: Study, exact: FittedVariant, main: FittedVariant, extraction: Extraction
) -> list[FittedVariant]:
    """`main` behind the fast model, in main's precision or in fp32: whichever is quicker in all."""
    milliseconds = partial(cascade_milliseconds, study, main=main)
    first, log = exact, extraction.log
    if main.precision != "fp32":
        try:
            fidelity = Fidelity(exact.leaders, _MAX_DRIFT)
            graph = faster_graph(study, exact.graph, fidelity, main.precision, extraction)
            faster = fit_first_stage(study, graph, main, extraction)
            first = min(faster, exact, key=milliseconds)
        except UsageError as reason:
            log.note(f"The fast model stays in fp32. {reason}")
    if milliseconds(first) >= main.graph.milliseconds:
        log.warn(
            f"In {main.precision}, the fast model cannot answer enough images to save time. "
            "Calibrate without --fast-model, or try another one."
        )
    return [first, main]
