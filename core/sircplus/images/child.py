"""Calling a function in a reusable child process, within limits on its memory and CPU time.

Only Linux enforces the limit on memory, and Windows enforces neither.
"""

import copy
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from sircplus.errors import SircplusError

Result = TypeVar("Result")

# A new interpreter: a fork would copy the model and other threads' locks, and `multiprocessing`
# would run the user's script again. It skips our `__init__`, which imports the inference engine.
_PROGRAM = """
import importlib.util, sys
sys.path[:] = sys.argv[1:]
sys.modules["sircplus"] = importlib.util.module_from_spec(importlib.util.find_spec("sircplus"))
import sircplus.images.decoding
sircplus.images.child.serve()
"""
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Left alone, glibc keeps freed blocks of up to 32 MB, and the stacks of finished threads.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=4194304:glibc.malloc.trim_threshold=8388608"
    ":glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0",
}
_MOST_KEPT_BYTES = 32 << 20  # a child that has grown by more between calls is replaced

# By process id, since a fork must not use its parent's; and by niceness, which children inherit.
_idle: defaultdict[tuple[int, int], list[subprocess.Popen[bytes]]] = defaultdict(list)


def call(function: Callable[[], Result], *, memory: int, seconds: float) -> Result:
    """Return what a picklable function returns, or raise what it raises. Safe from any thread.

    Its allocations fail past `memory` more bytes. Raises TimeoutError past `seconds` of CPU time,
    and ChildProcessError if the child dies.
    """
    if memory <= 0:
        raise MemoryError
    pid = os.getpid()
    nicer = os.nice(0) - os.getpriority(os.PRIO_PROCESS, pid) if sys.platform == "linux" else 0
    idle = _idle[pid, nicer]
    child, reusable = _take(idle), False
    assert child.stdin and child.stdout  # noqa: PT018
    try:
        pickle.dump((function, memory, seconds), child.stdin)
        child.stdin.flush()
        outcome, caught, reusable = pickle.load(child.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        _end(child)  # its exit code is 0 if the program ignores SIGCHLD
        if sys.platform != "win32" and child.returncode in (-signal.SIGPROF, 0):
            raise TimeoutError from None
        raise ChildProcessError(f"its decoder crashed (exit code {child.returncode})") from None
    finally:
        if reusable and not (nicer and idle):  # for background work, one idle child is enough
            idle.append(child)
        else:
            _end(child)
    for message, category, file, line in caught:
        warnings.warn_explicit(message, category, file, line, module="PIL.")
    if isinstance(outcome, Exception):
        raise outcome
    result: Result = outcome
    return result


def _take(idle: list[subprocess.Popen[bytes]]) -> subprocess.Popen[bytes]:
    """A live idle child, or else a new one."""
    with suppress(IndexError):
        while (child := idle.pop()).poll() is not None:
            _end(child)
        return child
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ENVIRONMENT,
            process_group=0,  # a terminal's signals are for the parent
        )
    except OSError as error:
        raise SircplusError(f"The image decoder's process cannot start: {error}") from error
    if b"ready\n" not in (child.stdout or ()):  # past whatever the interpreter prints first
        _end(child)
        raise SircplusError("The image decoder's process cannot start. See standard error.")
    return child


def _end(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), child:  # which closes the pipes, and waits
        child.kill()


def serve() -> None:
    """The child's main loop, which ends when the parent does."""
    nowhere = os.open(os.devnull, os.O_WRONLY)  # first, since it fills a closed standard error
    replies = os.fdopen(os.dup(1), "wb")
    for stream in (1, 2):  # C libraries print complaints, which belong in no reply and no log
        os.dup2(nowhere, stream)
    for number in (signal.SIGINT, signal.SIGTERM):  # a stopping service finishes its requests
        signal.signal(number, signal.SIG_IGN)
    if sys.platform != "win32":  # the parent may have left it blocked or ignored
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    np.linalg.solve(np.eye(3), np.eye(3))  # OpenBLAS takes its buffer now, outside any limit
    most_bytes = _data_bytes() + _MOST_KEPT_BYTES
    replies.write(b"\nready\n")
    while True:
        replies.flush()
        with warnings.catch_warnings(record=True, action="default") as records:
            outcome = _limited(*pickle.load(sys.stdin.buffer))
        caught = [(str(r.message), r.category, r.filename, r.lineno) for r in records[:10]]
        pickle.dump((outcome, caught, _data_bytes() <= most_bytes), replies)
        del outcome, records


def _limited(function: Callable[[], Any], memory: int, seconds: float) -> Any:
    _set_limits(memory, seconds)
    try:
        return function()
    except MemoryError:
        return MemoryError()  # there may be no room even for a copy
    except Exception as error:
        return copy.copy(error)  # without its traceback and cause, which hold the picture
    finally:
        _set_limits(0, 0)


def _set_limits(memory: int, seconds: float) -> None:
    """Zeros lift them. The kernel enforces both, so they also hold inside C code."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        with suppress(ValueError):  # the hard limit is lower already
            soft = _data_bytes() + memory if memory else hard
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _data_bytes() -> int:
    """The writable private memory of this process. It is 0 except on Linux."""
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_bytes().split()[5]) * os.sysconf("SC_PAGE_SIZE")


def _exit_with(parent: int) -> None:
    """A closed pipe is not enough: a busy child does not read it, and a fork keeps it open."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
