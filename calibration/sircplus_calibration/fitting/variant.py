"""From one graph to everything that a bundle stores for it."""

from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Counts, Variant
from sircplus.bundle.stored_scores import ScoredVariant, StoredScores
from sircplus.errors import UsageError
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.agreement import Leaders
from sircplus_calibration.fitting.kept_features import features_file, kept
from sircplus_calibration.fitting.known_outliers import (
    left_out,
    point_out_ordinary,
    reach,
    with_known_scores,
)
from sircplus_calibration.fitting.opinion import Opinion
from sircplus_calibration.fitting.recipe_choice import fit_recipe, needed_scores
from sircplus_calibration.fitting.reference import Reference, fit_reference, score_unseen
from sircplus_calibration.fitting.score_names import PAPER_SECONDARIES
from sircplus_calibration.fitting.study import Extracted, Graph, Study, extract
from sircplus_calibration.fitting.training import Training
from sircplus_calibration.run_log import RunLog

_ORDINARY_QUANTILE = 0.25


@dataclass(frozen=True)
class FittedVariant(ScoredVariant):
    """A variant with its files, and what later steps need to know of how it was fitted."""

    graph: Graph
    files: dict[str, bytes]
    counts: Counts
    other_digests: Array
    leaders: Leaders
    outlier_positions: Array
    opinion: Opinion | None = None


def fit_variant(
    study: Study,
    graph: Graph,
    validation: Features,
    extraction: Extraction,
    training: Training | None = None,
) -> FittedVariant:
    """Extract, fit the statistics, score, and fit the recipe."""
    backend, log = extraction.backend, extraction.log
    outputs = extract(study, graph, validation, extraction, training)
    reference = fit_reference(study, graph.network.head, outputs, backend)
    with log.step(f"{graph.title}: fitting"):
        tables = score_unseen(study, reference, outputs, needed_scores(study.options), backend)
        unreserved = tables["validation"].rows(~study.split.reserved)
        recipe = base = fit_recipe(study.options, unreserved, reference.parameters)

    if outputs.known:
        recipe = with_known_scores(base, unreserved, len(outputs.known))
        tables["known"] = examples = left_out(tables["known"], reference.groups["known"])
        if (graph.role, graph.precision) == ("main", "fp32"):
            _report_examples(study, outputs.known, examples, unreserved, (base, recipe), log)
    fitted = _stored(study, graph, outputs, reference, tables, recipe)
    return informed(fitted, study.opinion, study) if study.opinion else fitted


def informed(fitted: FittedVariant, opinion: Opinion, study: Study) -> FittedVariant:
    """The variant with that second opinion in its confidence."""
    recipe, scores = opinion.inform(fitted.variant.recipe, fitted.scores, study.split.rows)
    name = f"{fitted.graph.role}-{fitted.precision}.scores.safetensors"
    changes = {"recipe": recipe, "scores": name, "opinion": opinion.names}
    files = {key: content for key, content in fitted.files.items() if key != fitted.variant.scores}
    files[name] = safetensors.numpy.save(scores.pack())
    variant = fitted.variant.model_copy(update=changes)
    return replace(fitted, variant=variant, scores=scores, files=files, opinion=opinion)


def _report_examples(
    study: Study,
    known: Features,
    examples: ScoreTable,
    unreserved: ScoreTable,
    recipes: tuple[Recipe, Recipe],
    log: RunLog,
) -> None:
    """What --outliers bought, from the recipes without and with them, and which look misfiled."""
    labels = study.split.labels[~study.split.reserved]
    correct = (unreserved["predicted"] == labels) | (not study.split.rows.labelled)
    before, after = (reach(r, examples, unreserved, correct, 0.05).mean() for r in recipes)
    log.note(
        f"Each left out, {after:.0%} of --outliers pass the model's own scores at 95% recall, "
        f"against {before:.0%} without them."
    )
    ordinary = reach(recipes[1], examples, unreserved, correct, _ORDINARY_QUANTILE)
    point_out_ordinary([study.inputs.outliers[at] for at in known.positions[ordinary]], log)


def _stored(
    study: Study,
    graph: Graph,
    outputs: Extracted,
    reference: Reference,
    tables: dict[str, ScoreTable],
    recipe: Recipe,
) -> FittedVariant:
    rows, groups, stem = study.split.rows, reference.groups, f"{graph.role}-{graph.precision}"
    outliers = "known" if outputs.known and not study.synthetic else "synthetic"
    sets = ("validation", outliers, "probes", *(["known"] if outputs.known else []))
    scores = StoredScores(*(stored_columns(recipe, tables[name]) for name in sets))
    parts = {
        "validation": outputs.validation,
        "outliers": outputs.synthetic,
        "unknown": outputs.known,
    }
    features = features_file(stem, {n: kept(p.features, p.digests) for n, p in parts.items() if p})
    variant = Variant(
        graph=f"{stem}.onnx",
        statistics={group: f"{stem}.{group}.safetensors" for group in groups},
        scores=f"{stem}.scores.safetensors",
        features=next(iter(features), None),
        recipe=recipe,
    )
    files = {variant.graph: graph.content, variant.scores: safetensors.numpy.save(scores.pack())}
    files |= features
    files |= {variant.statistics[g]: safetensors.numpy.save(t) for g, t in groups.items()}
    counts = Counts(
        validation=len(rows.labels),
        reserved=int(rows.reserved.sum()),
        training=outputs.training.count,
        bank=len(groups["bank"]["rows"]),
        outliers=len(outputs.known or ()),
    )
    return FittedVariant(
        graph.precision,
        variant,
        scores,
        graph,
        files,
        counts,
        outputs.other_digests,
        outputs.leaders,
        outputs.known.positions if outputs.known else np.arange(0),
    )


def stored_columns(recipe: Recipe, scores: ScoreTable) -> Tensors:
    """The paper's secondary scores are always kept: `evaluate` takes their μ and σ from here."""
    columns = {name: scores[name] for name in ("predicted", *PAPER_SECONDARIES) if name in scores}
    columns |= recipe.apply(scores)
    if not np.isfinite(columns["confidence"]).all():
        raise UsageError(f"{recipe} is not finite for this model, whose outputs are too large.")
    return columns
