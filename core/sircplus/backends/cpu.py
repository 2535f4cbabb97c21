"""The CPU: one wide run is quickest for a lone caller, and narrow runs side by side do more."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from sircplus.arrays import Array
from sircplus.backends.base import (
    FEATURES,
    LOGITS,
    PIXELS,
    Algebra,
    Backend,
    Demand,
    Engine,
    InSlices,
    Turn,
    without_batch_effects,
)
from sircplus.backends.faiss_algebra import FaissAlgebra
from sircplus.backends.onnx_runtime import open_session
from sircplus.statistics import Statistics

# A batch shares the fixed cost of scoring and of waking threads, but everyone in it waits for its
# last image. So beyond a few images it is limited by time.
_FEW, _MOST = 4, 32
_BATCH_SECONDS = 0.05
# A batch this short is not worth sharing out among the lanes.
_SHORT_BATCH_SECONDS = 0.004
# A larger run is no faster, since its activations leave the caches, and its memory stays taken.
_RUN_PIXELS = 4 * 224 * 224

_one_core = ContextVar("one_core", default=False)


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
