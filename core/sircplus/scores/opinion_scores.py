"""What a second opinion's head says of the class that the model predicted.

The head is a kernel ridge regression on the encoder's unit embeddings of the training images.
"""

import numpy as np

from sircplus.arrays import Array, Tensors, unit_rows

VOTE, NEARNESS = OPINION_SCORES = ("second_vote", "second_nearness")


def bank_cosines(head: Tensors, embeddings: Array) -> Array:
    """A column for each row of the bank."""
    cosines: Array = unit_rows(embeddings) @ head["rows"].T
    return cosines


def kernel(cosines: Array, width: Array) -> Array:
    """exp((cosine − 1) / h)"""
    weights: Array = np.exp((cosines - 1) / width)
    return weights


def opinion_scores(head: Tensors, cosines: Array, predicted: Array) -> Tensors:
    """The head's vote for the predicted class, and the cosine to that class's nearest row.

    `lift` makes up for what a class loses by being rare. One that is not `covered` has too few
    rows to say anything, and its scores are its `lift` alone.
    """
    weights, coefficients = kernel(cosines, head["width"]), head["coefficients"][predicted]
    vote = np.vecdot(weights, coefficients, dtype=np.float64)
    nearness = cosines.max(axis=1, where=head["labels"] == predicted[:, None], initial=-1)
    scores = np.array([vote, nearness]) * head["covered"][predicted] + head["lift"][predicted].T
    return dict(zip(OPINION_SCORES, scores, strict=True))
