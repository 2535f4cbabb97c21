"""A graph in fp16 for a GPU, and the time that a graph takes."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx

from sircplus.arrays import Array
from sircplus.backends.base import Backend
from sircplus_calibration.graph.half_range import check_half_range
from sircplus_calibration.graph.network import Network

_REDUCTIONS = ["ReduceMean", "ReduceSum", "ReduceL2", "GlobalAveragePool", "Softmax", "Resize"]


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
