"""Scores that read the logits v, or the probabilities p = softmax(v / T)."""

import numpy as np

from sircplus.arrays import Array
from sircplus.scores.batch import Batch, score
from sircplus.scores.softmax import largest, logsumexp


@score("logits", upper_bound=1, returns_log_gap=True)
def msp(batch: Batch) -> Array:
    """max p (Hendrycks and Gimpel)"""
    return batch.softmax.log_doubt


@score("logits", upper_bound=1, returns_log_gap=True)
def doctor(batch: Batch) -> Array:
    """Σ p² (Granese et al.), squared as in the SIRC authors' program"""
    return batch.softmax.log_impurity


@score("logits", upper_bound=0, returns_log_gap=True)
def entropy(batch: Batch) -> Array:
    """Σ p log p"""
    return batch.softmax.log_entropy


@score("logits", upper_bound=0, returns_log_gap=True)
def gen(batch: Batch) -> Array:
    """−Σ (p(1 − p))^γ over the top M classes (Liu, Lochman and Zach)"""
    return batch.softmax.log_generalized_entropy(batch.parameters.gamma, batch.parameters.top_m)


@score("logits")
def max_logit(batch: Batch) -> Array:
    """max v (Hendrycks et al.)"""
    top: Array = batch.logits.max(axis=1)
    return top


@score("logits")
def energy(batch: Batch) -> Array:
    """log Σ exp v (Liu et al.)"""
    return batch.softmax.energy


@score("logits")
def energy_top_m(batch: Batch) -> Array:
    """Energy of the M largest logits (Liu, Lochman and Zach)"""
    return logsumexp(largest(batch.softmax.logits, batch.parameters.top_m))


@score("logits", upper_bound=0)
def kl_matching(batch: Batch) -> Array:
    """−min KL(p ‖ p̄_c); p̄_c is the mean softmax of rows predicted as c (Hendrycks et al.)"""
    softmax = batch.plain_softmax
    log_templates = batch.statistics["templates"]["log_means"]
    closest = (softmax.probabilities @ log_templates.T).max(axis=1)
    score: Array = closest + np.exp(softmax.log_entropy)
    return score
