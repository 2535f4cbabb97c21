"""Published scores of the features z, which `evaluate` compares and `--score` can serve."""

import numpy as np

from sircplus.arrays import Array
from sircplus.scores.batch import Batch, score
from sircplus.scores.softmax import Softmax, logsumexp

REACT_QUANTILE = 0.99


@score("features")
def gradnorm(batch: Batch) -> Array:
    """‖p − 1/K‖₁ ‖z‖₁ (Huang, Geng and Li)"""
    probabilities = batch.softmax.probabilities
    spread = np.abs(probabilities - 1 / probabilities.shape[1]).sum(axis=1)
    norms: Array = spread * batch["l1_norm"]
    return norms


@score("features")
def vim(batch: Batch) -> Array:
    """energy − λr (Wang et al.)"""
    scale = batch.statistics["subspace"]["vim_scale"] / batch.parameters.temperature
    values: Array = batch["energy"] + scale * batch["residual"]
    return values


@score("features", upper_bound=0)
def mahalanobis(batch: Batch) -> Array:
    """−min (z − μ_c)ᵀ Σ⁺ (z − μ_c), with one covariance for all classes (Lee et al.)"""
    gaussians = batch.statistics["gaussians"]
    whitened = (batch.features - gaussians["centre"]) @ gaussians["whitening"].T
    means = gaussians["whitened_means"]
    # The expanded square finds the class; the distance itself is taken without its cancellation.
    nearest = (2 * whitened @ means.T - gaussians["squared_lengths"]).argmax(axis=1)
    distances: Array = np.square(whitened - means[nearest], dtype=np.float64).sum(axis=1)
    return -distances


@score("features")
def pnml(batch: Batch) -> Array:
    """The negated pNML regret (Bibas, Feder and Hassner)"""
    whitened = batch.directions @ batch.statistics["pnml"]["whitening"].T
    leverage = np.square(whitened, dtype=np.float64).sum(axis=1, keepdims=True)
    softmax = Softmax(batch.through_head(batch.directions))
    # q / (q + (1 − q)qᵍ) is the sigmoid of −(log(1 − q) + (g − 1) log q), and g − 1 = −1/(1 + h).
    exponent = softmax.log_complements - softmax.log_probabilities / (1 + leverage)
    regret: Array = logsumexp(-np.logaddexp(0, exponent)) / np.log(batch.logits.shape[1])
    return -regret


@score("features")
def react(batch: Batch) -> Array:
    """Energy after clipping z at the training activations' 0.99 quantile (Sun, Guo and Li)"""
    return _clipped(batch, batch.statistics["react"]["ceiling"]).energy


@score("features")
def react_local(batch: Batch) -> Array:
    """ReAct*: the quantile is of this input's own activations (Liu, Lochman and Zach)"""
    return _clipped(batch, _own_ceiling(batch)).energy


@score("features", upper_bound=0)
def gen_residual(batch: Batch) -> Array:
    """−G r (Liu, Lochman and Zach)"""
    product: Array = -batch["gen"] * batch["residual"]
    return product


@score("features", upper_bound=0, returns_log_gap=True)
def gen_react(batch: Batch) -> Array:
    """GEN on ReAct's logits"""
    softmax = _clipped(batch, batch.statistics["react"]["ceiling"])
    return softmax.log_generalized_entropy(batch.parameters.gamma, batch.parameters.top_m)


@score("features", upper_bound=0, returns_log_gap=True)
def gen_react_local(batch: Batch) -> Array:
    """GEN on ReAct*'s logits"""
    softmax = _clipped(batch, _own_ceiling(batch))
    return softmax.log_generalized_entropy(batch.parameters.gamma, batch.parameters.top_m)


def _own_ceiling(batch: Batch) -> Array:
    ceiling: Array = np.quantile(batch.features, REACT_QUANTILE, axis=1, keepdims=True)
    return ceiling


def _clipped(batch: Batch, ceiling: Array) -> Softmax:
    logits = batch.through_head(np.minimum(batch.features, ceiling))
    return Softmax(logits, batch.parameters.temperature)
