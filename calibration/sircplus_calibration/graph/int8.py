"""A graph in INT8, whole or with some of its layers left in fp32."""

import math
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx

from sircplus.arrays import Array
from sircplus.backends.base import PIXELS
from sircplus.parallel import batched
from sircplus_calibration.graph.int8_weights import equalize, rounded_constants
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.precision import quietly

_WEIGHTED = ["Conv", "Gemm", "MatMul"]
_BLOCK_STARTS = [*_WEIGHTED, "BatchNormalization", "LayerNormalization"]
_QUANTIZED = [*_WEIGHTED, "Add", "Relu", "Clip", "MaxPool", "AveragePool", "Concat"]
_MEAN_IMAGES = 16
# A range is the mean of the extremes in groups of this many images. The extremes over all of them
# would spend most of the 256 levels on values that hardly occur.
_RANGE_GROUP = 4


class Quantizer:
    """Learns each activation's range once, from `samples`, and keeps it in `folder`."""

    def __init__(self, network: Network, samples: Array, folder: Path) -> None:
        self._network, self._samples, self._folder = network, samples, folder
        model = onnx.load_from_string(network.graph)
        equalize(model, network.exact_nodes, samples[:_MEAN_IMAGES])
        self._equalized = model.SerializeToString()
        self._rounded = rounded_constants(model, samples[:_MEAN_IMAGES])
        self.blocks = _blocks([n for n in model.graph.node if n.name not in network.exact_nodes])

    @quietly()
    def graph(self, in_fp32: Collection[int] = ()) -> bytes:
        """With the blocks at these positions left as they are."""
        from onnxruntime import quantization

        exact = [*self._network.exact_nodes, *(name for at in in_fp32 for name in self.blocks[at])]
        model = onnx.load_from_string(self._equalized)
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in self._rounded.keys() - exact:
            for tensor in self._rounded[node]:
                constants[tensor.name].CopyFrom(tensor)
        source, result = self._folder / "fp32.onnx", self._folder / "int8.onnx"
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            result,
            _Samples(self._samples),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=_QUANTIZED,
            nodes_to_exclude=exact,
            per_channel=True,
            # Seven-bit weights cannot saturate on CPUs without VNNI, so every CPU agrees.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={"CalibMovingAverage": True},
            calibration_cache_path=self._folder / "ranges.json",
        )
        return result.read_bytes()


def encoder_int8(network: Network, samples: Array) -> bytes:
    """A transformer takes its ranges from each image as it runs; others learn them from `samples`.

    A few of a transformer's activations dwarf the rest, which fixed ranges do not bear.
    """
    tensors = onnx.load_from_string(network.graph).graph.initializer
    sizes = np.bincount([len(t.dims) for t in tensors], [math.prod(t.dims) for t in tensors], 5)
    with tempfile.TemporaryDirectory() as folder:
        if sizes[4] > sizes[2]:  # more weights in kernels than in matrices
            return Quantizer(network, samples, Path(folder)).graph()
        return _dynamic(network, Path(folder))


@quietly()
def _dynamic(network: Network, folder: Path) -> bytes:
    from onnxruntime import quantization

    source, result = folder / "fp32.onnx", folder / "int8.onnx"
    source.write_bytes(network.graph)
    quantization.quantize_dynamic(
        source,
        result,
        op_types_to_quantize=["MatMul"],
        # The tool renames each Gemm as it splits it.
        nodes_to_exclude=[name + end for name in network.exact_nodes for end in ("", "_MatMul")],
        per_channel=True,
        reduce_range=True,
        weight_type=quantization.QuantType.QInt8,
    )
    return result.read_bytes()


def _blocks(nodes: list[onnx.NodeProto]) -> list[list[str]]:
    """The nodes' names, cut only where one tensor carries everything, and after two layers or more.

    ONNX Runtime would itself quantize, and crudely, a lone fp32 layer between two INT8 tensors.
    """
    last_use = {name: at for at, node in enumerate(nodes) for name in node.input}
    blocks: list[list[str]] = [[]]
    live, layers = set[str](), 0
    for at, node in enumerate(nodes):
        if len(live) == 1 and layers > 1 and node.op_type in _BLOCK_STARTS:
            blocks.append([])
            layers = 0
        blocks[-1].append(node.name)
        layers += node.op_type in _WEIGHTED
        live = {name for name in (*live, *node.output) if last_use.get(name, 0) > at}
    return blocks


class _Samples:
    def __init__(self, pixels: Array) -> None:
        self._feeds = ({PIXELS: np.stack(group)} for group in batched(pixels, _RANGE_GROUP))

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)
