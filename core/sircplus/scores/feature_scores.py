"""Our recipes' scores of the features z which enter the last linear layer; ẑ = z / ‖z‖₂."""

import numpy as np

from sircplus.arrays import Array
from sircplus.scores.batch import Batch, score


@score("features")
def l1_norm(batch: Batch) -> Array:
    """‖z‖₁"""
    norms: Array = np.abs(batch.features).sum(axis=1, dtype=np.float64)
    return norms


@score("features", upper_bound=0)
def residual(batch: Batch) -> Array:
    """−r, the norm of z − u outside the principal subspace (Wang et al.)"""
    return -batch.algebra.residual_norm(batch.features - batch.statistics["subspace"]["origin"])


@score("features", upper_bound=0)
def knn(batch: Batch) -> Array:
    """−‖ẑ − ẑ₍ₖ₎‖², to the k-th nearest bank row (Sun et al.). A zero vector scores −2."""
    similarity = batch.algebra.kth_similarity(batch.directions, batch.parameters.neighbours)
    return 2 * similarity.astype(np.float64) - 2


@score("features")
def margin(batch: Batch) -> Array:
    """(max v − mean v) / ‖z − z̄‖₂: fDBD (Liu and Qin) without its table of class distances"""
    lead: Array = batch.logits.max(axis=1) - batch.logits.mean(axis=1, dtype=np.float64)
    return lead / batch.centred[1]


@score("features")
def nci(batch: Batch) -> Array:
    """The cosine of z − z̄ and the predicted class's centred weight row (after Liu and Qin)"""
    offsets, lengths = batch.centred
    rows = batch.statistics["centres"]["class_directions"][batch.logits.argmax(axis=1)]
    cosines: Array = np.vecdot(offsets, rows) / lengths
    return cosines


@score("features")
def known_outliers(batch: Batch) -> Array:
    """Minus the cosine to the nearest of the user's `--outliers`, in the embedding"""
    nearest: Array = (batch.embedding @ batch.statistics["known"]["embeddings"].T).max(axis=1)
    return -nearest


@score("features")
def known_direction(batch: Batch) -> Array:
    """Minus the position of ẑ along Fisher's discriminant, from ID towards the `--outliers`"""
    centred = batch.directions - batch.statistics["embedding"]["centre"]
    position: Array = centred @ batch.statistics["known"]["direction"]
    return -position
