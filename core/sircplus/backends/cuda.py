"""An NVIDIA GPU, through ONNX Runtime's CUDA provider."""

import contextlib
import io
import os
import shutil
import subprocess
import warnings
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from sircplus.arrays import Array
from sircplus.backends.base import FEATURES, LOGITS, PIXELS, Algebra, Backend, Engine
from sircplus.backends.onnx_runtime import FATAL_ONLY, Provider, open_session, ort
from sircplus.errors import DeviceError
from sircplus.statistics import Statistics

_BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32)
_ADVICE = (
    "It needs an NVIDIA driver for CUDA 13 (see nvidia-smi; a container needs --gpus all), and "
    "NVIDIA's libraries (in a clone of sircplus: pip install '.[cuda]')."
)
# cuDNN runs the convolution, and a kernel of ONNX Runtime's own the cast.
_CHECK = """
<ir_version: 9, opset_import: ["": 18]>
check (uint8[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2.0}> {
    values = Cast<to = 1>(x)
    y = Conv(values, w)
}"""


class CudaBackend(Backend):
    name = "cuda"
    precisions = ("fp16", "fp32")
    batch_size = _BATCH_SIZES[-1]

    @classmethod
    def count(cls) -> int:
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return 0
        if any(Path("/dev").glob("nvidia[0-9]*")):
            return 1
        tool = shutil.which("nvidia-smi")
        return (
            subprocess.run([tool, "-L"], capture_output=True).stdout.count(b"GPU ") if tool else 0
        )

    @classmethod
    def open(cls, threads: int, index: int) -> Self:
        if problem := _problem(index):
            raise DeviceError(f"CUDA cannot be used: {problem}. {_ADVICE}")
        return cls(threads, index)

    def engine(self, graph: bytes) -> Engine:
        return _PaddedEngine(graph, self.index)

    def algebra(self, statistics: Statistics) -> Algebra:
        from sircplus.backends.graph_algebra import GraphAlgebra  # imports onnx, which is slow

        return GraphAlgebra(statistics, _provider(self.index))

    @property
    def lanes(self) -> int:
        return 2  # while one scores and answers, the other keeps the device busy


class _PaddedEngine(Engine):
    """Batches are padded to eight sizes, which is as many as a session keeps cuDNN's plans for."""

    def __init__(self, graph: bytes, index: int) -> None:
        import onnx

        weights = onnx.load_from_string(graph).graph.initializer
        half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in weights)
        self._session = open_session(graph, _provider(index, tensor_cores=half))
        for size in reversed(_BATCH_SIZES):
            self._run(np.zeros((size, *self._session.get_inputs()[0].shape[1:]), np.uint8))

    def _run(self, pixels: Array) -> list[Array]:
        parts = []
        for start in range(0, len(pixels), _BATCH_SIZES[-1]):
            part = pixels[start : start + _BATCH_SIZES[-1]]
            size = next(size for size in _BATCH_SIZES if size >= len(part))
            padded = np.resize(part, (size, *part.shape[1:]))
            outputs = self._session.run([LOGITS, FEATURES], {PIXELS: padded})
            parts.append([output[: len(part)] for output in outputs])
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _provider(index: int, *, tensor_cores: bool = False) -> Provider:
    return "CUDAExecutionProvider", {
        "device_id": index,
        "use_tf32": int(tensor_cores),
        "cudnn_conv_algo_search": "HEURISTIC",
    }


@cache
def _problem(index: int) -> str | None:
    """Why CUDA cannot run, if so. The list of available providers does not tell."""
    import onnx.parser

    graph = onnx.parser.parse_model(_CHECK).SerializeToString()
    printed = io.StringIO()
    ort.set_default_logger_severity(FATAL_ONLY)  # its coloured lines would break a structured log
    try:
        with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
            ort.preload_dlls()
            open_session(graph, _provider(index)).run(None, {"x": np.ones((1, 1, 2, 2), np.uint8)})
    except Exception as error:  # ONNX Runtime's errors share no base class
        first_missing = printed.getvalue().partition("\n")[0]
        return " ".join(f"{error}. {first_missing}".split()).rstrip(". ")[:400]
    return None
