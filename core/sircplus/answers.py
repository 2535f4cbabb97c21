"""From a stage's scores to the answers that callers get."""

import math
from collections.abc import Sequence

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Manifest, OperatingPoint
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant
from sircplus.chance_fit import fit_chances
from sircplus.decision import Decisions, Rule
from sircplus.errors import NonFiniteError
from sircplus.explanations import explain
from sircplus.percentiles import Percentiles
from sircplus.prediction import ClassProbability, Prediction, Reason
from sircplus.reasons import disputed, reasons, strangeness, unfamiliarity
from sircplus.stage import LoadedStage

TOP_K = 5

_Grounds = tuple[Reason | None, str | None]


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
        scored = [
            ScoredVariant(precision, stage.variant, stage.stored)
            for precision, stage in zip(point.precisions, stages, strict=True)
        ]
        self.chances = point.chances or fit_chances(scored, rows, point.exit_confidence)

    def answers(self, stage: int, columns: Tensors) -> list[Prediction | NonFiniteError]:
        """For images that this stage answers, from what `LoadedStage.score` gave for them."""
        columns = columns | {"predicted": columns["probabilities"].argmax(axis=1)}
        decisions = self.rule.decide_at(stage, columns, last=stage == len(self._variants) - 1)
        names = list(self.percentiles.scores[stage])
        scores = zip(*(columns[name].tolist() for name in names), strict=True)
        with np.errstate(invalid="ignore"):  # a row that is not finite becomes an error
            chances = self._chance_right(stage, columns)
            likeliest = self._likeliest(columns["probabilities"])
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
        if not self.chances:
            return [None] * len(columns["confidence"])
        penalty = unfamiliarity(self._variants[stage].recipe, columns)
        chance = self.chances[stage].of(columns["confidence"], columns["predicted"], penalty)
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
        variant, usual = self._variants[stage], self._point.usual
        causes = reasons(decisions, variant, usual, columns).tolist()
        strange = strangeness(variant.recipe, columns)
        doubted = disputed(variant.recipe, usual, columns)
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
