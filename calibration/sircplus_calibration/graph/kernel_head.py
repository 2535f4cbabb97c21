"""A kernel head inside an encoder's graph, so that it runs wherever the encoder does."""

import numpy as np
import onnx
import onnx.parser
import onnx.utils
from onnx import numpy_helper

from sircplus.arrays import Array
from sircplus.backends.base import FEATURES, LOGITS, PIXELS

_HEAD = f"""
    head (float[n, m] {FEATURES}) => (float[n, k] {LOGITS}) {{
        squares = Mul({FEATURES}, {FEATURES})
        sums = MatMul(squares, ones)
        floored = Max(sums, tiny)
        lengths = Sqrt(floored)
        unit = Div({FEATURES}, lengths)
        exponents = Gemm<transB = 1>(unit, scaled_rows, offsets)
        weights = Exp(exponents)
        {LOGITS} = Gemm<transB = 1>(weights, coefficients)
    }}
"""


def with_kernel_head(graph: bytes, rows: Array, width: Array, coefficients: Array) -> bytes:
    """The logits become Σ coefficient × exp((cosine − 1) / width) over the unit `rows`, in fp32."""
    model = onnx.utils.Extractor(onnx.load_from_string(graph)).extract_model([PIXELS], [FEATURES])
    constants = {
        "ones": np.ones((rows.shape[1], 1)),
        "tiny": np.array(1e-24),
        "scaled_rows": rows / width,
        "offsets": np.full(len(rows), -1 / width),
        "coefficients": coefficients,
    }
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    model.graph.node.extend(onnx.parser.parse_graph(_HEAD).node)
    shape: list[str | int] = ["batch", len(coefficients)]
    logits = onnx.helper.make_tensor_value_info(LOGITS, onnx.TensorProto.FLOAT, shape)
    model.graph.output.insert(0, logits)
    content: bytes = model.SerializeToString()
    return content
