"""From a stage's scores to the answers that callers get."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Manifest, OperatingPoint
from sircplus.bundle.stored_scores import CalibrationRows
from sircplus.decision import Decisions, Rule
from sircplus.errors import NonFiniteError
from sircplus.prediction import ClassProbability, Prediction, Reason
from sircplus.reasons import disputed, explain, reasons, strangeness
from sircplus.stage import LoadedStage

TOP_K = 5

_Grounds = tuple[Reason | None, str | None]


class Ranking:
    """Where a value falls among the validation images."""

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


class Answerer:
    """Applies an operating point's rule, and says what stands behind each decision."""

    def __init__(
        self,
        manifest: Manifest,
        point: OperatingPoint,
        stages: Sequence[LoadedStage],
        rows: CalibrationRows,
    ) -> None:
        self._manifest = manifest
        self._point = point
        self._variants = manifest.variants(point)
        self.rule = Rule.of(point)
        self.percentiles = Percentiles(stages, rows, point)

    def answers(self, stage: int, columns: Tensors) -> list[Prediction | NonFiniteError]:
        """For images that this stage answers, from what `LoadedStage.score` gave for them."""
        decisions = self.rule.decide_at(stage, columns, last=stage == len(self._variants) - 1)
        names = list(self.percentiles.scores[stage])
        scores = zip(*(columns[name].tolist() for name in names), strict=True)
        with np.errstate(invalid="ignore"):  # a row that is not finite becomes an error
            chances = self._chance_right(stage, columns)
            likeliest = self._likeliest(columns["probabilities"], decisions.predicted)
            grounds = self._grounds(stage, columns, decisions, likeliest, chances)
        rows = zip(
            decisions.confidence.tolist(),
            decisions.threshold.tolist(),
            chances,
            grounds,
            (dict(zip(names, values, strict=True)) for values in scores),
            likeliest,
            strict=True,
        )
        return [self._answer(stage, *row) for row in rows]

    def _chance_right(self, stage: int, columns: Tensors) -> list[float | None]:
        if not self._point.chances:
            return [None] * len(columns["confidence"])
        penalty = self._variants[stage].recipe.unfamiliarity(columns)
        chance = self._point.chances[stage].of(columns["confidence"], columns["predicted"], penalty)
        return list(chance.tolist())

    def _grounds(
        self,
        stage: int,
        columns: Tensors,
        decisions: Decisions,
        likeliest: Sequence[Sequence[ClassProbability]],
        chances: Sequence[float | None],
    ) -> list[_Grounds]:
        grounds: list[_Grounds] = [(None, None)] * len(likeliest)
        rejected = np.flatnonzero(~decisions.accepted).tolist()
        if not rejected:
            return grounds
        recipe, usual = self._variants[stage].recipe, self._point.usual
        causes = reasons(decisions, recipe, usual, columns).tolist()
        strange = strangeness(recipe, columns)
        doubted = disputed(recipe, usual, columns)
        for row in rejected:
            sentence = explain(
                causes[row],
                likeliest[row],
                chances[row],
                less_familiar_than=self.percentiles.strangeness.share_below(strange[row]),
                disputed=bool(doubted[row]),
            )
            grounds[row] = causes[row], sentence
        return grounds

    def _answer(
        self,
        stage: int,
        confidence: float,
        threshold: float,
        chance_right: float | None,
        grounds: _Grounds,
        scores: dict[str, float],
        top_k: list[ClassProbability],
    ) -> Prediction | NonFiniteError:
        if math.isnan(confidence):
            return NonFiniteError("The network's output for this image is NaN or infinite.")
        rankings, (reason, explanation) = self.percentiles.scores[stage], grounds
        percentiles = {name: rankings[name].share_below(value) for name, value in scores.items()}
        return Prediction(
            decision="reject" if reason else "accept",
            reason=reason,
            explanation=explanation,
            prediction=top_k[0],
            chance_right=chance_right,
            confidence=confidence,
            threshold=threshold,
            percentile=self.percentiles.correct_confidence.share_below(confidence),
            scores=scores,
            percentiles={"confidence": self.percentiles.confidence.share_below(confidence)}
            | percentiles,
            top_k=top_k,
            stage=stage,
            bundle_id=self._manifest.id,
        )

    def _likeliest(self, probabilities: Array, predicted: Array) -> list[list[ClassProbability]]:
        """The prediction and then the runners-up. Repeated argmax is quicker than a sort."""
        left, rows, labels = probabilities.copy(), np.arange(len(predicted)), self._manifest.classes
        order = np.empty((len(rows), min(TOP_K, len(labels))), int)
        order[:, 0], left[rows, predicted] = predicted, -1
        for column in order.T[1:]:
            left[rows, left.argmax(axis=1, out=column)] = -1
        values = probabilities[rows[:, None], order]
        return [
            [
                ClassProbability(label=labels[index], class_index=index, probability=probability)
                for index, probability in zip(*row, strict=True)
            ]
            for row in zip(order.tolist(), values.tolist(), strict=True)
        ]
