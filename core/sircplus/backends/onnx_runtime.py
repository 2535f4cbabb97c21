"""The only place that imports ONNX Runtime, and so always after telemetry is turned off."""

from typing import Any, Literal

import onnxruntime as ort

from sircplus.errors import DeviceError

ort.disable_telemetry_events()

Device = Literal["cpu", "cuda"]
_CUDA = "CUDAExecutionProvider"
_CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
FATAL_ONLY = 4

__all__ = ["FATAL_ONLY", "Device", "open_session", "ort"]


def open_session(
    graph: bytes, device: Device = "cpu", threads: int = 1, options: Any = None
) -> Any:
    """A session that runs on `device` or not at all."""
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = FATAL_ONLY  # failures are raised as well as logged
    # Idle pool threads would otherwise spin on the cores that decode the next image.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = [(_CUDA, _CUDA_OPTIONS)] if device == "cuda" else ["CPUExecutionProvider"]
    session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=False)
    if device == "cuda" and _CUDA not in session.get_providers():
        raise DeviceError("ONNX Runtime could not load its CUDA provider")
    # The wrapper keeps the serialized graph only to rebuild the session for a fallback.
    session._model_bytes = None
    return session
