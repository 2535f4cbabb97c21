"""The CPU: one wide run is quickest for a lone caller, and narrow runs side by side do more."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import faiss
import numpy as np

from sircplus.arrays import Array, Statistics
from sircplus.backends.base import (
    FEATURES,
    LOGITS,
    PIXELS,
    SHORTLIST,
    Algebra,
    Backend,
    Demand,
    Engine,
    InSlices,
    Turn,
    without_batch_effects,
)
from sircplus.backends.onnx_runtime import open_session

# A batch shares the fixed cost of scoring and of waking threads, but everyone in it waits for its
# last image. So beyond a few images it is limited by time.
_FEW, _MOST = 4, 32
_BATCH_SECONDS = 0.05
# A batch this short is not worth sharing out among the lanes.
_SHORT_BATCH_SECONDS = 0.004
# A larger run is no faster, since its activations leave the caches, and its memory stays taken.
_RUN_PIXELS = 4 * 224 * 224

_one_core = ContextVar("one_core", default=False)

_ROWS_PER_ADD = 1024


class CpuBackend(Backend):
    name = "cpu"
    precisions = ("int8", "fp32")
    batch_size = 8

    @classmethod
    def count(cls) -> int:
        return 1

    def engine(self, graph: bytes) -> Engine:
        return without_batch_effects(InSlices(_CpuEngine(graph, self.threads), _RUN_PIXELS), graph)

    def algebra(self, statistics: Statistics) -> Algebra:
        return FaissAlgebra(statistics)

    @property
    def lanes(self) -> int:
        return self.threads

    def turn(self, demand: Demand) -> Turn:
        """Fewer images than cores run together on all cores. From then on each core is a lane."""
        if not demand.busy_lanes and demand.admitted < self.lanes:
            return Turn(self.batch_size, exclusive=True)
        in_time = max(_FEW, _BATCH_SECONDS / demand.seconds_per_image)
        share = min(in_time, math.ceil(demand.waiting / self.lanes))
        return Turn(int(min(_MOST, max(share, _SHORT_BATCH_SECONDS / demand.seconds_per_image))))

    @contextmanager
    def side_by_side(self) -> Iterator[None]:
        before = _one_core.set(True)
        try:
            yield
        finally:
            _one_core.reset(before)


class _CpuEngine(Engine):
    """The wide session opens when it is first needed, which in a batch job is never."""

    def __init__(self, graph: bytes, threads: int) -> None:
        self._narrow = open_session(graph)
        self._wide = self._narrow
        self._unopened = (graph, threads) if threads > 1 else None
        self._opening = threading.Lock()

    def _run(self, pixels: Array) -> list[Array]:
        session = self._narrow if _one_core.get() else self._wide_session()
        outputs: list[Array] = session.run([LOGITS, FEATURES], {PIXELS: pixels})
        return outputs

    def _wide_session(self) -> Any:
        with self._opening:
            if self._unopened:
                graph, threads = self._unopened
                self._wide, self._unopened = open_session(graph, threads=threads), None
            return self._wide


class FaissAlgebra:
    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics

    def kth_similarity(self, directions: Array, k: int) -> Array:
        faiss.omp_set_num_threads(1)  # set per thread; callers spread images over the cores
        index = self._index
        k = min(k, index.ntotal)
        if isinstance(index, faiss.IndexRefine):
            # IndexRefine keeps `k_factor` times k candidates, so ask for all and pick the k-th.
            similarities, _ = index.search(directions, max(k, SHORTLIST))
        else:
            similarities, _ = index.search(directions, k)
        kth: Array = similarities[:, k - 1]
        return kth

    def residual_norm(self, offsets: Array) -> Array:
        axes = self._statistics["subspace"]["axes"]
        inside = offsets @ axes.T
        total = _squared_lengths(offsets)
        outside = total - _squared_lengths(inside)
        # The subtraction saves a second pass over the axes, but loses digits on a small remainder.
        if (small := outside < 0.01 * total).any():
            outside[small] = _squared_lengths(offsets[small] - inside[small] @ axes)
        lengths: Array = np.sqrt(outside)
        return lengths

    @cached_property
    def _index(self) -> Any:
        bank = self._statistics.load("bank")
        rows = bank["rows"]
        index: Any
        if "axes" in bank:
            coarse = faiss.IndexPreTransform(_projection(bank["axes"]), _half(len(bank["axes"])))
            index = faiss.IndexRefine(coarse, _half(rows.shape[1]))
        else:
            index = faiss.IndexFlatIP(rows.shape[1])
        for start in range(0, len(rows), _ROWS_PER_ADD):
            index.add(rows[start : start + _ROWS_PER_ADD].astype(np.float32))
        return index


def _half(length: int) -> Any:
    return faiss.IndexScalarQuantizer(
        length, faiss.ScalarQuantizer.QT_fp16, faiss.METRIC_INNER_PRODUCT
    )


def _projection(axes: Array) -> Any:
    projection = faiss.LinearTransform(axes.shape[1], axes.shape[0], False)
    faiss.copy_array_to_vector(axes.ravel(), projection.A)
    projection.is_trained = True
    return projection


def _squared_lengths(rows: Array) -> Array:
    lengths: Array = np.square(rows, dtype=np.float64).sum(axis=1)
    return lengths
