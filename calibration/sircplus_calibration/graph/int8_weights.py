"""Preparing convolutions for INT8: evening out their channels, and rounding their weights."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.cluster.hierarchy import DisjointSet

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import PIXELS
from sircplus.backends.onnx_runtime import open_session
from sircplus.process import available_cores

# A factor on a channel passes through these unchanged.
_PASSING = ("Add", "Relu", "MaxPool", "AveragePool")

# ONNX Runtime's grid with `reduce_range`, so that it rounds these weights no further.
_LEVELS = 64


def equalize(model: onnx.ModelProto, exact_nodes: Collection[str], samples: Array) -> None:
    """Shrink, in place, the channels that dwarf the rest of their tensor for these pixels.

    All of a tensor's channels share INT8's 256 levels, so a few large ones leave little for the
    others. The convolutions that write such a channel are scaled down, and those that read it are
    scaled up (after Nagel et al., and Xiao et al.'s SmoothQuant). The outputs do not change.
    """
    convolutions = [node for node in plain_convolutions(model) if node.name not in exact_nodes]
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    streams = _streams(model, convolutions)
    # What a Relu is about to cut off never takes up levels.
    rectified = {node.input[0] for node in model.graph.node if node.op_type == "Relu"}
    quantized = set[str]().union(*streams) - rectified
    sizes = by_channel(model, quantized, samples, ("Abs", "GlobalMaxPool"))

    for stream in streams:
        writers = [node.input[1:] for node in convolutions if node.output[0] in stream]
        if len({constants[weight].dims[0] for weight, *_ in writers}) > 1:
            continue  # one channel is added to all the others
        size = np.max([sizes[name] for name in stream & quantized], axis=0)
        if not (usual := np.median(size)):
            continue
        # Only half way, since the readers' weights grow as much, and have few levels too.
        factors = np.sqrt(np.maximum(size / usual, 1))
        for name in chain(*writers):
            _multiply(constants[name], 1 / factors)
        for weight in (constants[n.input[1]] for n in convolutions if n.input[0] in stream):
            _multiply(weight, as_read_by(weight.dims, factors))


def _streams(model: onnx.ModelProto, convolutions: list[onnx.NodeProto]) -> list[set[str]]:
    """Sets of tensors that must share their factors, and that only convolutions write and read."""
    written = {node.output[0] for node in convolutions}
    linked, known = DisjointSet(sorted(written)), {node.name for node in convolutions}
    needed_as_is = {output.name for output in model.graph.output}
    for node in model.graph.node:
        if node.op_type in _PASSING:
            written.add(node.output[0])
            for name in (node.output[0], *node.input):
                linked.add(name)
                linked.merge(node.output[0], name)
        elif node.name not in known:
            needed_as_is.update(node.input)
    return [stream for stream in linked.subsets() if stream <= written - needed_as_is]


def _multiply(constant: onnx.TensorProto, factors: Array) -> None:
    """The factors are for its first axes."""
    values = numpy_helper.to_array(constant)
    scaled = (values.T * factors.T).T.astype(values.dtype)
    constant.CopyFrom(numpy_helper.from_array(scaled, constant.name))


def rounded_constants(model: onnx.ModelProto, samples: Array) -> dict[str, list[onnx.TensorProto]]:
    """Round each convolution's weight to seven bits so that the errors cancel, and mend its bias.

    Plain rounding is most of what INT8 costs in accuracy. Neighbouring pixels are alike, so errors
    that sum to zero over a kernel barely reach the output (as in SQuant, Guo et al.). What is left
    shifts each channel's mean, and the bias takes that back (Nagel et al.).
    """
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


def plain_convolutions(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Those in two dimensions whose weight and bias are constants of their own."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    uses = Counter(name for node in model.graph.node for name in node.input)
    return [
        node
        for node in model.graph.node
        if node.op_type == "Conv"
        and all(name in constants and uses[name] == 1 for name in node.input[1:])
        and len(constants[node.input[1]].dims) == 4
    ]


def as_read_by(shape: Sequence[int], values: Array) -> Array:
    """A value for each input channel, laid out like the first two axes of such a weight."""
    by_group = values.reshape(-1, shape[1])
    return by_group.repeat(shape[0] // len(by_group), axis=0)


def by_channel(
    model: onnx.ModelProto, tensors: Collection[str], samples: Array, operators: Sequence[str]
) -> Tensors:
    """The mean over the images of what these operators, one after another, make of each tensor."""
    if not tensors:
        return {}
    observed = onnx.ModelProto()
    observed.CopyFrom(model)
    outputs = {}
    for tensor in sorted(tensors):
        name = tensor
        for operator in operators:
            observed.graph.node.append(helper.make_node(operator, [name], [f"{operator}/{name}"]))
            name = f"{operator}/{name}"
        observed.graph.output.append(helper.make_empty_tensor_value_info(name))
        outputs[tensor] = name
    session = open_session(observed.SerializeToString(), threads=available_cores())
    runs = [session.run(list(outputs.values()), {PIXELS: image[None]}) for image in samples]
    return {name: np.mean([r[i] for r in runs], axis=0).ravel() for i, name in enumerate(outputs)}
