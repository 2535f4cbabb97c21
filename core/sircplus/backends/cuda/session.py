"""Running one ONNX graph on a GPU, at the cost of one launch for each batch."""

import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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
    """For a graph with one input, whose input and outputs have a row for each image.

    Each batch size is recorded once, copies included, and then replayed. That spares the CPU a
    launch for each layer, and keeps short the turns that workers take on a shared GPU.
    """

    def __init__(self, graph: bytes, index: int, **options: object) -> None:
        self._turn = threading.Lock()
        with setup_lock:
            self._stream = stream = Stream(index)
            sessions: list[Any] = []
            weakref.finalize(self, _close, sessions, stream).atexit = False
            on_stream = provider(index, user_compute_stream=stream.handle.value, **options)
            sessions.append(open_session(graph, on_stream))
            self._session = weakref.proxy(sessions[0])
            self._buffers = {
                end.name: stream.buffer((BATCH_SIZES[-1], *end.shape[1:]), _TYPES[end.type])
                for end in (*self._session.get_inputs(), *self._session.get_outputs())
            }
            self._input, *self._outputs = self._buffers.values()
            self._index = index
            self._recordings = self._record()

    def run(self, rows: Array) -> list[Array]:
        largest = BATCH_SIZES[-1]
        parts = [self._run(rows[at : at + largest]) for at in range(0, len(rows), largest)]
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    def _run(self, rows: Array) -> list[Array]:
        size = next(size for size in BATCH_SIZES if size >= len(rows))
        with self._turn:
            self._stream.enter()
            self._input.host[: len(rows)] = rows
            outputs = self._finish(self._recordings.get(size) or partial(self._enqueue, size))
            return [output[: len(rows)].copy() for output in outputs]

    def _finish(self, enqueue: Callable[[], None]) -> list[Array]:
        enqueue()
        self._stream.wait()
        return [output.host for output in self._outputs]

    def _enqueue(self, size: int) -> None:
        binding, options = self._session.io_binding(), ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        for name, buffer in self._buffers.items():
            bind = binding.bind_input if buffer is self._input else binding.bind_output
            rows = buffer.host[:size]
            bind(name, "cuda", self._index, rows.dtype.type, rows.shape, buffer.address)
        self._stream.upload(self._input, size)
        self._session.run_with_iobinding(binding, options)
        for output in self._outputs:
            self._stream.download(output, size)

    def _record(self) -> dict[int, Callable[[], None]]:
        """Nothing, for a graph with steps on the host: those do not replay."""
        noise = np.random.default_rng(0).integers(256, size=(2, *self._input.host.shape), dtype="B")
        self._input.host[:] = noise[0]
        steps = {size: partial(self._enqueue, size) for size in reversed(BATCH_SIZES)}
        expected = {
            size: [output[:size].copy() for output in self._finish(step)]
            for size, step in steps.items()
        }
        try:
            self._input.host[:] = noise[1]
            recordings = {}
            for size, step in steps.items():
                self._finish(step)  # the second run of a shape still allocates
                recordings[size] = self._stream.record(step)
            self._input.host[:] = noise[0]
            for size, replay in recordings.items():
                for output in self._outputs:
                    output.host[:] = np.nan
                for found, wanted in zip(self._finish(replay), expected[size], strict=True):
                    scale = np.abs(np.nan_to_num(wanted)).max()
                    if not np.allclose(found[:size], wanted, 0, 1e-3 * scale, equal_nan=True):
                        raise ValueError("its replay gives other outputs")
        except Exception as error:  # ONNX Runtime's errors share no base class
            logger.info("This graph runs layer by layer, since it cannot be recorded: %s", error)
            with suppress(Exception):  # CUDA reports a spoilt recording once more, to the next run
                self._finish(steps[1])
            return {}
        return recordings


def _close(sessions: list[Any], stream: Stream) -> None:
    """The session goes first, since it uses the stream to the last."""
    with setup_lock:
        sessions.clear()
        stream.close()
