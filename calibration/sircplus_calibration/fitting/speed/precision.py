"""Converting a graph to a lower precision, and keeping it only if it costs no real quality."""

from dataclasses import replace

import numpy as np

from sircplus.arrays import Array
from sircplus.backends.base import Precision
from sircplus.decision import Decisions
from sircplus.errors import UsageError
from sircplus_calibration.fitting.context import Context
from sircplus_calibration.fitting.members.classifier import FittedClassifier, fit_classifier
from sircplus_calibration.fitting.members.graph import DroppedError, Graph
from sircplus_calibration.fitting.members.lineup import Lineup, Lineups
from sircplus_calibration.fitting.members.training import TopClasses
from sircplus_calibration.fitting.speed.int8 import Fidelity, sound_int8
from sircplus_calibration.fitting.thresholds.rules import RuleFit
from sircplus_calibration.graph.int8 import encoder_int8
from sircplus_calibration.graph.precision import in_fp16

_MAX_LOSS = 0.01
# A sound graph meets several checks, each of which should fail it far less than once in 100.
_STANDARD_ERRORS = 2.5
_RANGE_IMAGES = 100
# Below this, handling the request takes far longer than the network does.
_SMALLEST_GRAPH_BYTES = 1 << 20


def faster_precision(context: Context, exact: Graph) -> Precision | None:
    """The precision to try for this graph beside fp32, if any."""
    if (asked := context.options.precision) != "auto":
        return None if asked == "fp32" else asked
    is_large = len(exact.content) >= _SMALLEST_GRAPH_BYTES
    return context.extraction.backend.precisions[0] if is_large else None


def faster_graph(
    context: Context, exact: Graph, precision: Precision, fidelity: Fidelity | None = None
) -> Graph:
    """Convert a graph. Raises `DroppedError` if that fails or is no faster.

    In INT8 a classifier is held to a `fidelity`. A second opinion's encoder has none.
    """
    table, extraction = context.table, exact.viewing(context.extraction)
    try:
        with context.log.step(f"{exact.network.name}: converting to {precision}"):
            if precision == "int8" and fidelity:
                content, share = sound_int8(table, exact.network, fidelity, extraction)
            else:
                samples = extraction.pixels(table.images[table.fitting][:_RANGE_IMAGES].tolist())
                convert = encoder_int8 if precision == "int8" else in_fp16
                content, share = convert(exact.network, samples), 0
            converted = replace(exact, precision=precision, content=content, share_in_fp32=share)
            faster = converted.timed(extraction.backend)
    except UsageError as error:
        raise DroppedError(error) from error
    except Exception as error:  # the converters raise anything on graphs they do not expect
        raise DroppedError(f"The conversion failed ({type(error).__name__}).") from error
    if context.options.precision == "auto" and faster.milliseconds >= exact.milliseconds:
        raise DroppedError("It is no faster on this machine.")
    return faster


def in_each_precision(context: Context, exact: Lineup) -> Lineups:
    """The main model in fp32, and in a faster precision if that is worth serving."""
    lineups: Lineups = {"fp32": exact}
    if not (precision := faster_precision(context, exact.main.graph)):
        return lineups
    try:
        graph = faster_graph(context, exact.main.graph, precision, Fidelity(exact.main.top[0]))
        lineups[precision] = replace(exact, main=_fit_checked(context, exact, graph))
    except UsageError as reason:
        context.log.note(f"{precision} was dropped, so the model is served in fp32. {reason}")
        return lineups
    if graph.share_in_fp32:
        context.log.note(
            f"{graph.share_in_fp32:.0%} of the layers are too sensitive for {precision}, and stay "
            "in fp32."
        )
    return lineups


def more_accepted_mistakes(exact: Decisions, faster: Decisions, truth: Array) -> Array:
    """Each image's change in being accepted and wrong, with both graphs accepting as many.

    Each threshold falls where it does partly by luck, which would otherwise pass for harm.
    """
    margins = np.where(faster.withheld, -np.inf, faster.confidence - faster.threshold)
    accepted = (-margins).argsort(kind="stable").argsort() < exact.accepted.sum()
    before = exact.accepted & (exact.predicted != truth)
    return np.asarray(1.0 * (accepted & (faster.predicted != truth)) - before)


def is_harm(losses: Array) -> bool:
    """Whether the images' mean loss is over the limit, and over half of it beyond doubt."""
    doubt = _STANDARD_ERRORS * losses.std() / np.sqrt(len(losses))
    return bool(losses.mean() > max(_MAX_LOSS, _MAX_LOSS / 2 + doubt))


def _fit_checked(context: Context, exact: Lineup, graph: Graph) -> FittedClassifier:
    """Fit the graph, or raise `DroppedError`. --val is checked first, and by itself, since a model
    is surer of the images that it trained on."""
    table, rows, outputs = (
        context.table,
        context.table.rows,
        graph.run(context.table, context.extraction),
    )
    before, after = (
        p[table.validation] for p in (exact.main.columns["predicted"], outputs.predicted)
    )
    _check("is {} less accurate on --val", 1.0 * rows.correct(before) - rows.correct(after))
    regret = "is about {} less accurate, by the answers that it changes"
    _check(regret, exact.main.top[0].regret(TopClasses.of(outputs)))

    faster = fit_classifier(context, graph, outputs)
    _check(regret, TopClasses.join(exact.main.top).regret(TopClasses.join(faster.top)))
    fits = (
        RuleFit(lineup.scored(), rows, context.target, precisions_tried=2)
        for lineup in (exact, replace(exact, main=faster))
    )
    old, new = (fit.rule().decide(fit.columns) for fit in fits)
    truth = rows.labels if rows.labelled else before  # without labels, fp32 counts as right
    _check("accepts and gets wrong {} more of the images", more_accepted_mistakes(old, new, truth))
    return faster


def _check(finding: str, losses: Array) -> None:
    if is_harm(losses):
        points = f"{100 * losses.mean():.1f} points"
        raise DroppedError(f"It {finding.format(points)}; the limit is {100 * _MAX_LOSS:g}.")
