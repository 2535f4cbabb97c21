"""Scores that compare an image with examples of what should be refused."""

from sircplus.arrays import Array
from sircplus.scores.batch import Batch, score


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


@score("features")
def synthetic_outliers(batch: Batch) -> Array:
    """Minus the mean cosine to outliers made from ID images. Only format 1 stores those."""
    means = batch.statistics["synthetic"]["kind_means"]
    similarity: Array = (batch.embedding @ means.T).mean(axis=1)
    return -similarity
