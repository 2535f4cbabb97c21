"""The bank search and the residual on the CPU."""

from functools import cached_property
from typing import Any

import faiss
import numpy as np

from sircplus.arrays import Array
from sircplus.backends.base import SHORTLIST
from sircplus.statistics import Statistics

_ROWS_PER_ADD = 1024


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
