"""One network with its scores, loaded from a bundle."""

from contextlib import nullcontext

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Backend, Outputs
from sircplus.bundle.manifest import Variant
from sircplus.bundle.reading import Bundle
from sircplus.opinion import LoadedOpinion, load_engine
from sircplus.scores import Batch
from sircplus.scores.opinion_scores import OPINION_SCORES

_ROUNDING = 1e-5


class LoadedStage:
    def __init__(
        self, bundle: Bundle, variant: Variant, backend: Backend, opinion: LoadedOpinion | None
    ) -> None:
        self.variant = variant
        self._opinion = opinion
        self._backend = backend
        self.stored = bundle.scores(variant)
        self.statistics = bundle.statistics(variant)
        self._algebra = backend.algebra(self.statistics)
        self._own_recipe = variant.recipe.without(OPINION_SCORES)
        self.engine = load_engine(bundle, variant.graph, backend)

    def score(self, outputs: Outputs, embeddings: Array | None = None) -> Tensors:
        """The recipe's columns and `probabilities`. Confidence is NaN for non-finite outputs.

        A second opinion counts only where its `embeddings` are given.
        """
        finite = outputs.finite
        if not finite.all():
            outputs = Outputs(*(np.where(finite[:, None], array, 0) for array in outputs))
        recipe = self._own_recipe
        batch = Batch(*outputs, self.statistics, self._algebra, recipe.parameters)
        with np.errstate(all="ignore"):
            columns = recipe.apply(batch)
        if self._opinion and embeddings is not None:
            predicted = outputs.logits.argmax(axis=1)
            columns = self._opinion.inform(self.variant.recipe, columns, predicted, embeddings)
        finite &= np.isfinite(list(columns.values())).all(axis=0)
        return columns | {
            "confidence": np.where(finite, columns["confidence"], np.nan),
            "probabilities": batch.plain_softmax.probabilities,
        }

    def recall_shift(
        self, probes: Array, embeddings: Array | None, correct: Array, threshold: float | None
    ) -> float:
        """How far validation recall would move if confidence shifted as it does on the probes."""
        # One at a time, since the memory that a batch needs stays with the session.
        replayed = []
        for index, probe in enumerate(probes):
            with self._backend.side_by_side() if index % 2 else nullcontext():
                outputs = self.engine.run(probe[None])
            embedding = None if embeddings is None else embeddings[index, None]
            replayed.append(self.score(outputs, embedding)["confidence"][0])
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
