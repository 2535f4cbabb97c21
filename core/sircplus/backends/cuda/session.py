"""Running one ONNX graph on a GPU, at the cost of one launch for each batch."""

import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from sircplus.arrays import Array
from sircplus.backends.cuda.driver import Stream, setup_lock
from sircplus.backends.onnx_runtime import Provider, open_session, ort

logger = logging.getLogger(__name__)

# Batches are padded to these. A session keeps cuDNN's plans for eight shapes and no more.
BATCH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32)

_TYPES: dict[str, type[np.generic]] = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32}


def provider(index: int, **options: object) -> Provider:
    """Exact fp32, unless `options` say otherwise."""
    return "CUDAExecutionProvider", {
        "device_id": index,
        "use_tf32": 0,
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
        **options,
    }


class GpuSession:
    """For a graph with one input, whose input and outputs have a row for each image."""

    def __init__(self, graph: bytes, index: int, **options: object) -> None:
        with setup_lock:
            stream = Stream(index)
            runner = _recorded(graph, stream, options) or _LayerByLayer(graph, index, options)
        self._runner = runner
        # Freeing waits for the device, which the thread that drops the session may not afford.
        closing = threading.Thread(target=_close, args=([runner], stream))
        weakref.finalize(self, closing.start).atexit = False

    def run(self, rows: Array) -> list[Array]:
        parts = []
        for start in range(0, len(rows), BATCH_SIZES[-1]):
            part = rows[start : start + BATCH_SIZES[-1]]
            size = next(size for size in BATCH_SIZES if size >= len(part))
            parts.append(self._runner.run(part, size))
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


class _NotRecordableError(Exception):
    """As with a graph that has steps on the host."""


class _LayerByLayer:
    def __init__(self, graph: bytes, index: int, options: dict[str, object]) -> None:
        self._session = open_session(graph, provider(index, **options))
        (self._input,) = self._session.get_inputs()
        for size in reversed(BATCH_SIZES):
            self.run(np.zeros((1, *self._input.shape[1:]), _TYPES[self._input.type]), size)

    def run(self, rows: Array, size: int) -> list[Array]:
        padded = np.resize(rows, (size, *rows.shape[1:]))
        return [found[: len(rows)] for found in self._session.run(None, {self._input.name: padded})]


class _Recorded:
    """Each batch size is recorded once as a CUDA graph, copies included, and then replayed.

    That spares the CPU a launch for each layer, and lets it sleep while the GPU works.
    """

    def __init__(self, graph: bytes, stream: Stream, options: dict[str, object]) -> None:
        self._turn = threading.Lock()
        self._stream = stream
        on_stream = provider(stream.index, user_compute_stream=stream.handle.value, **options)
        self._session = session = open_session(graph, on_stream)  # replays work in its memory
        self._buffers = {
            end.name: stream.buffer((BATCH_SIZES[-1], *end.shape[1:]), _TYPES[end.type])
            for end in (*session.get_inputs(), *session.get_outputs())
        }
        self._input, *self._outputs = self._buffers.values()
        noise = np.random.default_rng(0).integers(256, size=self._input.host.shape, dtype=np.uint8)
        noise = noise.astype(self._input.host.dtype)

        def as_usual(size: int) -> Any:
            return session.run(None, {session.get_inputs()[0].name: noise[:size]})

        expected = {size: as_usual(size) for size in reversed(BATCH_SIZES)}
        try:
            self._replays = {size: self._record(size) for size in expected}
        except Exception as error:  # ONNX Runtime's errors share no base class
            with suppress(Exception):  # CUDA reports a spoilt recording again, to the next run
                as_usual(1)
            raise _NotRecordableError(error) from None
        for output in self._outputs:
            output.host[:] = np.nan
        for size, outputs in expected.items():
            if not all(map(_agree, self.run(noise[:size], size), outputs)):
                raise _NotRecordableError("its replay gives other outputs")

    def run(self, rows: Array, size: int) -> list[Array]:
        with self._turn:
            self._stream.enter()
            self._input.host[: len(rows)] = rows
            self._replays[size]()
            self._stream.wait()
            return [output.host[: len(rows)].copy() for output in self._outputs]

    def _record(self, size: int) -> Callable[[], None]:
        binding, options = self._session.io_binding(), ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        for name, buffer in self._buffers.items():
            bind = binding.bind_input if buffer is self._input else binding.bind_output
            rows = buffer.host[:size]
            bind(name, "cuda", self._stream.index, rows.dtype.type, rows.shape, buffer.address)

        def enqueue() -> None:
            self._stream.upload(self._input, size)
            self._session.run_with_iobinding(binding, options)
            for output in self._outputs:
                self._stream.download(output, size)

        self._input.host[:] = 0  # so that nothing of the checked run is left to be found again
        enqueue()  # a shape's second run still allocates, which a recording must not
        self._stream.wait()
        return self._stream.record(enqueue)


def _agree(found: Array, expected: Array) -> bool:
    scale = np.abs(np.nan_to_num(expected)).max()
    return np.allclose(found, expected, rtol=0, atol=1e-3 * scale, equal_nan=True)


def _recorded(graph: bytes, stream: Stream, options: dict[str, object]) -> _Recorded | None:
    try:
        return _Recorded(graph, stream, options)
    except _NotRecordableError as error:
        logger.info("A graph runs layer by layer, since it cannot be recorded: %s", str(error))
        return None
    except BaseException:
        stream.close()
        raise


def _close(runners: list[object], stream: Stream) -> None:
    with setup_lock:
        runners.clear()
        stream.close()
