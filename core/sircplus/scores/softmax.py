"""Softmax quantities in log space.

The largest probability rounds to 1 at a logit gap of 37, even in float64. Everything here is
written relative to the runner-up instead, so that it stays finite and ordered at any gap.
"""

from functools import cached_property

import numpy as np

from sircplus.arrays import Array


def logsumexp(values: Array) -> Array:
    """Row by row. SciPy's takes ten times as long on one row, and is slow to import."""
    largest = values.max(axis=1)
    total: Array = largest + np.log(np.exp(values - largest[:, None]).sum(axis=1))
    return total


def largest(values: Array, count: int) -> Array:
    """The `count` largest values of each row, in no order; all of them if there are fewer."""
    return np.partition(values, -count, axis=1)[:, -count:] if count < values.shape[1] else values


class Softmax:
    def __init__(self, logits: Array, temperature: float = 1.0) -> None:
        self.logits: Array = logits.astype(np.float64) / temperature
        self._top = (np.arange(len(logits)), self.logits.argmax(axis=1))
        self._gaps = self.logits - self.logits[self._top][:, None]
        others = self._gaps.copy()
        others[self._top] = -np.inf
        self._runner_up = others.max(axis=1)
        # The other classes' weights as multiples of the runner-up's; zero for the top class.
        self._weights = np.exp(others - self._runner_up[:, None])
        self._weight = self._weights.sum(axis=1)
        self._odds_against = np.exp(self._runner_up) * self._weight
        self._log_total = np.log1p(self._odds_against)

    @property
    def energy(self) -> Array:
        energy: Array = self.logits[self._top] + self._log_total
        return energy

    @cached_property
    def log_probabilities(self) -> Array:
        logs: Array = self._gaps - self._log_total[:, None]
        return logs

    @cached_property
    def probabilities(self) -> Array:
        probabilities: Array = np.exp(self.log_probabilities)
        return probabilities

    @property
    def log_doubt(self) -> Array:
        """log(1 − max p)"""
        doubt: Array = self._runner_up + np.log(self._weight) - self._log_total
        return doubt

    @property
    def log_complements(self) -> Array:
        """log(1 − p) for every class. Only the top class can exceed one half."""
        complements: Array = np.log1p(-np.minimum(self.probabilities, 0.5))
        complements[self._top] = self.log_doubt
        return complements

    @property
    def log_entropy(self) -> Array:
        """log(−Σ p log p)"""
        odds = np.maximum(self._odds_against, 1e-300)
        from_total = self._weight * np.log1p(odds) / odds
        from_gaps = -(self._weights * self._gaps).sum(axis=1) / (1 + odds)
        entropy: Array = self._runner_up + np.log(from_total + from_gaps)
        return entropy

    @property
    def log_impurity(self) -> Array:
        """log(1 − Σ p²)"""
        pairs = self._weight**2 - np.square(self._weights).sum(axis=1)
        scaled = 2 * self._weight + np.exp(self._runner_up) * pairs
        impurity: Array = self._runner_up + np.log(scaled) - 2 * self._log_total
        return impurity

    def log_generalized_entropy(self, gamma: float, top_m: int) -> Array:
        """log Σ (p(1 − p))^γ over the M likeliest classes, which have the largest terms."""
        terms = self.log_probabilities + self.log_complements
        return logsumexp(gamma * largest(terms, top_m))
