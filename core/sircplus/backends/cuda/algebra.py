"""The bank search and the residual as ONNX graphs, so that they run on the GPU."""

from functools import cached_property

import numpy as np
import onnx.numpy_helper
import onnx.parser

from sircplus.arrays import Array, Statistics, Tensors
from sircplus.backends.base import SHORTLIST
from sircplus.backends.cuda.session import GpuSession

_RESIDUAL = """
    inside = Gemm<transB = 1>(given, axes)
    rebuilt = MatMul(inside, axes)
    outside = Sub(given, rebuilt)
    found = ReduceL2<axes = [1]>(outside)
"""
_FULL_SEARCH = """
    similarities = Gemm<transB = 1>(given, rows)
    found, places = TopK(similarities, k)
"""
# The full product is cheap here. The shortlist is kept so that all back ends find the same rows.
_SHORTLIST_SEARCH = """
    projected = Gemm<transB = 1>(given, axes)
    rough = Gemm<transB = 1>(projected, projected_rows)
    best, candidates = TopK(rough, shortlist)
    similarities = Gemm<transB = 1>(given, rows)
    listed = GatherElements<axis = 1>(similarities, candidates)
    found, places = TopK(listed, k)
"""


class GraphAlgebra:
    def __init__(self, statistics: Statistics, index: int) -> None:
        self._statistics = statistics
        self._index = index
        self._searches: dict[int, GpuSession] = {}

    def kth_similarity(self, directions: Array, k: int) -> Array:
        if k not in self._searches:
            self._searches[k] = self._search(k)
        return self._searches[k].run(directions)[0][:, -1]

    def residual_norm(self, offsets: Array) -> Array:
        return self._residual.run(offsets)[0][:, 0]

    @cached_property
    def _residual(self) -> GpuSession:
        axes = self._statistics["subspace"]["axes"]
        return self._session(_RESIDUAL, axes.shape[1], 1, {"axes": axes})

    def _search(self, k: int) -> GpuSession:
        bank = self._statistics.load("bank")
        rows = bank["rows"].astype(np.float32)
        k = min(k, len(rows))
        constants: Tensors = {"rows": rows, "k": np.array([k], np.int64)}
        if "axes" not in bank:
            return self._session(_FULL_SEARCH, rows.shape[1], k, constants)
        constants |= {
            "axes": bank["axes"],
            "projected_rows": (rows @ bank["axes"].T).astype(np.float16).astype(np.float32),
            "shortlist": np.array([max(k, SHORTLIST)], np.int64),
        }
        return self._session(_SHORTLIST_SEARCH, rows.shape[1], k, constants)

    def _session(self, body: str, given: int, found: int, constants: Tensors) -> GpuSession:
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]>'
            f"algebra (float[n, {given}] given) => (float[n, {found}] found) {{{body}}}"
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in constants.items()
        )
        return GpuSession(model.SerializeToString(), self._index)
