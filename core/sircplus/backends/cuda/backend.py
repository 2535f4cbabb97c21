"""Finding a GPU that works, and how many processes it takes to feed it."""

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

from sircplus.arrays import Array, Statistics
from sircplus.backends.base import Algebra, Backend, Demand, Engine, Turn, without_batch_effects
from sircplus.backends.cuda.driver import device_memories
from sircplus.backends.cuda.session import BATCH_SIZES, GpuSession, provider
from sircplus.backends.onnx_runtime import FATAL_ONLY, open_session, ort
from sircplus.errors import DeviceError
from sircplus.process import available_cores, available_memory

_PATIENCE_SECONDS = 0.03
# A worker with ResNet-50 takes 1.1 and 1.7 GB. The rest is for larger models, reloads and uploads.
_GPU_BYTES_PER_WORKER = 4 << 30
_HOST_BYTES_PER_WORKER = 3 << 30
_INSTALL = (
    "It needs an NVIDIA driver for CUDA 13 (see nvidia-smi; a container needs --gpus all), and "
    "NVIDIA's libraries (in a clone of sircplus: pip install '.[cuda]')."
)
_NO_CODE = (
    f"onnxruntime-gpu {ort.__version__} has no code for this card. Install a build that supports "
    "its compute capability, or use another card."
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
    batch_size = BATCH_SIZES[-1]

    @classmethod
    def count(cls) -> int:
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return 0
        try:
            return len(device_memories())
        except DeviceError:
            return int(_has_card())

    @classmethod
    def workers(cls, index: int | None) -> int:
        """Decoding and HTTP limit a GPU, and one Python process cannot do enough of them."""
        try:
            memories = device_memories()[slice(None) if index is None else slice(index, index + 1)]
        except DeviceError:
            return 1
        busy = max(len(memories), available_cores())
        on_gpus = len(memories) * max(1, min(memories, default=0) // _GPU_BYTES_PER_WORKER)
        return max(1, min(busy, on_gpus, available_memory() // _HOST_BYTES_PER_WORKER))

    @classmethod
    def open(cls, threads: int, index: int) -> Self:
        try:
            if index >= (count := len(device_memories())):
                raise DeviceError(f"there is no GPU {index}, of {count} that are visible from 0")
            _check(index)
        except Exception as error:  # ONNX Runtime's errors share no base class
            cause = " ".join(str(error).split()).rstrip(". ")
            advice = _NO_CODE if "no kernel image" in cause else _INSTALL
            raise DeviceError(f"CUDA cannot be used: {cause[:400]}. {advice}") from error
        return cls(threads, index)

    def engine(self, graph: bytes) -> Engine:
        return without_batch_effects(_CudaEngine(graph, self.index), graph)

    def algebra(self, statistics: Statistics) -> Algebra:
        from sircplus.backends.cuda.algebra import GraphAlgebra  # imports onnx, which is slow

        return GraphAlgebra(statistics, self.index)

    @property
    def lanes(self) -> int:
        return 1  # while it scores and answers, the other workers keep the device busy

    def turn(self, demand: Demand) -> Turn:
        """A batch costs the CPU about as much as an image does, so it waits for half of the
        images that are admitted. The other half keeps the decoders busy meanwhile."""
        enough = min(self.batch_size // 2, demand.admitted // 2)
        return Turn(self.batch_size, enough=enough, patience=_PATIENCE_SECONDS)


class _CudaEngine(Engine):
    def __init__(self, graph: bytes, index: int) -> None:
        import onnx

        parsed = onnx.load_from_string(graph).graph
        half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in parsed.initializer)
        # Under `prefer_nhwc`, a transformer's shapes are worked out on the device and fetched back.
        channels_last = half and all(node.op_type != "Shape" for node in parsed.node)
        # Without `use_tf32` no convolution gets the tensor cores, whatever its precision.
        self._session = GpuSession(graph, index, use_tf32=int(half), prefer_nhwc=int(channels_last))

    def _run(self, pixels: Array) -> list[Array]:
        return self._session.run(pixels)


def _has_card() -> bool:
    """Also where its driver does not load, which the user must hear of."""
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


@cache
def _check(index: int) -> None:
    """Run a small graph: the list of available providers names CUDA whether or not it works."""
    import onnx.parser

    graph = onnx.parser.parse_model(_CHECK).SerializeToString()
    printed = io.StringIO()
    ort.set_default_logger_severity(FATAL_ONLY)  # its coloured lines would break a structured log
    try:
        with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
            ort.preload_dlls()
            open_session(graph, provider(index)).run(None, {"x": np.ones((1, 1, 2, 2), np.uint8)})
    except DeviceError as error:
        first_missing = printed.getvalue().partition("\n")[0]
        raise DeviceError(f"{error}. {first_missing}") from error
