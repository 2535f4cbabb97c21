"""Every registered score and every SIRC pairing of the paper, which `evaluate` compares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sircplus.arrays import Array, Statistics, Tensors
from sircplus.backends.base import Backend, Outputs
from sircplus.classifier import SelectiveClassifier
from sircplus.errors import BundleError
from sircplus.members import Classifier
from sircplus.parallel import batched
from sircplus.scores import SCORES, Parameters
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.evaluation.image_sets import ImageSet
from sircplus_calibration.evaluation.measuring import Measured, measure
from sircplus_calibration.evaluation.metrics import Sweep
from sircplus_calibration.evaluation.results import SERVED
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.confidence.recipes import (
    KNOWN_SCORES,
    PAPER_COMBINATIONS,
    PAPER_SECONDARIES,
    fit_combination,
)

_OTHER = "other/"


@dataclass(frozen=True)
class Compared(Measured):
    """With a sweep for each score, the served confidence first, and why any score was skipped."""

    parameters: Parameters
    sweeps: dict[str, Sweep]
    skipped: dict[str, str]


def measure_every_score(
    classifier: SelectiveClassifier,
    sets: Sequence[ImageSet],
    extraction: Extraction,
    overrides: dict[str, float],
    odin: Callable[[Array], Array] | None,
) -> Compared:
    """Measure the bundle, and beside it every score of its main model, under these parameters."""
    main, backend = classifier.stages[-1], classifier.backend
    recipe, fitting = main.variant.recipe, ~classifier.rows.held_out
    parameters = recipe.parameters.model_copy(update=overrides)
    validation = ScoreTable(main.stored.validation).rows(fitting)
    comparison = Comparison(main.statistics, validation, recipe.parameters, parameters, backend)

    def more(outputs: Outputs) -> Tensors:
        columns = {_OTHER + name: v for name, v in comparison.confidences(outputs).items()}
        if not recipe.secondaries:  # the report's plane needs a second axis
            table = main.member.scores(outputs, [recipe.primary, "knn"])
            columns["knn"] = table["knn"]
            if classifier.point.exit_confidence is None:  # and a single score may saturate
                columns[_OTHER + SERVED] = _unsaturated(table, recipe.primary)
        return columns

    measured = measure(classifier, sets, extraction, more)
    outcomes, columns = measured.outcomes, measured.columns
    if odin:
        rows, parts = range(len(outcomes.sets)), []
        with extraction.log.step("ODIN", len(rows)) as advance:
            for batch in batched(rows, backend.batch_size):
                parts.append(odin(np.stack(list(map(measured.pixels, batch)))))
                advance(len(batch))
        columns[_OTHER + "odin"] = np.concatenate(parts)
    sweeps = {SERVED: outcomes.served_sweep()}
    for key in [key for key in columns if key.startswith(_OTHER)]:
        name, values = key.removeprefix(_OTHER), columns.pop(key)
        if np.isnan(values).any():
            comparison.skipped[name] = "It is NaN for some images."
        else:
            sweeps[name] = outcomes.last_stage_sweep(values)
    return Compared(classifier, sets, outcomes, parameters, sweeps, comparison.skipped)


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
        singles = {name: _unsaturated(table, name) for name in self._names}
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


def _unsaturated(table: ScoreTable, name: str) -> Array:
    """Return a score's ranking values: its log gap if it can round to its bound and tie."""
    return np.negative(table.log_gap(name)) if SCORES[name].returns_log_gap else table[name]
