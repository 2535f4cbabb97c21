"""Rounding convolution weights to seven bits so that their errors cancel.

Plain rounding to so few levels is most of what INT8 costs in accuracy. Neighbouring pixels are
alike, so errors that sum to zero over a kernel barely reach the output (as in SQuant, Guo et al.).
What is left shifts each channel's mean, and the bias takes that back (Nagel et al.).
"""

import numpy as np
import onnx
from onnx import numpy_helper

from sircplus.arrays import Array
from sircplus_calibration.graph.channels import as_read_by, by_channel, plain_convolutions

# ONNX Runtime's grid with `reduce_range`, so that it rounds these weights no further.
_LEVELS = 64


def rounded_constants(model: onnx.ModelProto, samples: Array) -> dict[str, list[onnx.TensorProto]]:
    """For each convolution by name, the weight and bias that replace its own."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    convolutions = plain_convolutions(model)
    inputs = {node.input[0] for node in convolutions}
    means = by_channel(model, inputs, samples, ["GlobalAveragePool"])
    replacements = {}
    for node in convolutions:
        weight = numpy_helper.to_array(constants[node.input[1]])
        rounded = _rounded(weight)
        replacements[node.name] = [numpy_helper.from_array(rounded, node.input[1])]
        if len(node.input) > 2:
            seen = as_read_by(weight.shape, means[node.input[0]])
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
