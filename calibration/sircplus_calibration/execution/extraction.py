"""Logits and features for files, through the decoder and the engine that serve them."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from sircplus.arrays import Array, Columns, Tensors
from sircplus.backends.base import Backend, Engine, Outputs
from sircplus.backends.onnx_runtime import ort
from sircplus.errors import ImageError, UsageError
from sircplus.images.decoding import decode_views
from sircplus.images.preprocessing import Preprocessing, pixel_libraries
from sircplus.parallel import batched, threaded_map
from sircplus_calibration.execution import sketches
from sircplus_calibration.execution.cache import FeatureCache, content_key
from sircplus_calibration.execution.tasks import FILES_PER_TASK, Workers
from sircplus_calibration.option_groups import ExtractionOptions
from sircplus_calibration.run_log import RunLog

_NOT_FINITE = "The network's output for it is NaN or infinite."


@dataclass(frozen=True)
class Features(Columns):
    """A row for each readable image: its place among the files, its pixels' hash and sketch."""

    positions: Array
    digests: Array
    sketches: Array
    logits: Array
    features: Array

    def records(self) -> list[bytes]:
        """Each row but its position, for `from_records`."""
        table = np.empty(len(self), _record(self.logits.shape[1], self.features.shape[1]))
        table["widths"] = self.logits.shape[1], self.features.shape[1]
        for name in _STORED:
            table[name] = getattr(self, name)
        return [row.tobytes() for row in table]

    @classmethod
    def from_records(cls, positions: Array, records: Sequence[bytes]) -> Self:
        """Rows of one graph, at these positions."""
        table = np.frombuffer(b"".join(records), _record(*np.frombuffer(records[0], "<i4", 2)))
        return cls(positions, *(table[name].copy() for name in _STORED))

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.logits, self.features)

    @property
    def predicted(self) -> Array:
        return self.outputs.predicted


_STORED = [column.name for column in fields(Features)[1:]]


def _record(class_count: int, length: int) -> np.dtype[np.void]:
    formats = ["<i8", ("<f2", (sketches.LENGTH,)), ("<f4", (class_count,)), ("<f4", (length,))]
    return np.dtype([("widths", "<i4", 2), *zip(_STORED, formats, strict=True)])


def pixel_digest(pixels: Array) -> int:
    """The same for two files that give the model the same input."""
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:8], "little", signed=True)


def run_pixels(engine: Engine, pixels: Sequence[Array] | Array, backend: Backend) -> Features:
    """On the calling thread alone."""
    batches = batched(pixels, backend.batch_size)
    outputs = [engine.run(np.stack(batch)) for batch in batches]
    logits, features = (np.concatenate(arrays) for arrays in zip(*outputs, strict=True))
    digests = np.array(list(map(pixel_digest, pixels)), np.int64)
    return Features(np.arange(len(pixels)), digests, sketches.sketch(pixels), logits, features)


@dataclass(frozen=True)
class _ExtractionJob:
    """Gives the tensors of `Features` for some files, and `failures`: JSON by position."""

    graph: bytes
    views: tuple[Preprocessing, ...]  # the graph gets the last
    cache: FeatureCache | None

    def __call__(self, backend: Backend) -> Callable[[list[Path]], Tensors]:
        engine = backend.engine(self.graph)
        setting = " ".join(
            [
                hashlib.sha256(self.graph).hexdigest(),
                *(view.model_dump_json() for view in self.views),
                backend.name,
                *(column.name for column in fields(Features)),
                ort.__version__,
                str(pixel_libraries()),
            ]
        )

        return lambda paths: self._extract(paths, setting, engine, backend)

    def _extract(
        self, paths: list[Path], setting: str, engine: Engine, backend: Backend
    ) -> Tensors:
        records, keys = {}, {}
        if self.cache:
            keys = {at: key for at, path in enumerate(paths) if (key := content_key(path))}
            found = self.cache.get(setting, list(keys.values()))
            records = {at: found[key] for at, key in keys.items() if key in found}

        pixels, failures, tensors = {}, {}, {}
        for position in sorted({*range(len(paths))} - records.keys()):
            try:
                pixels[position] = decode_views(paths[position], self.views)[-1]
            except ImageError as error:
                failures[position] = str(error)
        if pixels:
            computed = run_pixels(engine, list(pixels.values()), backend).records()
            records |= zip(pixels, computed, strict=True)
            if self.cache:
                self.cache.put(setting, {keys[at]: records[at] for at in pixels if at in keys})
        if positions := sorted(records):
            rows = Features.from_records(np.array(positions), [records[at] for at in positions])
            finite = rows.outputs.finite
            failures |= dict.fromkeys(rows.positions[~finite].tolist(), _NOT_FINITE)
            tensors = vars(rows.rows(finite))
        return tensors | {"failures": np.frombuffer(json.dumps(failures).encode(), np.uint8)}


