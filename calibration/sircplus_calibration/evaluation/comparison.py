"""Every registered score and every SIRC pairing of the paper, for one network's outputs."""

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Backend, Outputs
from sircplus.errors import BundleError
from sircplus.members import Classifier
from sircplus.scores import SCORES, Parameters
from sircplus.scores.recipe import ScoreTable
from sircplus.statistics import Statistics
from sircplus_calibration.fitting.confidence.recipes import fit_combination
from sircplus_calibration.fitting.confidence.score_names import (
    KNOWN_SCORES,
    PAPER_COMBINATIONS,
    PAPER_SECONDARIES,
)


class Comparison:
    """Computes the scores that `evaluate` compares with the served one.

    `validation` holds the paper's secondary scores, computed with the `fitted` parameters.
    """

    def __init__(
        self,
        statistics: Statistics,
        validation: Tensors,
        fitted: Parameters,
        parameters: Parameters,
        backend: Backend,
    ) -> None:
        self.skipped: dict[str, str] = {}
        self._scorer = Classifier(statistics, parameters, backend)
        # μ and σ hold only for the k that they were fitted with, so the pairings keep that k.
        same_k = parameters.neighbours == fitted.neighbours
        self._fitted_scorer = None if same_k else Classifier(statistics, fitted, backend)
        self._recipes = {
            name: fit_combination(combination, validation, parameters)
            for name, combination in PAPER_COMBINATIONS.items()
        }
        self._names: list[str] = []

    def confidences(self, outputs: Outputs) -> Tensors:
        """Return values that rank the images as each score does. Limit BLAS to one thread."""
        self._names = self._names or [name for name in SCORES if self._available(name, outputs)]
        table = self._scorer.scores(outputs, self._names)
        singles = {name: unsaturated(table, name) for name in self._names}
        if self._fitted_scorer:
            table.update(self._fitted_scorer.scores(outputs, PAPER_SECONDARIES))
        pairings = {name: recipe.apply(table) for name, recipe in self._recipes.items()}
        return {name: columns["confidence"] for name, columns in pairings.items()} | singles

    def _available(self, name: str, outputs: Outputs) -> bool:
        try:
            self._scorer.scores(outputs.rows(slice(1)), [name])
        except BundleError:
            if name in KNOWN_SCORES:
                self.skipped[name] = "It needs a calibration with --outliers."
            elif SCORES[name].offered:
                self.skipped[name] = "Calibration did not fit it for this bundle."
            return False
        return True


def unsaturated(table: ScoreTable, name: str) -> Array:
    """Return a score's ranking values: its log gap if it can round to its bound and tie."""
    return np.negative(table.log_gap(name)) if SCORES[name].returns_log_gap else table[name]
