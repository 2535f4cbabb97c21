"""The INT8 graph that stays close to fp32, with its sensitive layers left out if need be."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path

import numpy as np
import safetensors.numpy

from sircplus.arrays import Array
from sircplus.backends.onnx_runtime import ort
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.members.graph import DroppedError
from sircplus_calibration.fitting.members.training import TopClasses
from sircplus_calibration.fitting.table import Table
from sircplus_calibration.graph.int8 import Quantizer
from sircplus_calibration.graph.network import Network

MAX_DRIFT = 0.01
_IMAGES, _RANGE_IMAGES, _RANKING_IMAGES = 200, 32, 16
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


def sound_int8(
    table: Table, network: Network, fidelity: Fidelity, extraction: Extraction
) -> tuple[bytes, float]:
    """The graph, and the share of its layers that stay in fp32. No hold-out image shapes it.

    A new graph would have to see every image again, so the last run's is kept for as long as the
    images that shaped it are mostly the same, and none of them is now held out.
    """
    rows, cache = table.surely_fitting[:_IMAGES], extraction.cache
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
        quantizer = Quantizer(network, pixels[:_RANGE_IMAGES], Path(folder))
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
