"""The graph that is served: uint8 pixels in, logits and features out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx
import onnx.utils
from onnx import TensorProto, helper, numpy_helper

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import FEATURES, LOGITS, PIXELS, Outputs
from sircplus.backends.cpu import CpuBackend
from sircplus.errors import UsageError
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.graph.cleanup import cleaned, has_half_precision
from sircplus_calibration.graph.head import Head, find_head
from sircplus_calibration.graph.probes import probe_pixels
from sircplus_calibration.sources.source import Export, ModelSource

_CHECKED_IMAGES = 3
_TOLERANCE = 2e-3
_HALF_PRECISION_TOLERANCE = 3e-2


@dataclass(frozen=True)
class Network:
    """A graph in fp32, with its last linear layer as `head` unless it is an encoder.

    `exact_nodes` prepare the input or form the head, and stay in fp32 in every precision.
    """

    name: str
    graph: bytes
    head: Tensors = field(default_factory=dict)
    exact_nodes: tuple[str, ...] = ()
    class_entries: list[str] | None = None

    @property
    def class_count(self) -> int:
        return len(self.head["bias"])


def build_network(source: ModelSource, own: Preprocessing, shared: Preprocessing) -> Network:
    """The served graph around a classifier, checked against the original.

    `own` is what the model expects; `shared` gives the pixels that every stage receives.
    """
    export = source.export(own)
    model = cleaned(export.model)
    head = find_head(model.graph)
    weight, bias = head.weight, head.bias
    if len(bias) == 1:  # sigmoid(v) is the softmax of (−v/2, v/2)
        weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    tensors = {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
    wrap = partial(_wrap, model, partial(_add_classifier_outputs, head), export.channels_last, own)

    original = _original_outputs(export, own)
    graph = wrap(own)
    logits, features = _run(graph, own)
    output = 2 * logits[:, 1:] if len(head.bias) == 1 else logits
    with np.errstate(all="ignore"):
        for step in head.ending:
            output = step(output)
    _check_same(output, original, export)
    if not head.rectified and not (
        features.shape[1:] == weight.shape[1:]
        and _close(features @ weight.T + bias, logits, export)
    ):
        raise UsageError("The model's logits are not a linear function of its last layer's input.")
    served = graph if shared.shape == own.shape else wrap(shared)
    network = _network(source.name, served, head.nodes)
    return replace(network, head=tensors, class_entries=source.class_entries(len(bias)))


def encoder_network(
    name: str, export: Export, own: Preprocessing, shared: Preprocessing
) -> Network:
    """The same for an encoder. An engine reads two outputs, so its first feature is its logit."""
    original = _original_outputs(export, own)

    def add_outputs(graph: onnx.GraphProto) -> None:
        features = _Chain(graph, graph.output[0].name, FEATURES)
        features.add("Cast", to=TensorProto.FLOAT)
        logits = _Chain(graph, FEATURES, LOGITS)
        logits.add("Gather", np.zeros(1, np.int64), axis=1)
        _set_outputs(graph, features, logits, (1, original.shape[1]))

    wrap = partial(_wrap, cleaned(export.model), add_outputs, export.channels_last, own)
    _check_same(_run(wrap(own), own).features, original, export)
    return _network(name, wrap(shared))


def _network(name: str, model: onnx.ModelProto, head_nodes: tuple[str, ...] = ()) -> Network:
    added = [node.name for node in model.graph.node if not node.name.startswith("net/")]
    return Network(name, model.SerializeToString(), exact_nodes=(*added, *head_nodes))


def normalized(pixels: Array, preprocessing: Preprocessing) -> Array:
    """What the original model takes: float N × C × H × W. The graph does the same inside."""
    values = (pixels[..., ::-1] if preprocessing.bgr else pixels) / 255
    values = (values - preprocessing.mean) / preprocessing.std
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2), dtype=np.float32)


class _Chain:
    """Nodes that each take the one before."""

    def __init__(self, graph: onnx.GraphProto, start: str, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph, self._last, self._prefix = graph, start, prefix

    def add(self, operator: str, *constants: Array | None, **attributes: object) -> None:
        name = f"{self._prefix}/{operator}_{len(self.nodes)}"
        inputs = [self._last]
        for position, value in enumerate(constants):
            inputs.append("" if value is None else f"{name}/{position}")
            if value is not None:
                self._graph.initializer.append(numpy_helper.from_array(value, inputs[-1]))
        self.nodes.append(
            helper.make_node(operator, inputs, [name], name, None, None, None, **attributes)
        )
        self._last = name

    def ending_in(self, output: str) -> list[onnx.NodeProto]:
        self.nodes[-1].output[0] = output
        return self.nodes


def _wrap(
    inner: onnx.ModelProto,
    add_outputs: Callable[[onnx.GraphProto], None],
    channels_last: bool,
    own: Preprocessing,
    shared: Preprocessing,
) -> onnx.ModelProto:
    """A copy that takes the `shared` pixels, without the nodes that its outputs do not need."""
    model = onnx.ModelProto()
    model.CopyFrom(inner)
    graph = model.graph
    nodes = [*_input_nodes(graph, channels_last, own, shared.shape), *inner.graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    add_outputs(graph)
    pixels = helper.make_tensor_value_info(PIXELS, TensorProto.UINT8, ["batch", *shared.shape])
    graph.input[0].CopyFrom(pixels)
    return onnx.utils.Extractor(model).extract_model([PIXELS], [LOGITS, FEATURES])


def _input_nodes(
    graph: onnx.GraphProto, channels_last: bool, own: Preprocessing, shape: tuple[int, int, int]
) -> list[onnx.NodeProto]:
    """Grey pixels become three channels where the levels are subtracted."""
    chain, size = _Chain(graph, PIXELS, "input"), shape[:2]
    # Channels first from the start: arithmetic along an axis of length three is slow.
    chain.add("Transpose", perm=[0, 3, 1, 2])
    if own.bgr and shape[2] > 1:
        chain.add("Gather", np.arange(own.channels)[::-1].astype(np.int64), axis=1)
    chain.add("Cast", to=TensorProto.FLOAT)
    if size != own.size:
        # The small excess keeps the output size, which is rounded down, from falling one short.
        scales = [
            1,
            1,
            *((mine + 0.01) / given for mine, given in zip(own.size, size, strict=True)),
        ]
        chain.add("Resize", None, np.array(scales, np.float32), mode="linear")
    # Each is a whole row wide, since ONNX Runtime moves the channels last again for INT8.
    mean, std = (
        np.array(levels).reshape(1, -1, 1, 1).repeat(own.size[1], axis=3)
        for levels in (own.mean, own.std)
    )
    chain.add("Sub", (255 * mean).astype(np.float32))
    chain.add("Mul", (1 / (255 * std)).astype(np.float32))
    if channels_last:
        chain.add("Transpose", perm=[0, 2, 3, 1])
    element = graph.input[0].type.tensor_type.elem_type
    if np.issubdtype(helper.tensor_dtype_to_np_dtype(element), np.integer):
        chain.add("Round")
    if element != TensorProto.FLOAT:
        chain.add("Cast", to=element)
    return chain.ending_in(graph.input[0].name)


def _add_classifier_outputs(head: Head, graph: onnx.GraphProto) -> None:
    features = _Chain(graph, head.features, FEATURES)
    features.add("Cast", to=TensorProto.FLOAT)
    if head.convolutional:
        features.add("GlobalAveragePool")
    features.add("Reshape", np.array([-1, head.weight.shape[1]], np.int64))
    logits = _Chain(graph, head.logits, LOGITS)
    logits.add("Cast", to=TensorProto.FLOAT)
    logits.add("Reshape", np.array([-1, len(head.bias)], np.int64))
    if len(head.bias) == 1:
        logits.add("Mul", np.array([[-0.5, 0.5]], np.float32))
    _set_outputs(graph, features, logits, (max(2, len(head.bias)), head.weight.shape[1]))


def _set_outputs(
    graph: onnx.GraphProto, features: _Chain, logits: _Chain, widths: tuple[int, int]
) -> None:
    graph.node.extend(features.ending_in(FEATURES) + logits.ending_in(LOGITS))
    graph.ClearField("output")
    for name, width in zip((LOGITS, FEATURES), widths, strict=True):
        graph.output.append(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])
        )


def _original_outputs(export: Export, own: Preprocessing) -> Array:
    pixels = probe_pixels(own)[:_CHECKED_IMAGES]
    try:
        original = export.original(normalized(pixels, own)).reshape(len(pixels), -1)
    except Exception as error:
        raise UsageError(
            f"The model fails on its input: {error} Check --input-size and --channels."
        ) from error
    if not np.isfinite(original).all():
        raise UsageError("The model's output is NaN or infinite. Check its weights and --std.")
    return original


def _run(graph: onnx.ModelProto, own: Preprocessing) -> Outputs:
    pixels = probe_pixels(own)[:_CHECKED_IMAGES]
    try:
        engine = CpuBackend().engine(graph.SerializeToString())
        engine.run(pixels[:1])
        return engine.run(pixels)
    except Exception as error:
        raise UsageError(
            "The graph is tied to one batch size. Pass the PyTorch model itself, or export it "
            "with a dynamic batch axis, as in torch.onnx.export(model, (two_images,), path, "
            f'dynamic_shapes=({{0: "batch"}},)). The failure: {error}'
        ) from error


def _check_same(ours: Array, original: Array, export: Export) -> None:
    if not _close(ours, original, export):
        raise UsageError(
            "The exported graph does not give the original model's output. The model must be "
            "deterministic, and must treat each image of a batch on its own."
        )


def _close(ours: Array, theirs: Array, export: Export) -> bool:
    tolerance = _HALF_PRECISION_TOLERANCE if has_half_precision(export.model) else _TOLERANCE
    scale = max(1.0, float(np.abs(theirs).max()))
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= tolerance * scale)
