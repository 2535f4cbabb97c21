"""Whether a network's values fit in fp16.

Running the fp16 graph does not tell. A CPU computes it in fp32, and on a GPU a ReLU or a clip can
turn an overflow back into a finite, wrong number.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from sircplus.arrays import Array
from sircplus.backends.base import PIXELS
from sircplus.backends.onnx_runtime import open_session
from sircplus.errors import UsageError
from sircplus.parallel import threaded_map
from sircplus.process import available_cores

_LARGEST_HALF = float(np.finfo(np.float16).max)
# For images that drive the network harder than any that were tried.
_HEADROOM = 4
_PEAK = "peak"


def check_half_range(graph: bytes, samples: Array) -> None:
    """Follow every value of the fp32 graph, on `samples` and on the harshest images there are."""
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
