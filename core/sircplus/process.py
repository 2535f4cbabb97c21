"""This process's share of the machine."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import joblib
from threadpoolctl import threadpool_limits

from sircplus.images.pillow_warnings import log_with_file_names

_ASSUMED_MEMORY = 8 << 30  # on Windows, which has no sysconf


def available_cores() -> int:
    """Cores that this process may use, within its affinity and its container's CPU quota."""
    return int(joblib.cpu_count())


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process may use: its container's limit, or else the machine's memory."""
    limits = [_ASSUMED_MEMORY]
    if hasattr(os, "sysconf"):
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _memory_limit_files(root):
        with suppress(OSError, ValueError):  # missing, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def private_memory() -> int:
    """Resident bytes that this process shares with no file. It is 0 except on Linux."""
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    except OSError:
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def claim_process() -> None:
    """Change process-wide settings, in a process that does nothing but classify."""
    threadpool_limits(1, user_api="blas")  # images are spread over the cores already
    log_with_file_names()


def _memory_limit_files(root: Path) -> Iterator[Path]:
    """Of our cgroup and those above it. A container often sees its own group as the topmost."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                if not controllers:
                    yield root / "sys/fs/cgroup" / folder / "memory.max"
                elif "memory" in controllers.split(","):
                    yield root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes"
