"""A fitted second opinion, and what it makes of a variant's recipe and stored scores."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import safetensors.numpy

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Precision
from sircplus.bundle.manifest import OpinionFiles, SecondOpinion
from sircplus.bundle.stored_scores import CalibrationRows, StoredScores
from sircplus.scores.opinion_scores import OPINION_SCORES
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.fitting.kept_features import features_file, kept
from sircplus_calibration.fitting.known_outliers import KNOWN_SCORES
from sircplus_calibration.fitting.opinion_head import Embedded, OpinionHead
from sircplus_calibration.fitting.opinion_weight import informed, opinion_secondaries

_FAR_ABOVE = 40  # where softplus is its argument, in float64


@dataclass(frozen=True)
class Encoded:
    """An encoder in one precision, its head, and its view of each part of `StoredScores`."""

    precision: Precision
    graph: bytes
    milliseconds: float
    head: OpinionHead
    sets: dict[str, Embedded]

    def table(self, part: str, recipe: Recipe, scores: StoredScores) -> ScoreTable:
        """That part's columns with the opinion's scores, under the recipe without its penalties."""
        columns = getattr(scores, part)
        opinion = self.head.scores(self.sets[part], columns["predicted"])
        return ScoreTable(base_recipe(recipe).reapply(columns) | opinion)

    def guides(self, validation: Tensors, rows: CalibrationRows) -> tuple[Array, Array]:
        """The right and the wrong rows that may shape it: unreserved, and of a class it covers."""
        predicted = validation["predicted"]
        used, correct = ~rows.reserved & self.head.covered[predicted], rows.correct(predicted)
        return used & correct, used & ~correct


@dataclass(frozen=True)
class Opinion:
    """`probes` are the pixels on which a service checks the encoder."""

    record: SecondOpinion
    encoded: Encoded
    probes: Array

    @classmethod
    def fit(cls, record: SecondOpinion, encoded: Encoded, right: ScoreTable, probes: Array) -> Self:
        """A class that the head does not cover gets the fixed penalty by which the threshold moves.

        Its answers are then decided as they would be without a second opinion.
        """
        added = opinion_secondaries(right, record.weight)
        before, after = np.quantile([right["confidence"], informed(right, added)], 0.05, axis=1).T
        share = np.clip((before - after) / len(added), 1e-9, None)
        exponent = share if share > _FAR_ABOVE else np.log(np.expm1(share))
        lift = {each.name: each.a - exponent / each.b for each in added}
        neutral = np.array([lift.get(name, 0) for name in OPINION_SCORES])
        head = encoded.head.lifted(~encoded.head.covered, neutral)
        return cls(record, replace(encoded, head=head), probes)

    @property
    def names(self) -> OpinionFiles:
        """Of its files in a bundle."""
        stem, features = self._stem, next(iter(self._features), None)
        return OpinionFiles(
            graph=f"{stem}.onnx", head=f"{stem}.head.safetensors", features=features
        )

    @property
    def files(self) -> dict[str, bytes]:
        """By those names."""
        head = safetensors.numpy.save(self.encoded.head.tensors)
        return {self.names.graph: self.encoded.graph, self.names.head: head} | self._features

    @property
    def _stem(self) -> str:
        return f"opinion-{self.encoded.precision}"

    @cached_property
    def _features(self) -> dict[str, bytes]:
        sets = self.encoded.sets
        return features_file(self._stem, {n: kept(s.rows, s.digests) for n, s in sets.items()})

    def inform(
        self, recipe: Recipe, scores: StoredScores, rows: CalibrationRows
    ) -> tuple[Recipe, StoredScores]:
        """With this opinion, in place of any earlier one and of the scores from --outliers."""
        plain, parts = (
            base_recipe(recipe),
            (part for part, columns in vars(scores).items() if columns),
        )
        tables = {part: self.encoded.table(part, recipe, scores) for part in parts}
        right, _ = self.encoded.guides(tables["validation"], rows)
        added = opinion_secondaries(tables["validation"].rows(right), self.record.weight)
        recipe = plain.model_copy(update={"secondaries": (*(plain.secondaries or ()), *added)})
        return recipe, replace(scores, **{part: recipe.reapply(t) for part, t in tables.items()})


def base_recipe(recipe: Recipe) -> Recipe:
    """Without an opinion, and without --outliers, of which the head makes better use."""
    return recipe.without((*KNOWN_SCORES, *OPINION_SCORES))
