"""A bundle's members with their graphs, loaded to serve."""

from contextlib import nullcontext

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Backend, Engine, Outputs
from sircplus.bundle.manifest import OpinionFiles, Variant
from sircplus.bundle.reading import Bundle
from sircplus.errors import BundleError
from sircplus.members import Classifier, KernelHead, combine
from sircplus.scores.recipe import OPINION_SCORES, Recipe

_ROUNDING = 1e-5


class LoadedOpinion:
    """A second opinion's encoder in one precision, with the head that was fitted on it."""

    def __init__(self, bundle: Bundle, files: OpinionFiles, backend: Backend) -> None:
        self.files = files
        self._head = KernelHead(bundle.tensors(files.head))
        self._engine = _load_engine(bundle, files.graph, backend)

    def embed(self, second_view: Array) -> Array:
        """A row for each image, from the pixels that are meant for the encoder."""
        return self._engine.run(second_view).features

    def inform(self, recipe: Recipe, columns: Tensors, embeddings: Array) -> Tensors:
        """Add the head's scores to a stage's columns. An embedding that is not finite gives NaN."""
        with np.errstate(all="ignore"):
            scores = self._head.scores(*self._head.similarities(embeddings), columns["predicted"])
            return combine(recipe, columns, scores)


class LoadedStage:
    """The main or the fast classifier in one precision."""

    def __init__(
        self, bundle: Bundle, variant: Variant, backend: Backend, opinion: LoadedOpinion | None
    ) -> None:
        self.variant = variant
        self._opinion = opinion
        self._backend = backend
        self.stored = bundle.scores(variant)
        self.statistics = bundle.statistics(variant)
        self.member = Classifier(self.statistics, variant.recipe.parameters, backend)
        self._own_recipe = variant.recipe.without(OPINION_SCORES)
        self.engine = _load_engine(bundle, variant.graph, backend)

    def score(self, outputs: Outputs, embeddings: Array | None = None) -> Tensors:
        """The recipe's columns, `predicted` and `probabilities`.

        Confidence is NaN for outputs that are not finite. A second opinion counts only where its
        `embeddings` are given.
        """
        finite = outputs.finite
        if not finite.all():
            outputs = Outputs(*(np.where(finite[:, None], array, 0) for array in outputs))
        batch = self.member.batch(outputs)
        with np.errstate(all="ignore"):
            columns = self._own_recipe.apply(batch) | {"predicted": outputs.predicted}
        if self._opinion and embeddings is not None:
            columns = self._opinion.inform(self.variant.recipe, columns, embeddings)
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


def _load_engine(bundle: Bundle, name: str, backend: Backend) -> Engine:
    graph = bundle.read(name)
    try:
        return backend.engine(graph)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise BundleError(f"{name} does not load here: {error}") from error
