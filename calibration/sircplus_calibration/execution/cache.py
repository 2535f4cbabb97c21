"""Results kept on disk by image, so that a rerun computes only what is new."""

import hashlib
import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 4 << 30
_SUFFIX = ".features"
_LOCK_SECONDS = 2


def content_key(path: Path) -> bytes | None:
    """The same for a file's copies, wherever they are. None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return None


@dataclass(frozen=True)
class FeatureCache:
    """One SQLite file for each `setting`: all that a value depends on, apart from its key.

    Only ever a shortcut: an entry that is damaged, or cannot be written, is computed again.
    """

    folder: Path

    def get(self, setting: str, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those keys that have one."""
        query = f"SELECT key, value, checksum FROM entries WHERE key IN ({_marks(len(keys))})"
        rows = []
        with suppress(OSError, sqlite3.Error), self._database(setting) as database:
            rows = database.execute(query, keys).fetchall()
        return {key: value for key, value, checksum in rows if _intact(key, value, checksum)}

    def put(self, setting: str, values: Mapping[bytes, bytes]) -> None:
        """Add or replace entries."""
        rows = ((key, value, _checksum(key, value)) for key, value in values.items())
        with suppress(OSError, sqlite3.Error), self._database(setting) as database:
            database.executemany(f"REPLACE INTO entries VALUES ({_marks(3)})", rows)

    def trim(self, max_bytes: int = MAX_BYTES) -> None:
        """Keep the files used last, as far as they fit in `max_bytes`."""
        with suppress(OSError):
            entries = [(path.stat(), path) for path in self.folder.glob("*" + _SUFFIX)]
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                if status.st_size > max_bytes:
                    path.unlink()
                else:
                    max_bytes -= status.st_size

    @contextmanager
    def _database(self, setting: str) -> Iterator[sqlite3.Connection]:
        path = self.folder / (hashlib.sha256(setting.encode()).hexdigest() + _SUFFIX)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(path, _LOCK_SECONDS)) as database, database:
                database.execute("PRAGMA synchronous = OFF")  # the checksums cover a power cut
                database.execute(
                    "CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value, checksum)"
                )
                yield database
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                path.unlink()
            raise
        os.utime(path)


def _marks(count: int) -> str:
    return ", ".join("?" * count)


def _checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


def _intact(key: bytes, value: object, checksum: object) -> bool:
    return isinstance(value, bytes) and _checksum(key, value) == checksum
