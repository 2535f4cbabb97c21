"""Finding the last linear layer, by walking back from the graph's output."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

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
_SQUASHES = {"Softmax", "LogSoftmax", "Sigmoid"}
_POOLS = {"GlobalAveragePool", "ReduceMean", "AveragePool"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}


@dataclass(frozen=True)
class Head:
    """logits = weight · features + bias, with the tensors and nodes that compute it.

    `rectified` marks SqueezeNet's kind, where a ReLU before the pooling makes that approximate.
    """

    weight: Array
    bias: Array
    features: str
    logits: str
    nodes: tuple[str, ...]
    convolutional: bool
    rectified: bool


def find_head(graph: onnx.GraphProto) -> Head:
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def constant(name: str) -> Array:
        return numpy_helper.to_array(constants[name]).astype(np.float64)

    tensor = logits = graph.output[0].name
    after: list[onnx.NodeProto] = []  # the nodes between the layer and the logits, last first
    while (node := producers.get(tensor)) is not None:
        variables = [name for name in node.input if name and name not in constants]
        if node.op_type in ("Gemm", "MatMul", "Conv") and variables == node.input[:1]:
            break
        pooled = any(later.op_type in _POOLS for later in after)
        if node.op_type in _SQUASHES:
            logits, after = node.input[0], []
        elif (
            node.op_type in _RESHAPES | _POOLS | {"Log"}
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
        if later.op_type in _ARITHMETIC | {"BatchNormalization"}:
            values = [constant(name).ravel() for name in later.input if name in constants]
            scale, shift = _affine(later, values)
            weight, bias = weight * np.reshape(scale, (-1, 1)), bias * scale + shift
    return Head(
        weight=weight,
        bias=bias,
        features=node.input[0],
        logits=logits,
        nodes=tuple(part.name for part in (node, *after)),
        convolutional=node.op_type == "Conv",
        rectified=any(later.op_type == "Relu" for later in after),
    )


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
