"""Shrinking the channels that dwarf the rest of their tensor, without changing what it computes.

All of a tensor's channels share INT8's 256 levels, so a few large ones leave little for the others.
The convolutions that write such a channel are scaled down, and those that read it are scaled up
(after Nagel et al., and Xiao et al.'s SmoothQuant).
"""

from collections.abc import Collection
from itertools import chain

import numpy as np
import onnx
from onnx import numpy_helper
from scipy.cluster.hierarchy import DisjointSet

from sircplus.arrays import Array
from sircplus_calibration.graph.channels import as_read_by, by_channel, plain_convolutions

# A factor on a channel passes through these unchanged.
_PASSING = ("Add", "Relu", "MaxPool", "AveragePool")


def equalize(model: onnx.ModelProto, exact_nodes: Collection[str], samples: Array) -> None:
    """In place, by the channels' largest values for these pixels."""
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
