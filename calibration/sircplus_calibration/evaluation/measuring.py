"""One pass of each stage's network over the sets, keeping a few numbers for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Outputs
from sircplus.classifier import SelectiveClassifier
from sircplus.errors import NonFiniteError
from sircplus.members import in_batches
from sircplus.parallel import batched
from sircplus.scores import Parameters
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus.stage import LoadedOpinion, LoadedStage
from sircplus_calibration.evaluation.comparison import Comparison, unsaturated
from sircplus_calibration.evaluation.image_sets import ImageSet
from sircplus_calibration.evaluation.metrics import Sweep
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.evaluation.results import SERVED
from sircplus_calibration.execution.extraction import Extraction, Features

_OTHER = "other/"


@dataclass(frozen=True)
class Measured:
    """A row for each readable image. `sweeps` starts with the served confidence."""

    outcomes: Outcomes
    positions: Array
    digests: Array
    sweeps: dict[str, Sweep]
    skipped: dict[str, str]


class Measurer:
    """Without `parameters`, it measures the served confidence alone."""

    def __init__(
        self,
        classifier: SelectiveClassifier,
        extraction: Extraction,
        parameters: Parameters | None = None,
        odin: Callable[[Array], Array] | None = None,
    ) -> None:
        self._classifier, self._extraction, self._odin = classifier, extraction, odin
        self._last = last = classifier.stages[-1]
        self._cascade = classifier.point.exit_confidence is not None
        fitted, backend = last.variant.recipe.parameters, classifier.backend
        validation = ScoreTable(last.stored.validation).rows(~classifier.rows.held_out)
        self._comparison = parameters and Comparison(
            last.statistics, validation, fitted, parameters, backend
        )

    def measure(self, sets: Sequence[ImageSet]) -> Measured:
        by_set = [self._measure_set(number, images) for number, images in enumerate(sets)]
        stages = [ScoreTable.join(parts) for parts in zip(*by_set, strict=True)]
        last = stages[-1]
        outcomes = Outcomes(self._classifier.point, stages, last["set"], last["label"])
        sweeps = {SERVED: outcomes.served_sweep()}
        skipped = dict(self._comparison.skipped) if self._comparison else {}
        if SERVED in last:
            sweeps[SERVED] = outcomes.last_stage_sweep(last[SERVED])
        for key in [key for key in last if key.startswith(_OTHER)]:
            name, values = key.removeprefix(_OTHER), last.pop(key)
            if np.isnan(values).any():
                skipped[name] = "It is NaN for some images."
            else:
                sweeps[name] = outcomes.last_stage_sweep(values)
        return Measured(outcomes, last["position"], last["digest"], sweeps, skipped)

    def _measure_set(self, number: int, images: ImageSet) -> list[ScoreTable]:
        stages = self._classifier.stages if self._cascade else [self._last]
        tables = [self._run(stage, images) for stage in stages]
        positions = reduce(np.intersect1d, (table["position"] for table in tables))
        tables = [table.rows(np.isin(table["position"], positions)) for table in tables]
        if opinion := self._classifier.opinion:
            recipes = [stage.variant.recipe for stage in stages]
            tables = self._informed(opinion, recipes, tables, images)
            positions = tables[-1]["position"]
        tables[-1].update(set=np.full(len(positions), number), label=images.labels[positions])
        if self._odin:
            tables[-1][_OTHER + "odin"] = self._run_odin(self._odin, images, positions)
        return tables

    def _run(self, stage: LoadedStage, images: ImageSet) -> ScoreTable:
        graph = self._classifier.bundle.read(stage.variant.graph)
        title = f"Evaluating {images.name!r}" + ("" if stage is self._last else ", fast model")
        table = ScoreTable.join(
            [
                self._served_columns(stage, block) | self._other_columns(stage, block.outputs)
                for block in images.blocks(self._extraction, graph, title)
            ]
        )
        if np.isnan(table["confidence"]).any():
            raise NonFiniteError(f"The confidence is NaN or infinite for some of {images.name!r}.")
        return table

    def _informed(
        self,
        opinion: LoadedOpinion,
        recipes: list[Recipe],
        tables: list[ScoreTable],
        images: ImageSet,
    ) -> list[ScoreTable]:
        """The stages' tables, which have the same rows, after one pass of the second opinion."""
        graph = self._classifier.bundle.read(opinion.files.graph)
        looking = replace(self._extraction, second_view=self._classifier.manifest.views[-1])
        parts: list[list[Tensors]] = [[] for _ in tables]
        for block in images.blocks(looking, graph, f"Evaluating {images.name!r}, second opinion"):
            _, ours, theirs = np.intersect1d(
                tables[0]["position"], block.positions, return_indices=True
            )
            for recipe, table, informed in zip(recipes, tables, parts, strict=True):
                informed.append(opinion.inform(recipe, table.rows(ours), block.features[theirs]))
        return list(map(ScoreTable.join, parts))

    def _served_columns(self, stage: LoadedStage, block: Features) -> Tensors:
        def score(rows: slice) -> Tensors:
            columns = stage.score(block.outputs.rows(rows))
            del columns["probabilities"]
            return columns

        columns = in_batches(score, len(block), threads=self._classifier.backend.threads)
        return columns | {"position": block.positions, "digest": block.digests}

    def _other_columns(self, stage: LoadedStage, outputs: Outputs) -> Tensors:
        if stage is not self._last or not self._comparison:
            return {}
        columns = {_OTHER + k: v for k, v in self._comparison.confidences(outputs).items()}
        recipe = stage.variant.recipe
        if not recipe.secondaries:
            # The report's plane needs a second axis, and a single score may saturate.
            table = stage.member.scores(outputs, [recipe.primary, "knn"])
            columns["knn"] = table["knn"]
            if not self._cascade:
                columns[SERVED] = unsaturated(table, recipe.primary)
        return columns

    def _run_odin(
        self, odin: Callable[[Array], Array], images: ImageSet, positions: Array
    ) -> Array:
        preprocessing, parts = self._extraction.preprocessing, []
        with self._extraction.log.step(f"ODIN on {images.name!r}", len(positions)) as advance:
            for batch in batched(positions.tolist(), self._classifier.backend.batch_size):
                parts.append(odin(np.stack([images.pixels(i, preprocessing) for i in batch])))
                advance(len(batch))
        return np.concatenate(parts)
