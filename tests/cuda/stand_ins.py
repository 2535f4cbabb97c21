"""Puts stand-ins in the place of NVIDIA's libraries. Import it before sircplus.

They compute nothing, but ONNX Runtime's real CUDA provider loads on them, places its nodes, picks
its engines and makes its calls. Run as a module, it is the `sircplus` command.
"""

import ctypes
import os
from pathlib import Path

NAMES = (
    "cuda.so.1",
    "cudart.so.13",
    "cublasLt.so.13",
    "cublas.so.13",
    "curand.so.10",
    "cudnn.so.9",
)
LIBRARIES = {
    name.partition(".")[0]: ctypes.CDLL(Path(os.environ["STAND_INS"], f"lib{name}"))
    for name in NAMES
}

from sircplus import SelectiveClassifier  # noqa: E402
from sircplus.backends.onnx_runtime import ort  # noqa: E402

ort.preload_dlls = lambda: None
SelectiveClassifier.replay_probes = lambda _: None  # every output is zero here


def counter(library, name):
    return ctypes.c_long.in_dll(LIBRARIES[library], name).value


if __name__ == "__main__":
    from sircplus_cli.main import main

    main()
