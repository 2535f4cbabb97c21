"""Bringing any exporter's graph into one plain form."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.compose
import onnx.version_converter
from onnx import TensorProto, numpy_helper

from sircplus.backends.onnx_runtime import open_session, ort
from sircplus.errors import UsageError
from sircplus_calibration.sources.onnx_source import is_bare_squeeze

_OLDEST_OPSET = 13  # the first with per-channel quantization


def cleaned(source: onnx.ModelProto) -> onnx.ModelProto:
    """An fp32 copy with any batch size, constants folded, no notes, and names under `net/`."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    if next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")) < _OLDEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise UsageError(
                f"The model's old operators cannot be converted: {error} Export it again, with "
                f"opset {_OLDEST_OPSET} or later."
            ) from error
    _widen(model)
    model.ir_version = max(model.ir_version, 7)
    constants = {tensor.name for tensor in model.graph.initializer}
    (image,) = (given for given in model.graph.input if given.name not in constants)
    model.graph.ClearField("input")
    model.graph.input.append(image)
    batch_axis = model.graph.input[0].type.tensor_type.shape.dim[0]
    fixed_batch = batch_axis.dim_value
    batch_axis.dim_param = "batch"
    _forget_shapes(model.graph)
    _pin_squeezes(model)

    model = _folded(model)
    _forget_shapes(model.graph)
    if fixed_batch > 0:
        _free_reshapes(model.graph, fixed_batch)
    _strip_notes(model)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    return onnx.compose.add_prefix(model, "net/")


def has_half_precision(model: onnx.ModelProto) -> bool:
    """Whether any weight or constant is fp16."""
    tensors = (part for part in _parts(model) if isinstance(part, TensorProto))
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in tensors)


def _widen(model: onnx.ModelProto) -> None:
    """A CPU has few fp16 kernels, so folding would take operators such as Softmax apart."""
    for part in _parts(model):
        if isinstance(part, TensorProto) and part.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(part).astype(np.float32)
            part.CopyFrom(numpy_helper.from_array(values, part.name))
        elif isinstance(part, onnx.TypeProto.Tensor) and part.elem_type == TensorProto.FLOAT16:
            part.elem_type = TensorProto.FLOAT
        elif isinstance(part, onnx.AttributeProto) and part.name in ("to", "dtype"):
            part.i = TensorProto.FLOAT if part.i == TensorProto.FLOAT16 else part.i


def _pin_squeezes(model: onnx.ModelProto) -> None:
    """Give each bare Squeeze the axes that it drops from a batch of several images."""
    for index, node in enumerate(model.graph.node):
        if not is_bare_squeeze(node):
            continue
        known = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        shapes = (v.type.tensor_type.shape.dim for v in known if v.name == node.input[0])
        lengths = [axis.dim_value for axis in next(shapes, ())]
        if 1 in lengths[1:] and all(lengths[1:]) and not lengths[0]:
            axes = np.flatnonzero(np.equal(lengths, 1)).astype(np.int64)
            node.input[1:] = [f"squeezed_axes_{index}"]
            model.graph.initializer.append(numpy_helper.from_array(axes, node.input[1]))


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


def _strip_notes(model: onnx.ModelProto) -> None:
    """Exporters record stack traces, which hold the paths of the user's machine."""
    for part in _parts(model):
        for name in {"doc_string", "metadata_props"} & set(part.DESCRIPTOR.fields_by_name):
            part.ClearField(name)


def _parts(message: Any) -> Iterator[Any]:
    """The message and every message inside it."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type and field.is_repeated:
            for inner in getattr(message, field.name):
                yield from _parts(inner)
        elif field.message_type and message.HasField(field.name):
            yield from _parts(getattr(message, field.name))
