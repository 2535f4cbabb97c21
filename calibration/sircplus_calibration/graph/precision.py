"""A graph in fp16 for a GPU, and the time that a graph takes."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from sircplus.arrays import Array
from sircplus.backends.base import PIXELS, Backend
from sircplus.backends.onnx_runtime import open_session
from sircplus.errors import UsageError
from sircplus.parallel import threaded_map
from sircplus.process import available_cores
from sircplus_calibration.graph.network import Network

_REDUCTIONS = ["ReduceMean", "ReduceSum", "ReduceL2", "GlobalAveragePool", "Softmax", "Resize"]

_LARGEST_HALF = float(np.finfo(np.float16).max)
# For images that drive the network harder than any that were tried.
_HEADROOM = 4
_PEAK = "peak"


def in_fp16(network: Network, samples: Array) -> bytes:
    """The graph in fp16. Raises `UsageError` if an activation for these pixels is too large."""
    check_half_range(network.graph, samples)
    with quietly():
        return _fp16(network)


def milliseconds_per_image(graph: bytes, pixels: Array, backend: Backend) -> float:
    """The network alone, at its best of a few runs: on one core, or in a GPU's full batches."""
    engine, on_cpu = backend.engine(graph), backend.name == "cpu"
    batch = pixels[:1].repeat(1 if on_cpu else backend.batch_size, axis=0)
    # On a CPU it runs on this thread, whose own clock stands still while other programs run.
    # That clock is too coarse on Windows.
    steady = on_cpu and sys.platform != "win32"
    clock, seconds = time.thread_time if steady else time.perf_counter, []
    for _ in range(8):
        started = clock()
        with backend.side_by_side():
            engine.run(batch)
        seconds.append(clock() - started)
    return 1000 * min(seconds) / len(batch)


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
def quietly() -> Iterator[None]:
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


def check_half_range(graph: bytes, samples: Array) -> None:
    """Raise unless every value of the fp32 graph fits in fp16, on `samples` and on harsh images.

    Running the fp16 graph does not tell. A CPU computes it in fp32, and on a GPU a ReLU or a clip
    can turn an overflow back into a finite, wrong number.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph))
    noise = np.random.default_rng(0).integers(2, size=samples.shape[1:], dtype=np.uint8)
    images = [*samples, 255 * noise, np.zeros_like(noise), np.full_like(noise, 255)]
    session = open_session(_with_peak(model))
    peaks = threaded_map(
        lambda image: session.run([_PEAK], {PIXELS: image[None]})[0], images, available_cores()
    )
    weights = (t for t in model.graph.initializer if t.data_type == TensorProto.FLOAT)
    peak = np.max([*peaks, *(np.abs(numpy_helper.to_array(t)).max(initial=0) for t in weights)])
    if not peak <= _LARGEST_HALF / _HEADROOM:
        raise UsageError(
            f"It could overflow: the network's values reach {peak:,.0f}, and fp16 ends at "
            f"{_LARGEST_HALF:,.0f}."
        )


def _with_peak(model: onnx.ModelProto) -> bytes:
    """The graph with one more output: the largest magnitude of any value that it computes."""
    graph = model.graph
    computed = {name for node in graph.node for name in node.output}
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    # What shape inference does not know comes from a fused operator, and so is a float.
    floats = sorted(
        n for n in computed if n and types.get(n, TensorProto.FLOAT) == TensorProto.FLOAT
    )
    for name in floats:
        graph.node.append(helper.make_node("Abs", [name], [f"{name}/size"]))
        graph.node.append(
            helper.make_node("ReduceMax", [f"{name}/size"], [f"{name}/{_PEAK}"], keepdims=0)
        )
    graph.node.append(helper.make_node("Max", [f"{name}/{_PEAK}" for name in floats], [_PEAK]))
    graph.output.append(helper.make_empty_tensor_value_info(_PEAK))
    serialized: bytes = model.SerializeToString()
    return serialized
