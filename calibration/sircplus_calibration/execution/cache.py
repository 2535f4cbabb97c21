"""Features kept on disk, so that a calibration which is run again resumes where it stopped."""

import hashlib
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy

from sircplus.arrays import Tensors

MAX_BYTES = 4 << 30
_SUFFIX = ".features"
_CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class FeatureCache:
    """Only ever a shortcut: an entry that is damaged, or cannot be written, is computed again."""

    folder: Path

    def key(self, setting: str, paths: Sequence[Path]) -> str:
        """`setting` identifies the graph, the preprocessing and the device."""
        digest = hashlib.sha256(setting.encode())
        for path in paths:
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                digest.update(f"unreadable {error.errno}".encode())
        return digest.hexdigest()

    def get(self, key: str) -> Tensors | None:
        path = self.folder / (key + _SUFFIX)
        try:
            content = path.read_bytes()
            path.touch()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        intact = hashlib.sha256(payload).digest() == checksum
        return safetensors.numpy.load(payload) if intact else None

    def put(self, key: str, tensors: Tensors) -> None:
        payload = safetensors.numpy.save(tensors)
        draft = self.folder / f"draft-{uuid.uuid4().hex}{_SUFFIX}"
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                draft.replace(self.folder / (key + _SUFFIX))
            finally:
                draft.unlink(missing_ok=True)

    def trim(self, max_bytes: int = MAX_BYTES) -> None:
        """Delete the entries used longest ago, down to `max_bytes`."""
        with suppress(OSError):
            entries = [(path.stat(), path) for path in self.folder.glob("*" + _SUFFIX)]
            kept = 0
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                kept += status.st_size
                if kept > max_bytes:
                    path.unlink()
