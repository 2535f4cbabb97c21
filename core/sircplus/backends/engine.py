"""The network: uint8 pixels in, logits and features out."""

import threading
from typing import Any, NamedTuple, Protocol

import numpy as np

from sircplus.arrays import Array
from sircplus.backends.hardware import Hardware
from sircplus.backends.onnx_runtime import Device, open_session, ort
from sircplus.errors import InferenceError

PIXELS, LOGITS, FEATURES = "pixels", "logits", "features"
PADDED_BATCH_SIZES = (1, 8, 32)


class Outputs(NamedTuple):
    logits: Array
    features: Array

    @property
    def finite(self) -> Array:
        """For each image, whether all of its outputs are finite."""
        finite: Array = np.all([np.isfinite(array).all(axis=1) for array in self], axis=0)
        return finite


class _Runner(Protocol):
    def run(self, pixels: Array, alone: bool) -> list[Array]: ...


class Engine:
    """Safe to call from many threads at once."""

    def __init__(self, graph: bytes, hardware: Hardware) -> None:
        runner = _PaddedRunner if hardware.accelerated else _CpuRunner
        self._runner: _Runner = runner(graph, hardware)

    def run(self, pixels: Array, *, alone: bool = True) -> Outputs:
        """`alone` says that no other run competes, so that this one may take every core."""
        try:
            return Outputs(*self._runner.run(pixels, alone))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InferenceError(f"The network failed: {error}") from error


class _CpuRunner:
    """One wide run is quickest for a lone caller; single-threaded runs side by side do more."""

    def __init__(self, graph: bytes, hardware: Hardware) -> None:
        self._narrow = open_session(graph)
        self._wide = self._narrow
        if hardware.threads > 1:
            self._wide = open_session(graph, threads=hardware.threads)

    def run(self, pixels: Array, alone: bool) -> list[Array]:
        session = self._wide if alone else self._narrow
        outputs: list[Array] = session.run([LOGITS, FEATURES], {PIXELS: pixels})
        return outputs


class _PaddedRunner:
    """A session for each of a few batch sizes, since cuDNN plans anew whenever a shape changes."""

    def __init__(self, graph: bytes, hardware: Hardware) -> None:
        self._batches = [_FixedBatch(graph, hardware.device, size) for size in PADDED_BATCH_SIZES]

    def run(self, pixels: Array, alone: bool) -> list[Array]:
        largest = PADDED_BATCH_SIZES[-1]
        parts = []
        for start in range(0, len(pixels), largest):
            part = pixels[start : start + largest]
            parts.append(next(b for b in self._batches if b.size >= len(part)).run(part))
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


class _FixedBatch:
    """A warmed session whose input and outputs stay bound to the same device memory."""

    def __init__(self, graph: bytes, device: Device, size: int) -> None:
        self.size = size
        self._lock = threading.Lock()
        self._session = open_session(graph, device)
        self._padded = np.zeros((size, *self._session.get_inputs()[0].shape[1:]), np.uint8)
        self._input: Any = ort.OrtValue.ortvalue_from_numpy(self._padded.copy(), device)
        self._binding = self._session.io_binding()
        self._binding.bind_ortvalue_input(PIXELS, self._input)
        for name in (LOGITS, FEATURES):
            self._binding.bind_output(name, device)
        self.run(self._padded)

    def run(self, pixels: Array) -> list[Array]:
        with self._lock:
            self._padded[: len(pixels)] = pixels
            self._input.update_inplace(self._padded)
            self._binding.synchronize_inputs()
            self._session.run_with_iobinding(self._binding)
            return [output[: len(pixels)].copy() for output in self._binding.copy_outputs_to_cpu()]
