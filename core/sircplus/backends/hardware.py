"""Choosing the device and the number of threads."""

import contextlib
import io
import logging
import os
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, Self

import joblib
import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from sircplus.backends.onnx_runtime import FATAL_ONLY, Device, open_session, ort
from sircplus.errors import DeviceError

logger = logging.getLogger(__name__)

DeviceChoice = Literal["auto", "cpu", "cuda"]

_CUDA_ADVICE = (
    "It needs an NVIDIA driver for CUDA 13 (see nvidia-smi; a container needs --gpus all), and "
    "NVIDIA's libraries (in a clone of sircplus: pip install '.[cuda]')."
)
_SMALLEST_CONVOLUTION = """
<ir_version: 9, opset_import: ["": 18]>
check (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2.0}> { y = Conv(x, w) }
"""


@dataclass(frozen=True)
class Hardware:
    """Where and how graphs run.

    `accelerated` selects the GPU's way of working: padded batches, IO binding and linear algebra
    as graphs. It is separate from `device` so that this way can be tested on the CPU provider.
    """

    device: Device = "cpu"
    threads: int = 1
    accelerated: bool = False
    gpu_problem: str | None = None

    @classmethod
    def detect(cls, choice: DeviceChoice = "auto", threads: int | None = None) -> Self:
        threads = threads or available_cores()
        if choice == "cpu" or (choice == "auto" and not _has_gpu()):
            return cls("cpu", threads)
        if (problem := _cuda_problem()) is None:
            return cls("cuda", threads, accelerated=True)
        if choice == "cuda":
            raise DeviceError(f"CUDA cannot be used: {problem}. {_CUDA_ADVICE}")
        logger.warning(
            "THIS MACHINE HAS A GPU, BUT IT CANNOT BE USED, so the model runs on the CPU: %s. %s",
            problem,
            _CUDA_ADVICE,
        )
        return cls("cpu", threads, gpu_problem=problem)

    @property
    def batch_size(self) -> int:
        """The most images worth running at once. Larger batches gain nothing on a CPU."""
        return 32 if self.accelerated else 8


def available_cores() -> int:
    """Cores that this process may use, within its affinity and its container's CPU quota."""
    return int(joblib.cpu_count())


def claim_process() -> None:
    """Process-wide settings for a process that does nothing but classify."""
    threadpool_limits(1, user_api="blas")  # images are spread over the cores already
    Image.MAX_IMAGE_PIXELS = None  # the decoder applies its own, configurable limit


def _has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout


@cache
def _cuda_problem() -> str | None:
    """Why CUDA cannot run a convolution, if so. The list of available providers does not tell."""
    import onnx.parser

    graph = onnx.parser.parse_model(_SMALLEST_CONVOLUTION).SerializeToString()
    printed = io.StringIO()
    ort.set_default_logger_severity(FATAL_ONLY)  # its coloured lines would break a structured log
    try:
        with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
            ort.preload_dlls()
            open_session(graph, "cuda").run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
    except Exception as error:  # ONNX Runtime's errors share no base class
        first_missing = printed.getvalue().partition("\n")[0]
        return " ".join(f"{error}. {first_missing}".split()).rstrip(". ")[:400]
    return None
