"""Converting a graph to a lower precision, and keeping it only if it costs no real quality."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path

import numpy as np
import safetensors.numpy

from sircplus.arrays import Array
from sircplus.backends.base import Precision
from sircplus.backends.onnx_runtime import ort
from sircplus.decision import Decisions
from sircplus.errors import UsageError
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.context import Context
from sircplus_calibration.fitting.members.classifier import FittedClassifier, fit_classifier
from sircplus_calibration.fitting.members.graph import DroppedError, Graph
from sircplus_calibration.fitting.members.lineup import Lineup, Lineups
from sircplus_calibration.fitting.members.training import TopClasses
from sircplus_calibration.fitting.table import Table
from sircplus_calibration.fitting.thresholds.rules import RuleFit
from sircplus_calibration.graph.int8 import Quantizer, encoder_int8
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.precision import in_fp16

_MAX_LOSS = 0.01
# A sound graph meets several checks, each of which should fail it far less than once in 100.
_STANDARD_ERRORS = 2.5
_RANGE_IMAGES = 100
# Below this, handling the request takes far longer than the network does.
_SMALLEST_GRAPH_BYTES = 1 << 20

MAX_DRIFT = 0.01
_INT8_IMAGES, _INT8_RANGE_IMAGES, _RANKING_IMAGES = 200, 32, 16
_STRETCHES = 16
_STRETCHES_IN_FP32 = (1, 2, 4, 8)
_SAME_IMAGES = 0.75


@dataclass(frozen=True)
class Fidelity:
    """How near a graph must stay to fp32's `answers`, which follow the table.

    An encoder has no logits of its own, so there `logits` applies a head to its outputs.
    """

    answers: TopClasses
    max_drift: float = MAX_DRIFT
    logits: Callable[[Features], Array] = attrgetter("logits")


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
                content, share = _sound_int8(table, exact.network, fidelity, extraction)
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
    table, rows = context.table, context.table.rows
    outputs = graph.run(table, context.extraction)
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


def _sound_int8(
    table: Table, network: Network, fidelity: Fidelity, extraction: Extraction
) -> tuple[bytes, float]:
    """The graph, and the share of its layers that stay in fp32. No hold-out image shapes it.

    A new graph would have to see every image again, so the last run's is kept for as long as the
    images that shaped it are mostly the same, and none of them is now held out.
    """
    rows, cache = table.surely_fitting[:_INT8_IMAGES], extraction.cache
    graph_hash = hashlib.sha256(network.graph).hexdigest()
    setting = f"int8 {graph_hash} {fidelity.max_drift} {ort.__version__} {version('sircplus')}"
    if cache and (found := cache.get(setting, [b"graph"])):
        last = safetensors.numpy.load(found[b"graph"])
        same = np.isin(table.digests[rows], last["images"]).mean() >= _SAME_IMAGES
        if same and not np.isin(table.digests[table.held_out], last["images"]).any():
            return last["content"].tobytes(), float(last["share_in_fp32"])

    def logits(graph: bytes, pixels: Array) -> Array:
        return fidelity.logits(extraction.run(graph, pixels))

    pixels = extraction.pixels(table.images[rows].tolist())
    exact = fidelity.answers.rows(rows)
    content, share = _closest_int8(network, pixels, exact, logits, fidelity.max_drift)
    if cache:
        entry = {
            "images": table.digests[rows],
            "content": np.frombuffer(content, np.uint8),
            "share_in_fp32": np.array(share),
        }
        cache.put(setting, {b"graph": safetensors.numpy.save(entry)})
    return content, share


def _closest_int8(
    network: Network,
    pixels: Array,
    exact: TopClasses,
    logits: Callable[[bytes, Array], Array],
    max_drift: float,
) -> tuple[bytes, float]:
    """The whole graph, or else with more and more of its worst stretches of layers in fp32."""
    with tempfile.TemporaryDirectory() as folder:
        quantizer = Quantizer(network, pixels[:_INT8_RANGE_IMAGES], Path(folder))
        content = quantizer.graph()
        if exact.drift(logits(content, pixels)) <= max_drift:
            return content, 0

        blocks, few = range(len(quantizer.blocks)), pixels[:_RANKING_IMAGES]
        count = min(_STRETCHES, len(blocks))
        stretches = [set(stretch) for stretch in np.array_split(blocks, count)]
        before = logits(network.graph, few)

        def error_alone(stretch: set[int]) -> float:
            return float((logits(quantizer.graph({*blocks} - stretch), few) - before).var(1).mean())

        stretches.sort(key=error_alone, reverse=True)
        for worst in (number for number in _STRETCHES_IN_FP32 if 2 * number <= count):
            in_fp32 = set[int]().union(*stretches[:worst])
            content = quantizer.graph(in_fp32)
            if exact.drift(logits(content, pixels)) <= max_drift:
                sizes = np.array(list(map(len, quantizer.blocks)))
                return content, float(sizes[list(in_fp32)].sum() / sizes.sum())
    raise DroppedError("It changes the answers too much, also with its worst layers in fp32.")
