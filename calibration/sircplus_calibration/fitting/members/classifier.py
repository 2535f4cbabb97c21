"""Fitting a classifier on the table: its statistics, its scores for every row, and its recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sircplus.arrays import Array, Tensors, unit_rows
from sircplus.errors import UsageError
from sircplus.members import Classifier
from sircplus.scores import Parameters
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.confidence.recipes import (
    KNOWN_SCORES,
    PAPER_SECONDARIES,
    fit_recipe,
    needed_scores,
    outlier_secondaries,
)
from sircplus_calibration.fitting.context import Context
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.members.statistics import StatisticsFit, neighbours_for
from sircplus_calibration.fitting.members.training import (
    TopClasses,
    Training,
    TrainingSums,
    read_training,
)
from sircplus_calibration.fitting.table import NO_ROW, Table, by_group

_FOLDS, _NO_FOLD = 5, -1


@dataclass(frozen=True, eq=False)
class FittedClassifier:
    """`columns` and `features` have a row for each of the table's, without any second opinion.

    An automatic first stage has neither statistics nor features: what it learned is in its graph.
    `top` has a new calibration's answers for the validation images and then the training images.
    """

    graph: Graph
    table: Table
    recipe: Recipe
    columns: ScoreTable
    statistics: Mapping[str, Tensors] = field(default_factory=dict)
    features: Tensors = field(default_factory=dict)
    top: list[TopClasses] = field(default_factory=list)

    def with_outliers(self, places: Array) -> Self:
        """Add the scores against --outliers to the recipe, with leave-one-out for the outliers.

        `places` says which of the statistics' examples each outlier row is.
        """
        known, columns = self.statistics["known"], ScoreTable(self.columns)
        similarities = known["embeddings"] @ known["embeddings"].T
        np.fill_diagonal(similarities, -1)
        left_out = -similarities.max(axis=1), known["left_out"]
        for name, values in zip(KNOWN_SCORES, left_out, strict=True):
            columns[name] = columns[name].copy()
            columns[name][self.table.outliers] = values[places]
        recipe = self.recipe
        if recipe.secondaries is not None:  # a single score has no room for more
            fitting = columns.rows(self.table.fitting)
            recipe = recipe.adding(outlier_secondaries(fitting, len(similarities)))
        return replace(self, recipe=recipe, columns=recipe.reapply(columns))


def fit_classifier(
    context: Context, graph: Graph, outputs: Features, training: Training | None = None
) -> FittedClassifier:
    """Fit a graph, given its outputs for the table. Without `training`, it reads --train too."""
    table, options = context.table, context.options
    training = training or read_training(
        graph, context.inputs.train, options.bank_size, context.extraction
    )
    with context.log.step(f"{graph.title}: fitting"):
        groups, parameters, scores = cross_fit(context, graph.network.head, outputs, training.sums)
        recipe = fit_recipe(options, scores.rows(table.fitting), parameters)
    top = [TopClasses.of(outputs).rows(table.validation), *training.top]
    columns = kept_columns(recipe, scores)
    features = kept_features(outputs.features, outputs.digests)
    fitted = FittedClassifier(graph, table, recipe, columns, groups, features, top)
    return fitted.with_outliers(np.arange(table.outliers.sum())) if "known" in groups else fitted


def cross_fit(
    context: Context, head: Tensors, outputs: Features, training: TrainingSums
) -> tuple[dict[str, Tensors], Parameters, ScoreTable]:
    """Fit the statistics and the scores' settings, and score each row as an unseen image.

    Without training images, the fitting rows stand in for them. A row that is scored against a bank
    that holds it looks too familiar, and the service would then reject far more than promised. So
    each is scored against statistics without its fold, and so are synthetic outliers made from it.
    """
    table, options, backend = context.table, context.options, context.extraction.backend
    class_count, length = head["weight"].shape
    folds = np.full(len(table), _NO_FOLD)
    if not training.count:
        folds[table.fitting] = np.arange(table.fitting.sum()) % _FOLDS

    def without(fold: int) -> StatisticsFit:
        sums, used = training, (folds != _NO_FOLD) & (folds != fold)
        if used.any():
            rows, sums = outputs.rows(used), TrainingSums(class_count, length, options.bank_size)
            sums.add(rows.digests, rows.logits, rows.features, table.labels[used])
        return StatisticsFit(sums.finish(), head, outputs.features[table.outliers])

    whole = without(_NO_FOLD)
    groups = whole.fit_all(backend.threads)
    scaled = Parameters(neighbours=neighbours_for(len(groups["bank"]["rows"]), class_count))
    parameters = scaled.model_copy(update=options.score_overrides)

    scored_in = np.where(table.parents == NO_ROW, folds, folds[table.parents])

    def score_fold(rows: Array) -> Tensors:
        fold, own, names = scored_in[rows][0], outputs.outputs.rows(rows), needed_scores(options)
        statistics = (whole if fold == _NO_FOLD else without(fold)).statistics
        member = Classifier(statistics, parameters, backend)
        return by_group(table.roles[rows], lambda role: member.scores(own.rows(role), names))

    return groups, parameters, by_group(scored_in, score_fold)


def kept_columns(recipe: Recipe, scores: ScoreTable) -> ScoreTable:
    """The recipe's columns, and the paper's secondary scores, whose μ and σ `evaluate` needs."""
    names = ("predicted", *PAPER_SECONDARIES, *KNOWN_SCORES)
    columns = {name: scores[name] for name in names if name in scores} | recipe.apply(scores)
    if not np.isfinite(columns["confidence"]).all():
        raise UsageError(f"{recipe} is not finite for this model, whose outputs are too large.")
    return ScoreTable(columns)


def kept_features(features: Array, digests: Array) -> Tensors:
    """What a bundle keeps of each row's features, to score it against later outliers."""
    return {"directions": unit_rows(features).astype(np.float16), "digests": digests}
