"""The only place that imports ONNX Runtime, and so always after telemetry is turned off."""

from typing import Any

import onnxruntime as ort

from sircplus.errors import DeviceError

ort.disable_telemetry_events()

Provider = tuple[str, dict[str, object]]
CPU: Provider = ("CPUExecutionProvider", {})
FATAL_ONLY = 4

__all__ = ["CPU", "FATAL_ONLY", "Provider", "open_session", "ort"]


def open_session(
    graph: bytes, provider: Provider = CPU, threads: int = 1, options: Any = None
) -> Any:
    """A session that runs on `provider` or not at all."""
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = FATAL_ONLY  # failures are raised as well as logged
    # Idle pool threads would otherwise spin on the cores that decode the next image.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(graph, options, providers=[provider], enable_fallback=False)
    if provider[0] not in session.get_providers():
        raise DeviceError(f"ONNX Runtime could not load its {provider[0]}")
    return session
