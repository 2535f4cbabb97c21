"""From one graph to everything that a bundle stores for it."""

from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Counts, Variant
from sircplus.bundle.stored_scores import ScoredVariant, StoredScores
from sircplus.errors import UsageError
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.known_outliers import left_out, point_out_ordinary, reach
from sircplus_calibration.fitting.recipe_choice import (
    RecipeChoice,
    choose_recipe,
    fit_recipe,
    needed_scores,
)
from sircplus_calibration.fitting.reference import Reference, fit_reference, score_unseen
from sircplus_calibration.fitting.score_names import PAPER_SECONDARIES
from sircplus_calibration.fitting.study import Extracted, Graph, Study, extract
from sircplus_calibration.fitting.tuning import Tuning

_ORDINARY_QUANTILE = 0.25


@dataclass(frozen=True)
class FittedVariant(ScoredVariant):
    """A variant with its files, and what later steps need to know of how it was fitted."""

    graph: Graph
    choice: RecipeChoice
    files: dict[str, bytes]
    counts: Counts
    other_digests: Array


def fit_variant(
    study: Study,
    graph: Graph,
    validation: Features,
    extraction: Extraction,
    choice: RecipeChoice | None = None,
) -> FittedVariant:
    """Extract, fit the statistics, score, and fit the recipe; choose one too, unless given."""
    backend, log = extraction.backend, extraction.log
    outputs = extract(study, graph, validation, extraction)
    reference = fit_reference(study, graph.network.head, outputs, backend)
    with log.step(f"{graph.title}: fitting"):
        tables = score_unseen(study, reference, outputs, needed_scores(study.options), backend)
        tuning = _unreserved(study, reference, tables)
        known = left_out(tables["known"], reference.groups["known"]) if outputs.known else None
        choice = choice or choose_recipe(study.options, tuning, known)
        recipe = fit_recipe(choice, tuning, known)

    for note in choice.notes:
        log.note(note if graph.role == "main" else f"Fast model: {note}")
    if known and outputs.known and (graph.role, graph.precision) == ("main", "fp32"):
        ordinary = reach(recipe, known, tuning.validation, tuning.correct, _ORDINARY_QUANTILE)
        paths = [study.inputs.outliers[at] for at in outputs.known.positions[ordinary]]
        point_out_ordinary(paths, log)
    return _stored(study, graph, outputs, reference, tables, choice, recipe)


def _unreserved(study: Study, reference: Reference, tables: dict[str, ScoreTable]) -> Tuning:
    validation, used = tables["validation"], ~study.split.reserved
    correct = study.split.rows.correct(validation["predicted"])[used]
    kinds = study.synthetic.kinds if study.synthetic else np.arange(0)
    return Tuning(validation.rows(used), correct, tables["synthetic"], kinds, reference.parameters)


def _stored(
    study: Study,
    graph: Graph,
    outputs: Extracted,
    reference: Reference,
    tables: dict[str, ScoreTable],
    choice: RecipeChoice,
    recipe: Recipe,
) -> FittedVariant:
    rows, groups, stem = study.split.rows, reference.groups, f"{graph.role}-{graph.precision}"
    scores = StoredScores(
        *(_columns(recipe, tables[name]) for name in ("validation", "synthetic", "probes"))
    )
    variant = Variant(
        graph=f"{stem}.onnx",
        statistics={group: f"{stem}.{group}.safetensors" for group in groups},
        scores=f"{stem}.scores.safetensors",
        recipe=recipe,
    )
    files = {variant.graph: graph.content, variant.scores: safetensors.numpy.save(scores.pack())}
    files |= {variant.statistics[g]: safetensors.numpy.save(t) for g, t in groups.items()}
    counts = Counts(
        validation=len(rows.labels),
        reserved=int(rows.reserved.sum()),
        training=outputs.training.count,
        bank=len(groups["bank"]["rows"]),
        outliers=len(outputs.known or ()),
    )
    return FittedVariant(
        graph.precision, variant, scores, graph, choice, files, counts, outputs.other_digests
    )


def _columns(recipe: Recipe, scores: ScoreTable) -> Tensors:
    """The paper's secondary scores are always kept: `evaluate` takes their μ and σ from here."""
    kept = {name: scores[name] for name in ("predicted", *PAPER_SECONDARIES)}
    columns = kept | recipe.apply(scores)
    if not np.isfinite(columns["confidence"]).all():
        raise UsageError(f"{recipe} is not finite for this model, whose outputs are too large.")
    return columns
