"""The members that serve together in one precision, and the scores that they give together."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from sircplus.arrays import Array
from sircplus.backends.base import Precision
from sircplus.bundle.stored_scores import ScoredVariant
from sircplus.members import combine
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.fitting.confidence.recipes import base_recipe
from sircplus_calibration.fitting.confidence.weighing import neutral_lift, opinion_secondaries
from sircplus_calibration.fitting.members.classifier import FittedClassifier
from sircplus_calibration.fitting.members.kernel_head import HeadMember
from sircplus_calibration.fitting.table import by_group


def with_head_scores(member: HeadMember, classifier: FittedClassifier) -> ScoreTable:
    """A classifier's columns beside the head's scores, with no penalty for those yet.

    Nor is there one for --outliers, of which the head makes better use.
    """
    rows, predicted = member.embedded.rows, classifier.columns["predicted"]
    opinion = by_group(
        classifier.table.roles, lambda at: member.head.opinion(rows(at), predicted[at])
    )
    return combine(base_recipe(classifier.recipe), classifier.columns, opinion)


def guides(member: HeadMember, classifier: FittedClassifier) -> tuple[Array, Array]:
    """The right and the wrong fitting rows whose predicted class the head covers."""
    table, predicted = classifier.table, classifier.columns["predicted"]
    used, correct = table.fitting & member.head.covered[predicted], table.correct(predicted)
    return used & correct, used & ~correct


class Opinion:
    """A head whose scores count in every stage's confidence, at that weight."""

    def __init__(self, member: HeadMember, weight: float, main: FittedClassifier) -> None:
        self.member, self.weight = member, weight
        right = with_head_scores(member, main).rows(guides(member, main)[0])
        member.head.tensors["lift"][~member.head.covered] = neutral_lift(right, weight)
        self.inform = cache(self._inform)  # each choice of a precision or a cascade asks again

    def _inform(self, classifier: FittedClassifier) -> tuple[Recipe, ScoreTable]:
        columns = with_head_scores(self.member, classifier)
        right = columns.rows(guides(self.member, classifier)[0])
        recipe = base_recipe(classifier.recipe).adding(opinion_secondaries(right, self.weight))
        return recipe, recipe.reapply(columns)


@dataclass(frozen=True)
class Lineup:
    """The main classifier, any fast one in front of it, and any second opinion on both."""

    main: FittedClassifier
    opinion: Opinion | None = None
    fast: FittedClassifier | None = None

    @property
    def stages(self) -> list[FittedClassifier]:
        return [self.fast, self.main] if self.fast else [self.main]

    def behind(self, fast: FittedClassifier) -> Self:
        """As a cascade, with that first stage."""
        return replace(self, fast=fast)

    def scored(self) -> list[ScoredVariant]:
        """Each stage's recipe and scores, as the bundle stores them."""
        return list(map(self._scored, self.stages))

    def _scored(self, stage: FittedClassifier) -> ScoredVariant:
        precision, recipe, columns = stage.graph.precision, stage.recipe, stage.columns
        if self.opinion:
            recipe, columns = self.opinion.inform(stage)
            if precision == "fp32":  # a variant is named after its fastest graph
                precision = self.opinion.member.graph.precision
        scores = stage.table.by_role(columns)
        outliers = scores.outliers or scores.unknown or columns.rows(slice(0))
        return ScoredVariant(precision, recipe, replace(scores, outliers=outliers))


Lineups = dict[Precision, Lineup]
