"""Where a value falls among the validation images."""

from collections.abc import Sequence

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import OperatingPoint
from sircplus.bundle.stored_scores import Rows
from sircplus.decision import decide
from sircplus.stage import LoadedStage


class Ranking:
    def __init__(self, values: Array) -> None:
        self._sorted = np.sort(values)

    def share_below(self, value: float) -> float:
        return int(self._sorted.searchsorted(value)) / max(1, len(self._sorted))


class Percentiles:
    """A stage's scores are ranked among the images that it answers, so no drift means uniform."""

    def __init__(self, stages: Sequence[LoadedStage], rows: Rows, point: OperatingPoint) -> None:
        columns = [stage.stored.validation for stage in stages]
        self.decisions = decisions = decide(columns, point.threshold, point.exit_confidence)
        self.correct_confidence = Ranking(decisions.confidence[rows.correct(decisions.predicted)])
        self.confidence = Ranking(decisions.confidence)
        self.scores = [
            {
                name: Ranking(columns[index][name][decisions.stage == index])
                for name in stage.variant.recipe.score_names
            }
            for index, stage in enumerate(stages)
        ]