@dataclass(frozen=True)
class Extraction:
    """What every pass over the images shares.

    With `second_view`, graphs get that view of each picture as it is decoded for `preprocessing`.
    """

    preprocessing: Preprocessing
    workers: Workers
    log: RunLog
    cache: FeatureCache | None = None
    max_unreadable: float = ExtractionOptions.max_unreadable
    second_view: Preprocessing | None = None

    @property
    def views(self) -> tuple[Preprocessing, ...]:
        return (self.preprocessing, self.second_view) if self.second_view else (self.preprocessing,)

    @property
    def backend(self) -> Backend:
        return self.workers.backend

    def stream(self, graph: bytes, paths: Sequence[Path], description: str) -> Iterator[Features]:
        """The readable files' rows, a few at a time and in order."""
        job = _ExtractionJob(graph, self.views, self.cache)
        allowed = min(math.ceil(self.max_unreadable * len(paths)), len(paths) - 1)
        failed = 0
        with self.log.step(description, len(paths)) as advance:
            for task, result in enumerate(self.workers.map(job, batched(paths, FILES_PER_TASK))):
                start = task * FILES_PER_TASK
                for position, cause in json.loads(result.pop("failures").tobytes()).items():
                    failed += 1
                    self.log.skip(paths[start + int(position)], cause)
                if failed > allowed:
                    raise UsageError(
                        f"Too many images cannot be read: {failed} so far, of {len(paths):,}. The "
                        f"limit is {self.max_unreadable:.0%}. Fix or remove the files above, "
                        "or raise --max-unreadable."
                    )
                advance(min(FILES_PER_TASK, len(paths) - start))
                if result:
                    yield Features(**result | {"positions": result["positions"] + start})

    def collect(self, graph: bytes, paths: Sequence[Path], description: str) -> Features:
        """All of `stream` at once."""
        return Features.join(list(self.stream(graph, paths, description)))

    def of_pixels(self, graph: bytes, pixels: Array, description: str) -> Features:
        """`run`, as a step of its own."""
        with self.log.step(description, len(pixels)) as advance:
            return self.run(graph, pixels, advance)

    def run(
        self, graph: bytes, pixels: Array, advance: Callable[[int], None] = lambda count: None
    ) -> Features:
        """For the few images that exist only in memory. They run on this machine."""
        backend = self.backend
        engine, parts = backend.engine(graph), []
        for part in backend.map(
            lambda batch: run_pixels(engine, batch, backend), batched(pixels, backend.batch_size)
        ):
            parts.append(part)
            advance(len(part))
        joined = Features.join(parts)
        joined.positions[:] = np.arange(len(joined))
        return joined

    def pixels(self, paths: Sequence[Path]) -> Array:
        """Decoded images, of files that are known to be readable."""
        threads = self.backend.threads
        return np.stack(
            list(threaded_map(lambda p: decode_views(p, self.views)[-1], paths, threads))
        )


@contextmanager
def extracting(
    preprocessing: Preprocessing, workers: Workers, log: RunLog, options: ExtractionOptions
) -> Iterator[Extraction]:
    """A job's passes over its images. The cache is trimmed after the last."""
    cache = FeatureCache(options.cache) if options.cache else None
    with threadpool_limits(1, user_api="blas"):  # the work is spread over threads already
        yield Extraction(preprocessing, workers, log, cache, options.max_unreadable)
    if cache:
        cache.trim()
