"""Finding the last linear layer, by walking back from the graph's output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from scipy.special import expit, log_softmax, softmax

from sircplus.arrays import Array
from sircplus.errors import UsageError

_RESHAPES = {
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Cast",
    "Dropout",
    "Transpose",
}
Step = Callable[[Array], Array]

_SQUASHES: dict[str, Step] = {
    "Softmax": partial(softmax, axis=1),
    "LogSoftmax": partial(log_softmax, axis=1),
    "Sigmoid": expit,
    "Log": np.log,
    "Exp": np.exp,
}
_POOLS = {"GlobalAveragePool", "ReduceMean", "AveragePool"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}


@dataclass(frozen=True)
class Head:
    """logits = weight · features + bias, with the tensors and nodes that compute it.

    `rectified` marks SqueezeNet's kind, where a ReLU before the pooling makes that approximate.
    `ending` leads from the logits to the model's own output. It keeps the order of the classes,
    and is not served.
    """

    weight: Array
    bias: Array
    features: str
    logits: str
    nodes: tuple[str, ...]
    convolutional: bool
    rectified: bool
    ending: tuple[Step, ...] = ()


def find_head(graph: onnx.GraphProto) -> Head:
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def constant(name: str) -> Array:
        return numpy_helper.to_array(constants[name]).astype(np.float64)

    def affine(node: onnx.NodeProto) -> tuple[Array, Array]:
        if node.op_type not in _ARITHMETIC | {"BatchNormalization"}:
            return np.ones(1), np.zeros(1)
        return _affine(node, [constant(name).ravel() for name in node.input if name in constants])

    ending: list[Step] = []  # last first
    tensor = logits = graph.output[0].name
    after: list[onnx.NodeProto] = []  # the nodes between the layer and the logits, last first
    while (node := producers.get(tensor)) is not None:
        variables = [name for name in node.input if name and name not in constants]
        if node.op_type in ("Gemm", "MatMul", "Conv") and variables == node.input[:1]:
            break
        pooled = any(later.op_type in _POOLS for later in after)
        if node.op_type in _SQUASHES:
            ending += [_rescaling(later, node, *affine(later)) for later in after]
            ending.append(_SQUASHES[node.op_type])
            logits, after = node.input[0], []
        elif (
            node.op_type in _RESHAPES | _POOLS
            or (node.op_type == "Relu" and pooled)
            or (node.op_type in ("Add", "Mul") and len(variables) == 1)
            or (
                node.op_type in ("Sub", "Div", "BatchNormalization") and variables == node.input[:1]
            )
        ):
            after.append(node)
        else:
            raise _no_head(f"its output comes from a {node.op_type} node")
        tensor = variables[0]
    else:
        raise _no_head("it has no linear layer")

    weight, bias = _layer(node, [constant(name) for name in node.input[1:] if name])
    for later in reversed(after):
        scale, shift = affine(later)
        weight, bias = weight * np.reshape(scale, (-1, 1)), bias * scale + shift
    return Head(
        weight=weight,
        bias=bias,
        features=node.input[0],
        logits=logits,
        nodes=tuple(part.name for part in (node, *after)),
        convolutional=node.op_type == "Conv",
        rectified=any(later.op_type == "Relu" for later in after),
        ending=tuple(reversed(ending)),
    )


def _rescaling(node: onnx.NodeProto, squash: onnx.NodeProto, scale: Array, shift: Array) -> Step:
    """What follows a softmax is dropped with it, so it must treat all classes alike."""
    if np.ptp(scale) or np.ptp(shift) or scale[0] <= 0:
        raise UsageError(
            f"The model's {squash.op_type} is followed by a {node.op_type} node that can change "
            "which class wins. Export it without that node, or apply the same to the logits."
        )
    return lambda values: values * scale[0] + shift[0]


def _layer(node: onnx.NodeProto, constants: list[Array]) -> tuple[Array, Array]:
    attributes = _attributes(node)
    weight = constants[0]
    if node.op_type == "Conv":
        if weight.shape[2:] != (1, 1) or attributes.get("group", 1) != 1:
            raise _no_head(f"its last convolution has a kernel of shape {weight.shape[2:]}")
        weight = weight[:, :, 0, 0]
    elif weight.ndim != 2:
        raise _no_head(f"its last matrix has shape {weight.shape}")
    elif not attributes.get("transB"):
        weight = weight.T
    bias = np.zeros(len(weight)) + (constants[1].ravel() if len(constants) > 1 else 0)
    return attributes.get("alpha", 1) * weight, attributes.get("beta", 1) * bias


def _affine(node: onnx.NodeProto, values: list[Array]) -> tuple[Array, Array]:
    """The scale and shift that a node applies to each logit, such as a learned temperature."""
    one, zero, value = np.ones(1), np.zeros(1), values[0]
    if node.op_type == "BatchNormalization":
        gain, offset, mean, variance = values
        scale = gain / np.sqrt(variance + _attributes(node).get("epsilon", 1e-5))
        return scale, offset - scale * mean
    if node.op_type == "Div":
        return 1 / value, zero
    return {"Add": (one, value), "Sub": (one, -value), "Mul": (value, zero)}[node.op_type]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def _no_head(finding: str) -> UsageError:
    return UsageError(
        f"Cannot find the model's last linear layer: {finding}. The model must be a classifier in "
        "floating point that ends in a linear layer or a 1×1 convolution; a softmax may follow. "
        "Of several outputs, the scores must come first."
    )
