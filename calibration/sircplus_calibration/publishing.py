"""Writing a bundle so that a crash leaves the old one or the new one, whole."""

import ctypes
import errno
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from sircplus.bundle.manifest import MANIFEST_FILE, REPORT_FILE
from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_calibration.report.bundle_pages import calibration_report

_AT_FDCWD = -100
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def check_destination(out: Path) -> None:
    """Refuse, before any work is done, a place where publishing would fail or destroy something."""
    out = out.resolve()
    with _explained(out):
        if out.exists():
            _check_replaceable(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=out.parent):
            pass


def finish(bundle: Bundle, out: Path) -> Bundle:
    """Add the report to a bundle in memory, publish it, and open what was written."""
    report = calibration_report(bundle).encode()
    hashes = bundle.manifest.files | {REPORT_FILE: hashlib.sha256(report).hexdigest()}
    manifest = bundle.manifest.model_copy(update={"files": hashes})
    publish(Bundle(manifest, {**bundle.sources, REPORT_FILE: report}), out)
    return Bundle.open(out)


def publish(bundle: Bundle, out: Path) -> None:
    """Write the bundle beside `out`, then swap it in."""
    out = out.resolve()
    draft, previous = (out.with_name(f".{out.name}.{role}") for role in ("draft", "previous"))
    check_destination(out)
    with _explained(out), filelock.FileLock(out.with_name(f".{out.name}.lock")):
        shutil.rmtree(draft, ignore_errors=True)  # left by a run that was killed
        try:
            draft.mkdir()
            for name in bundle.sources:
                _write(draft / name, bundle.read(name))
            _write(draft / MANIFEST_FILE, bundle.manifest.model_dump_json(indent=1).encode())
            _sync_folder(draft)
            if not out.exists():
                draft.rename(out)
            elif not _exchange(draft, out):
                # This file system cannot swap, so for a moment the old bundle has another name.
                shutil.rmtree(previous, ignore_errors=True)
                out.rename(previous)
                draft.rename(out)
            _sync_folder(out.parent)
            shutil.rmtree(previous, ignore_errors=True)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _check_replaceable(out: Path) -> None:
    if not out.is_dir():
        raise UsageError(f"{out} is a file, and a bundle is a folder. Choose another --out.")
    if out.is_mount() or Path.cwd().is_relative_to(out):
        raise UsageError(f"{out} is in use, so it cannot be replaced. Try --out {out / 'bundle'}.")
    own: set[str] = set()
    with suppress(OSError, ValueError, TypeError, KeyError):
        manifest = json.loads((out / MANIFEST_FILE).read_bytes())
        if "format_version" in manifest and "stages" in manifest:
            own = {MANIFEST_FILE, *manifest["files"]}
    others = sorted({entry.name for entry in out.iterdir()} - own - {".DS_Store"})
    if others:
        what = "holds more than a bundle" if own else "exists and is not a bundle"
        raise UsageError(
            f"{out} {what}: replacing it would delete {others[0]!r}. Choose another --out."
        )


def _write(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, which `os` has no call for. False where that is unsupported."""
    if sys.platform == "win32":
        return False
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(bytes(first), bytes(second), _EXCHANGE)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code))
    return not failed


@contextmanager
def _explained(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write the bundle to {out}: {error.strerror}. No earlier bundle was harmed."
        ) from error
