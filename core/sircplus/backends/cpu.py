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
    Turn,
    without_batch_effects,
)
from sircplus.backends.faiss_algebra import FaissAlgebra
from sircplus.backends.onnx_runtime import open_session
from sircplus.statistics import Statistics

# A CPU gains little from a batch, and everyone in it waits for its last image.
_SERVED_BATCH = 4
# But with a tiny network the fixed cost of scoring dominates, so a batch may grow to this long.
_SHORT_BATCH_SECONDS = 0.004
_LARGEST_BATCH = 32

_one_core = ContextVar("one_core", default=False)


class CpuBackend(Backend):
    name = "cpu"
    precisions = ("int8", "fp32")
    batch_size = 8

    @classmethod
    def count(cls) -> int:
        return 1

    def engine(self, graph: bytes) -> Engine:
        return without_batch_effects(_CpuEngine(graph, self.threads), graph)

    def algebra(self, statistics: Statistics) -> Algebra:
        return FaissAlgebra(statistics)

    @property
    def lanes(self) -> int:
        return self.threads

    def turn(self, demand: Demand) -> Turn:
        """Fewer images than cores run together on all cores. From then on each core is a lane."""
        if not demand.busy_lanes and demand.admitted < self.lanes:
            return Turn(self.batch_size, exclusive=True)
        share = min(_SERVED_BATCH, math.ceil(demand.waiting / self.lanes))
        short = min(_LARGEST_BATCH, int(_SHORT_BATCH_SECONDS / demand.seconds_per_image))
        return Turn(max(share, short))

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
