"""A graph's convolutions, and what their channels hold for some images."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx import helper

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import PIXELS
from sircplus.backends.onnx_runtime import open_session
from sircplus.process import available_cores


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
