"""A bundle's stored members, fitted again on a changed table. Their graphs and banks stay."""

from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from sircplus.arrays import Statistics, Tensors, embed
from sircplus.backends.base import Backend, Outputs, Precision
from sircplus.bundle.manifest import OpinionFiles, Variant
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import StoredScores
from sircplus.errors import UsageError
from sircplus.members import Classifier
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.confidence.recipes import (
    KNOWN_SCORES,
    PAPER_SECONDARIES,
    base_recipe,
    recentred,
)
from sircplus_calibration.fitting.members.classifier import (
    FittedClassifier,
    kept_columns,
    kept_features,
)
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.members.kernel_head import Embedded, HeadMember
from sircplus_calibration.fitting.members.lineup import Lineup, Lineups, Opinion, guides
from sircplus_calibration.fitting.members.statistics import with_more_outliers
from sircplus_calibration.fitting.table import FEWEST_ROWS, OUTLIER, PROBE, Table, by_group
from sircplus_calibration.fitting.thresholds.exit import HELD_OUT_RANK, rank_column
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.probes import probe_pixels


def refit_lineups(source: Bundle, table: Table, extraction: Extraction) -> Lineups:
    """Each operating point's members, with scores for the new rows and a refitted recipe."""
    manifest = source.manifest

    @cache
    def classifier(index: int, precision: Precision) -> FittedClassifier:
        stage = manifest.stages[index]
        variant = stage.variants[precision]
        if precision != "fp32" and variant.graph == stage.variants["fp32"].graph:
            return classifier(index, "fp32")  # only its second opinion is faster
        content = source.read(variant.graph)
        probes = probe_pixels(manifest.preprocessing)
        graph = Graph(Network(stage.model, content), precision, content, probes)
        return _refit_classifier(source, variant, graph, table, extraction)

    @cache
    def opinion(precision: Precision) -> Opinion | None:
        record, variants = manifest.second_opinion, manifest.stages[-1].variants
        if not (record and (files := variants[precision].opinion)):
            return None
        if precision != "fp32" and files == variants["fp32"].opinion:
            return opinion("fp32")
        content, probes = source.read(files.graph), probe_pixels(*manifest.views)
        network = Network(record.model, content)
        graph = Graph(network, precision, content, probes, record.preprocessing)
        member, main = _refit_head(source, files, graph, table, extraction), classifier(-1, "fp32")
        if (count := guides(member, main)[0].sum()) < FEWEST_ROWS:
            raise UsageError(
                f"The second opinion cannot be fitted on {count} correctly classified image(s) of "
                "the classes that it knows. Give --val a few hundred."
            )
        return Opinion(member, record.weight, main)

    def lineup(precisions: tuple[Precision, ...]) -> Lineup:
        *first, last = precisions
        return Lineup(classifier(-1, last), opinion(last), *(classifier(0, p) for p in first))

    return {name: lineup(point.precisions) for name, point in manifest.operating_points.items()}


def base_columns(source: Bundle, variant: Variant, rows: Features, backend: Backend) -> ScoreTable:
    """The columns that a stored classifier gives these images under its `base_recipe`."""
    recipe = base_recipe(variant.recipe)
    names = [recipe.primary, *(PAPER_SECONDARIES if variant.statistics else ())]
    names += [name for each in recipe.secondaries or () for name in each.blend or [each.name]]
    member = Classifier(source.statistics(variant), recipe.parameters, backend)
    return kept_columns(recipe, member.scores(rows.outputs, names))


def _refit_classifier(
    source: Bundle, variant: Variant, graph: Graph, table: Table, extraction: Extraction
) -> FittedClassifier:
    outputs, stored = graph.run(table, extraction), source.scores(variant)
    roles = np.where(table.outliers, OUTLIER, table.roles)[table.new]
    new = by_group(
        roles, lambda at: base_columns(source, variant, outputs.rows(at), extraction.backend)
    )
    columns = table.merged(new, stored)
    recipe = recentred(base_recipe(variant.recipe), columns.rows(table.fitting))
    if HELD_OUT_RANK in stored.validation:  # it describes the head, which stays as it is
        ranks = stored.validation[HELD_OUT_RANK][~source.rows().held_out]
        columns[HELD_OUT_RANK] = rank_column(np.resize(ranks, (table.validation.sum(), 2)), table)
    fitted = FittedClassifier(graph, table, recipe, recipe.reapply(columns))
    if not variant.statistics:
        return fitted

    statistics = source.statistics(variant)
    groups = {name: statistics[name] for name in variant.statistics}
    if len(examples := outputs.features[table.outliers[table.new]]):
        with threadpool_limits(extraction.backend.threads, user_api="blas"):
            groups |= with_more_outliers(statistics, "known" in groups, examples)
    features = _merged_features(source, variant.features, table, outputs)
    fitted = replace(fitted, statistics=groups, features=features)
    return _with_outliers(fitted, extraction.backend) if "known" in groups else fitted


def _with_outliers(fitted: FittedClassifier, backend: Backend) -> FittedClassifier:
    """Score every row against the outliers, which takes only the direction of its features."""
    groups, directions = fitted.statistics, fitted.features["directions"].astype(np.float32)
    member = Classifier(Statistics(groups.__getitem__), fitted.recipe.parameters, backend)
    outputs = Outputs(directions[:, :1], directions)  # these scores read no logit
    scores = by_group(fitted.table.roles, lambda at: member.scores(outputs.rows(at), KNOWN_SCORES))
    columns = ScoreTable(fitted.columns | {name: scores[name] for name in KNOWN_SCORES})
    examples = embed(directions[fitted.table.outliers], groups["embedding"])
    places = (examples @ groups["known"]["embeddings"].T).argmax(axis=1)
    return replace(fitted, columns=columns).with_outliers(places)


def _refit_head(
    source: Bundle, files: OpinionFiles, graph: Graph, table: Table, extraction: Extraction
) -> HeadMember:
    outputs, head = graph.run(table, extraction), source.tensors(files.head)
    bank = Embedded(head["digests"], head["rows"], head["labels"])
    member = HeadMember.fit(graph, table, outputs, bank, len(head["covered"]), head["width"])
    kept = _merged_features(source, files.features, table, outputs)
    features = kept["directions"].astype(np.float32)
    features[table.roles == PROBE] = outputs.features[-len(graph.probes) :]  # as they are served
    return replace(member, embedded=Embedded(kept["digests"], features, table.labels))


def _merged_features(source: Bundle, name: str | None, table: Table, outputs: Features) -> Tensors:
    stored = StoredScores.unpack(source.tensors(name) if name else {})
    return table.merged(kept_features(outputs.features, outputs.digests), stored)
