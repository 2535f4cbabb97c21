"""Where a value falls among the validation images."""

from bisect import bisect_left
from collections.abc import Sequence

from sircplus.arrays import Array
from sircplus.bundle.manifest import OperatingPoint
from sircplus.bundle.stored_scores import CalibrationRows
from sircplus.decision import Rule
from sircplus.reasons import strangeness
from sircplus.stage import LoadedStage


class Ranking:
    def __init__(self, values: Array) -> None:
        self._sorted = sorted(values.tolist())  # a list is quicker to search for one value

    def share_below(self, value: float) -> float:
        return bisect_left(self._sorted, value) / max(1, len(self._sorted))


class Percentiles:
    """A stage's scores are ranked among the images that it answers, so no drift means uniform."""

    def __init__(
        self, stages: Sequence[LoadedStage], rows: CalibrationRows, point: OperatingPoint
    ) -> None:
        columns = [stage.stored.validation for stage in stages]
        self.decisions = decisions = Rule.of(point).decide(columns)
        self.correct_confidence = Ranking(decisions.confidence[rows.correct(decisions.predicted)])
        self.confidence = Ranking(decisions.confidence)
        self.strangeness = Ranking(strangeness(stages[-1].variant.recipe, columns[-1]))
        self.scores = [
            {
                name: Ranking(columns[index][name][decisions.stage == index])
                for name in stage.variant.recipe.score_names
            }
            for index, stage in enumerate(stages)
        ]
