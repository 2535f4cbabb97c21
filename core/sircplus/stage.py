"""One network with its scores, loaded from a bundle."""

from contextlib import nullcontext

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Backend, Outputs
from sircplus.bundle.manifest import Variant
from sircplus.bundle.reading import Bundle
from sircplus.errors import BundleError
from sircplus.scores import Batch

_ROUNDING = 1e-5


class LoadedStage:
    def __init__(self, bundle: Bundle, variant: Variant, backend: Backend) -> None:
        self.variant = variant
        self._backend = backend
        self.stored = bundle.scores(variant)
        self.statistics = bundle.statistics(variant)
        self._algebra = backend.algebra(self.statistics)
        graph = bundle.read(variant.graph)
        try:
            self.engine = backend.engine(graph)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise BundleError(f"{variant.graph} does not load here: {error}") from error

    def score(self, outputs: Outputs) -> Tensors:
        """The recipe's columns and `probabilities`. Confidence is NaN for non-finite outputs."""
        finite = outputs.finite
        if not finite.all():
            outputs = Outputs(*(np.where(finite[:, None], array, 0) for array in outputs))
        recipe = self.variant.recipe
        batch = Batch(*outputs, self.statistics, self._algebra, recipe.parameters)
        with np.errstate(all="ignore"):
            columns = recipe.apply(batch)
        finite &= np.isfinite(list(columns.values())).all(axis=0)
        return columns | {
            "confidence": np.where(finite, columns["confidence"], np.nan),
            "probabilities": batch.plain_softmax.probabilities,
        }

    def recall_shift(self, probes: Array, correct: Array, threshold: float | None) -> float:
        """How far validation recall would move if confidence shifted as it does on the probes."""
        # One at a time, since the memory that a batch needs stays with the session.
        replayed = []
        for index, probe in enumerate(probes):
            with self._backend.side_by_side() if index % 2 else nullcontext():
                replayed.append(self.score(self.engine.run(probe[None]))["confidence"][0])
        expected = self.stored.probes["confidence"]
        shift = float(np.abs(replayed - expected).mean())
        if not np.isfinite(shift):
            return 1.0
        if threshold is None or shift <= _ROUNDING * np.abs(expected).mean():
            return 0.0
        # Interpolated, since with few validation images a single one is worth over a point.
        confidences = np.sort(self.stored.validation["confidence"][correct])
        below, at, above = np.interp(
            [threshold - shift, threshold, threshold + shift],
            confidences,
            np.linspace(0, 1, len(confidences)),
        )
        return float(max(at - below, above - at))
