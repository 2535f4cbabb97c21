"""The bank search and the residual as ONNX graphs, so that they run on the GPU."""

from functools import cached_property
from typing import Any

import numpy as np
import onnx.numpy_helper
import onnx.parser

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import SHORTLIST
from sircplus.backends.onnx_runtime import Provider, open_session
from sircplus.statistics import Statistics

_RESIDUAL = """
residual (float[n, l] offsets) => (float[n] lengths) {
    inside = Gemm<transB = 1>(offsets, axes)
    rebuilt = MatMul(inside, axes)
    outside = Sub(offsets, rebuilt)
    lengths = ReduceL2<axes = [1], keepdims = 0>(outside)
}"""
_FULL_SEARCH = """
search (float[n, l] directions, int64[1] k) => (float[n, m] nearest) {
    similarities = Gemm<transB = 1>(directions, rows)
    nearest, places = TopK(similarities, k)
}"""
# The full product is cheap here. The shortlist is kept so that both backends find the same rows.
_SHORTLIST_SEARCH = """
search (float[n, l] directions, int64[1] k) => (float[n, m] nearest) {
    projected = Gemm<transB = 1>(directions, axes)
    rough = Gemm<transB = 1>(projected, projected_rows)
    count = Max(k, shortlist)
    best, candidates = TopK(rough, count)
    similarities = Gemm<transB = 1>(directions, rows)
    listed = GatherElements<axis = 1>(similarities, candidates)
    nearest, places = TopK(listed, k)
}"""


class GraphAlgebra:
    def __init__(self, statistics: Statistics, provider: Provider) -> None:
        self._statistics = statistics
        self._provider = provider

    def kth_similarity(self, directions: Array, k: int) -> Array:
        session, bank_size = self._search
        feed = {"directions": directions, "k": np.array([min(k, bank_size)], np.int64)}
        kth: Array = session.run(None, feed)[0][:, -1]
        return kth

    def residual_norm(self, offsets: Array) -> Array:
        lengths: Array = self._residual.run(None, {"offsets": offsets})[0]
        return lengths

    @cached_property
    def _residual(self) -> Any:
        return self._session(_RESIDUAL, {"axes": self._statistics["subspace"]["axes"]})

    @cached_property
    def _search(self) -> tuple[Any, int]:
        bank = self._statistics.load("bank")
        rows = bank["rows"].astype(np.float32)
        if "axes" not in bank:
            return self._session(_FULL_SEARCH, {"rows": rows}), len(rows)
        constants = {
            "rows": rows,
            "axes": bank["axes"],
            "projected_rows": (rows @ bank["axes"].T).astype(np.float16).astype(np.float32),
            "shortlist": np.array([SHORTLIST], np.int64),
        }
        return self._session(_SHORTLIST_SEARCH, constants), len(rows)

    def _session(self, text: str, constants: Tensors) -> Any:
        model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in constants.items()
        )
        return open_session(model.SerializeToString(), self._provider)
