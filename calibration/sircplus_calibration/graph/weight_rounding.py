"""Rounding convolution weights to seven bits so that their errors cancel.

Plain rounding to so few levels is most of what INT8 costs in accuracy. Neighbouring pixels are
alike, so errors that sum to zero over a kernel barely reach the output (as in SQuant, Guo et al.).
What is left shifts each channel's mean, and the bias takes that back (Nagel et al.).
"""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import PIXELS
from sircplus.backends.onnx_runtime import open_session

# ONNX Runtime's grid with `reduce_range`, so that it rounds these weights no further.
_LEVELS = 64


def rounded_constants(model: onnx.ModelProto, samples: Array) -> dict[str, list[onnx.TensorProto]]:
    """For each convolution by name, the weight and bias that replace its own."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    uses = Counter(name for node in model.graph.node for name in node.input)
    convolutions = [
        node
        for node in model.graph.node
        if node.op_type == "Conv"
        and all(name in constants and uses[name] == 1 for name in node.input[1:])
        and len(constants[node.input[1]].dims) == 4
    ]
    means = _channel_means(model, {node.input[0] for node in convolutions}, samples)
    replacements = {}
    for node in convolutions:
        weight = numpy_helper.to_array(constants[node.input[1]])
        rounded = _rounded(weight)
        replacements[node.name] = [numpy_helper.from_array(rounded, node.input[1])]
        if len(node.input) > 2:
            by_group = means[node.input[0]].reshape(-1, weight.shape[1])
            seen = by_group.repeat(len(weight) // len(by_group), axis=0)
            shift = ((rounded - weight).sum(axis=(2, 3)) * seen).sum(axis=1)
            bias = numpy_helper.to_array(constants[node.input[2]]) - shift
            replacements[node.name].append(numpy_helper.from_array(bias, node.input[2]))
    return replacements


def _rounded(weight: Array) -> Array:
    kernels = weight.reshape(*weight.shape[:2], -1)
    step = np.maximum(np.abs(kernels).max(axis=(1, 2), keepdims=True), 1e-30) / _LEVELS
    levels = np.rint(kernels / step)
    errors = levels - kernels / step
    # Round the other way those weights of a kernel that were nearest to going that way.
    excess = np.rint(errors.sum(axis=2, keepdims=True))
    nearness = (-errors * np.sign(excess)).argsort(axis=2).argsort(axis=2)
    levels -= np.sign(excess) * (nearness < np.abs(excess))
    rounded: Array = (levels * step).reshape(weight.shape).astype(weight.dtype)
    return rounded


def _channel_means(model: onnx.ModelProto, tensors: set[str], samples: Array) -> Tensors:
    observed = onnx.ModelProto()
    observed.CopyFrom(model)
    names = sorted(tensors)
    outputs = [f"mean/{name}" for name in names]
    for name, output in zip(names, outputs, strict=True):
        observed.graph.node.append(helper.make_node("GlobalAveragePool", [name], [output]))
        observed.graph.output.append(helper.make_empty_tensor_value_info(output))
    session = open_session(observed.SerializeToString())
    runs = [session.run(outputs, {PIXELS: image[None]}) for image in samples]
    return {name: np.mean([run[i] for run in runs], axis=0).ravel() for i, name in enumerate(names)}
