"""A second opinion, loaded from a bundle. It informs the confidence, and never the prediction."""

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Backend, Engine
from sircplus.bundle.manifest import OpinionFiles
from sircplus.bundle.reading import Bundle
from sircplus.errors import BundleError
from sircplus.scores.opinion_scores import bank_cosines, opinion_scores
from sircplus.scores.recipe import Recipe


class LoadedOpinion:
    """The encoder in one precision, with the head that was fitted on its embeddings."""

    def __init__(self, bundle: Bundle, files: OpinionFiles, backend: Backend) -> None:
        self.files = files
        self._head = bundle.tensors(files.head)
        self._engine = load_engine(bundle, files.graph, backend)

    def embed(self, second_view: Array) -> Array:
        """A row for each image, from the pixels that are meant for the encoder."""
        return self._engine.run(second_view).features

    def inform(
        self, recipe: Recipe, columns: Tensors, predicted: Array, embeddings: Array
    ) -> Tensors:
        """A stage's columns with the opinion's penalties. Not finite embeddings give NaN."""
        with np.errstate(all="ignore"):
            scores = opinion_scores(self._head, bank_cosines(self._head, embeddings), predicted)
            return recipe.reapply(columns | scores)


def load_engine(bundle: Bundle, name: str, backend: Backend) -> Engine:
    """One of the bundle's graphs, ready to run."""
    graph = bundle.read(name)
    try:
        return backend.engine(graph)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise BundleError(f"{name} does not load here: {error}") from error
