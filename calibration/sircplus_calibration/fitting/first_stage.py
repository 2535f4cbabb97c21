"""Putting a fast model in front of each variant of the main one."""

from sircplus.errors import UsageError
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.faster_variant import faster_graph
from sircplus_calibration.fitting.operating_point import fit_operating_point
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


def quickest_cascade(
    study: Study, exact: FittedVariant, main: FittedVariant, extraction: Extraction
) -> list[FittedVariant]:
    """`main` behind the fast model, in main's precision or in fp32: whichever is quicker in all."""

    def milliseconds(first: FittedVariant) -> float:
        point = fit_operating_point([first, main], study.split.rows, study.target)
        return point.mean_time([first.graph.milliseconds, main.graph.milliseconds])

    first, log = exact, extraction.log
    if main.precision != "fp32":
        try:
            graph = faster_graph(
                study, exact.graph, exact.leaders, main.precision, extraction, _MAX_DRIFT
            )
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
