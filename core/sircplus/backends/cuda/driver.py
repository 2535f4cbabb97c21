"""The few calls into NVIDIA's driver that ONNX Runtime does not offer. None holds the GIL."""

import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

import numpy as np

from sircplus.arrays import Array
from sircplus.errors import DeviceError

_NON_BLOCKING_STREAM = 1
_SLEEPING_UNTIMED_EVENT = 3
_RELAXED_CAPTURE = 2

# Freeing memory waits for the whole device, which spoils a recording in another thread.
setup_lock = threading.RLock()


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"NVIDIA's driver does not load ({error})") from error


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(code, byref(text))
        raise DeviceError(f"{name} failed: {(text.value or b'').decode()} ({code})")


def _create(name: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle


def device_memories() -> list[int]:
    """The bytes of each visible GPU. Asking takes none of them."""
    count, size, sizes = ctypes.c_int(), c_size_t(), []
    _call("cuInit", 0)
    _call("cuDeviceGetCount", byref(count))
    for index in range(count.value):
        _call("cuDeviceTotalMem_v2", byref(size), index)
        sizes.append(size.value)
    return sizes


class Buffer(NamedTuple):
    """The same rows twice: `host` in page-locked memory, and at `address` on the device."""

    host: Array
    address: int


class Stream:
    """A queue of work on one GPU. It owns what it allocates, until `close`. Not thread-safe."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._owned = ExitStack()
        self._context = _create("cuDevicePrimaryCtxRetain", index)
        self.enter()
        # Never destroyed: it is tiny, and a session that was given it may outlive `close`.
        self.handle = _create("cuStreamCreate", _NON_BLOCKING_STREAM)
        self._done = self._own("cuEventCreate", "cuEventDestroy_v2", _SLEEPING_UNTIMED_EVENT)

    def enter(self) -> None:
        """Make the GPU this thread's current one."""
        _call("cuCtxSetCurrent", self._context)

    def buffer(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Buffer:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        host = self._own("cuMemAllocHost_v2", "cuMemFreeHost", c_size_t(size))
        device = self._own("cuMemAlloc_v2", "cuMemFree_v2", c_size_t(size))
        memory = (ctypes.c_byte * size).from_address(host.value or 0)
        return Buffer(np.frombuffer(memoryview(memory), dtype).reshape(shape), device.value or 0)

    def upload(self, buffer: Buffer, rows: int) -> None:
        self._copy(buffer.address, buffer.host.ctypes.data, buffer.host[:rows].nbytes)

    def download(self, buffer: Buffer, rows: int) -> None:
        self._copy(buffer.host.ctypes.data, buffer.address, buffer.host[:rows].nbytes)

    def wait(self) -> None:
        """Sleeps. CUDA's usual wait spins, on a core that could be decoding."""
        _call("cuEventRecord", self._done, self.handle)
        _call("cuEventSynchronize", self._done)

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A function that enqueues the same work in one call, as a CUDA graph."""
        graph = c_void_p()
        _call("cuStreamBeginCapture_v2", self.handle, _RELAXED_CAPTURE)
        try:
            enqueue()
        finally:
            _call("cuStreamEndCapture", self.handle, byref(graph))
            self._owned.callback(_library().cuGraphDestroy, graph)
        ready = self._own("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, c_uint64(0))
        return lambda: _call("cuGraphLaunch", ready, self.handle)

    def close(self) -> None:
        _library().cuCtxSetCurrent(self._context)
        self._owned.close()

    def _own(self, create: str, destroy: str, *arguments: object) -> c_void_p:
        handle = _create(create, *arguments)
        self._owned.callback(getattr(_library(), destroy), handle)
        return handle

    def _copy(self, to: int, source: int, size: int) -> None:
        _call("cuMemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(size), self.handle)
