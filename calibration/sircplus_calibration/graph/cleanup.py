"""Bringing any exporter's graph into one plain form."""

import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnx.compose
import onnx.version_converter
from onnx import numpy_helper

from sircplus.backends.onnx_runtime import open_session, ort

_OLDEST_OPSET = 13  # the first with per-channel quantization


def cleaned(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with any batch size, constants folded, no notes, and every name under `net/`."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    if next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")) < _OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    model.ir_version = max(model.ir_version, 7)
    constants = {tensor.name for tensor in model.graph.initializer}
    (image,) = (given for given in model.graph.input if given.name not in constants)
    model.graph.ClearField("input")
    model.graph.input.append(image)
    batch_axis = model.graph.input[0].type.tensor_type.shape.dim[0]
    fixed_batch = batch_axis.dim_value
    batch_axis.dim_param = "batch"
    _forget_shapes(model.graph)

    model = _folded(model)
    if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer):
        model = _folded(model)  # the first pass ends by casting half-precision weights for the CPU
    _forget_shapes(model.graph)
    if fixed_batch > 0:
        _free_reshapes(model.graph, fixed_batch)
    _strip_notes(model)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    return onnx.compose.add_prefix(model, "net/")


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's basic level uses standard operators only, so the result stays portable."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        open_session(model.SerializeToString(), options=options)
        folded = onnx.load(options.optimized_model_filepath)
    used = {node.domain for node in folded.graph.node} | {""}
    imports = [opset for opset in folded.opset_import if opset.domain in used]
    folded.ClearField("opset_import")
    folded.opset_import.extend(imports)
    folded.graph.initializer.sort(key=lambda tensor: tensor.name)
    return folded


def _forget_shapes(graph: onnx.GraphProto) -> None:
    graph.ClearField("value_info")
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")


def _free_reshapes(graph: onnx.GraphProto, batch: int) -> None:
    """An export for one batch size writes it into each Reshape; 0 there means "as it comes"."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).copy()
            if len(shape) and shape[0] == batch:
                shape[0] = 0
                node.input[1] = f"free_shape_{index}"
                node.ClearField("attribute")  # allowzero
                graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))


def _strip_notes(message: Any) -> None:
    """Exporters record stack traces, which hold the paths of the user's machine."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type and field.is_repeated:
            for inner in getattr(message, field.name):
                _strip_notes(inner)
        elif field.message_type and message.HasField(field.name):
            _strip_notes(getattr(message, field.name))
