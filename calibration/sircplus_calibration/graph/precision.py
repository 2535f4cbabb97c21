"""Faster variants of a graph: INT8 for a CPU, fp16 for a GPU."""

import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from sircplus.arrays import Array
from sircplus.backends.base import PIXELS, Backend, Demand, Precision
from sircplus.parallel import batched
from sircplus_calibration.graph.half_range import check_half_range
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.weight_rounding import round_convolutions

_QUANTIZED = ["Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "MaxPool", "AveragePool", "Concat"]
_BUSY = Demand(waiting=1, admitted=1, busy_lanes=1, seconds_per_image=1)
_MEAN_IMAGES = 32
# A range is the mean of the extremes in groups of this many images. The extremes over all of them
# would spend most of the 256 levels on values that hardly occur.
_RANGE_GROUP = 4
_REDUCTIONS = ["ReduceMean", "ReduceSum", "ReduceL2", "GlobalAveragePool", "Softmax", "Resize"]


def in_precision(network: Network, precision: Precision, samples: Array) -> bytes:
    """`samples` are pixels from which the range of each activation is learned."""
    if precision == "fp16":
        check_half_range(network.graph, samples)
    with _quietly():
        return _int8(network, samples) if precision == "int8" else _fp16(network)


def milliseconds_per_image(graph: bytes, pixels: Array, backend: Backend) -> float:
    """The network alone, at its best of a few runs, in the batches of a busy service."""
    engine = backend.engine(graph)
    batch = pixels[:1].repeat(backend.turn(_BUSY).images, axis=0)
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        with backend.side_by_side():
            engine.run(batch)
        seconds.append(time.perf_counter() - started)
    return 1000 * min(seconds) / len(batch)


class _Samples:
    def __init__(self, pixels: Array) -> None:
        self._feeds = ({PIXELS: np.stack(group)} for group in batched(pixels, _RANGE_GROUP))

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def _int8(network: Network, samples: Array) -> bytes:
    from onnxruntime import quantization

    model = onnx.load_from_string(network.graph)
    round_convolutions(model, samples[:_MEAN_IMAGES], network.exact_nodes)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            result,
            _Samples(samples),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=_QUANTIZED,
            nodes_to_exclude=list(network.exact_nodes),
            per_channel=True,
            # Seven-bit weights cannot saturate on CPUs without VNNI, so every CPU agrees.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={"CalibMovingAverage": True},
        )
        return result.read_bytes()


def _fp16(network: Network) -> bytes:
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = convert_float_to_float16(
        onnx.load_from_string(network.graph),
        keep_io_types=True,
        op_block_list=[*DEFAULT_OP_BLOCK_LIST, *_REDUCTIONS],
        node_block_list=list(network.exact_nodes),
    )
    editor = OnnxModel(model)
    editor.remove_cascaded_cast_nodes()  # else values pass through fp16 between two fp32 nodes
    editor.topological_sort(is_deterministic=True)
    graph: bytes = editor.model.SerializeToString()
    return graph


@contextmanager
def _quietly() -> Iterator[None]:
    """These tools log advice, meant for their direct users, to the root logger."""
    before = logging.root.manager.disable
    guard = logging.NullHandler()  # without a handler, logging.warning would install one
    logging.root.addHandler(guard)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
        logging.root.removeHandler(guard)
