"""`--fast-model`: the user's own small model in front of the main one."""

from functools import partial

from sircplus.errors import UsageError
from sircplus_calibration.fitting.context import Context
from sircplus_calibration.fitting.members.classifier import FittedClassifier, fit_classifier
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.members.lineup import Lineup, Lineups
from sircplus_calibration.fitting.speed.int8 import Fidelity
from sircplus_calibration.fitting.speed.precision import faster_graph
from sircplus_calibration.fitting.thresholds.exit import exit_rows
from sircplus_calibration.fitting.thresholds.rules import RuleFit
from sircplus_calibration.graph.network import Network

_LEAST_AGREEMENT = 0.25
# A weaker first stage only answers less, so it may drift far more than the main one.
_MAX_DRIFT = 0.05


def given_cascades(context: Context, network: Network, lineups: Lineups) -> Lineups:
    """Put the network in front of each lineup, in that lineup's precision or else in fp32."""
    main = lineups["fp32"].main
    graph = Graph.exact(network, main.graph.probes, context.extraction.backend)
    exact = _fit_first_stage(context, graph, main)
    return {name: _quickest(context, exact, lineup) for name, lineup in lineups.items()}


def cascade_milliseconds(context: Context, cascade: Lineup) -> float:
    """The networks' time for an average image."""
    rows, (first, main) = context.table.rows, (s.graph.milliseconds for s in cascade.stages)
    fit = RuleFit(cascade.scored(), rows, context.target)
    if fit.exit_confidence is None:
        return main
    passed_on = fit.columns[0]["confidence"][exit_rows(rows, context.target)] < fit.exit_confidence
    return first + float(passed_on.mean()) * main


def _fit_first_stage(context: Context, graph: Graph, main: FittedClassifier) -> FittedClassifier:
    outputs = graph.run(context.table, context.extraction)
    agreement = (outputs.predicted == main.columns["predicted"])[context.table.validation].mean()
    if agreement < _LEAST_AGREEMENT:
        raise UsageError(
            f"--fast-model agrees with --model on only {agreement:.0%} of --val. Both must have "
            "the same classes in the same order."
        )
    return fit_classifier(context, graph, outputs)


def _quickest(context: Context, exact: FittedClassifier, lineup: Lineup) -> Lineup:
    milliseconds, main = partial(cascade_milliseconds, context), lineup.main.graph
    cascade = lineup.behind(exact)
    if main.precision != "fp32":
        try:
            fidelity = Fidelity(exact.top[0], _MAX_DRIFT)
            graph = faster_graph(context, exact.graph, main.precision, fidelity)
            faster = lineup.behind(_fit_first_stage(context, graph, lineup.main))
            cascade = min(faster, cascade, key=milliseconds)
        except UsageError as reason:
            context.log.note(f"The fast model stays in fp32. {reason}")
    if milliseconds(cascade) >= main.milliseconds:
        context.log.warn(
            f"In {main.precision}, the fast model cannot answer enough images to save time. "
            "Calibrate without --fast-model, or try another one."
        )
    return cascade
