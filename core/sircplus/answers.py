"""From a stage's scores to the answers that callers get."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Manifest, OperatingPoint
from sircplus.bundle.stored_scores import CalibrationRows
from sircplus.decision import Rule
from sircplus.errors import NonFiniteError
from sircplus.percentiles import Percentiles
from sircplus.prediction import ClassProbability, Prediction, Reason
from sircplus.reasons import reasons
from sircplus.stage import LoadedStage

TOP_K = 5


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
        columns = columns | {"predicted": columns["probabilities"].argmax(axis=1)}
        decisions = self.rule.decide_at(stage, columns, last=stage == len(self._variants) - 1)
        names = list(self.percentiles.scores[stage])
        scores = zip(*(columns[name].tolist() for name in names), strict=True)
        rows = zip(
            decisions.confidence.tolist(),
            decisions.threshold.tolist(),
            reasons(decisions, self._variants[stage], self._point.usual, columns).tolist(),
            (dict(zip(names, values, strict=True)) for values in scores),
            self._likeliest(columns["probabilities"]),
            strict=True,
        )
        return [self._answer(stage, *row) for row in rows]

    def _answer(
        self,
        stage: int,
        confidence: float,
        threshold: float,
        reason: Reason | Literal[""],
        scores: dict[str, float],
        top_k: list[ClassProbability],
    ) -> Prediction | NonFiniteError:
        if math.isnan(confidence):
            return NonFiniteError("The network's output for this image is NaN or infinite.")
        rankings = self.percentiles.scores[stage]
        percentiles = {name: rankings[name].share_below(value) for name, value in scores.items()}
        return Prediction(
            decision="reject" if reason else "accept",
            reason=reason or None,
            prediction=top_k[0],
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

    def _likeliest(self, probabilities: Array) -> list[list[ClassProbability]]:
        """By repeated argmax, which is quicker than a sort and gives a tie to the first class."""
        left, rows, labels = (
            probabilities.copy(),
            np.arange(len(probabilities)),
            self._manifest.classes,
        )
        order = np.empty((len(rows), min(TOP_K, len(labels))), int)
        for column in order.T:
            left[rows, left.argmax(axis=1, out=column)] = -1
        values = probabilities[rows[:, None], order]
        return [
            [
                ClassProbability(label=labels[index], class_index=index, probability=probability)
                for index, probability in zip(*row, strict=True)
            ]
            for row in zip(order.tolist(), values.tolist(), strict=True)
        ]
