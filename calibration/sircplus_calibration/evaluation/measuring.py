"""Runs a bundle's members over sets of images, keeping a few numbers for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Outputs
from sircplus.classifier import SelectiveClassifier
from sircplus.errors import NonFiniteError
from sircplus.members import in_batches
from sircplus.scores.recipe import ScoreTable
from sircplus.stage import LoadedStage
from sircplus_calibration.data.checks import check_numbering
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.evaluation.image_sets import ImageSet, as_text
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.evaluation.results import Answer
from sircplus_calibration.execution.extraction import Extraction, Features

MoreColumns = Callable[[Outputs], Tensors]


@dataclass(frozen=True)
class Measured:
    """A bundle's answers, with a row for each readable image of the sets."""

    classifier: SelectiveClassifier
    sets: Sequence[ImageSet]
    outcomes: Outcomes

    @property
    def columns(self) -> Tensors:
        """The main model's, with each image's `digest` and its `position` in its set."""
        return self.outcomes.stages[-1]

    def image(self, row: int) -> dict[str, Any]:
        """An image's `set`, `path` and `label`, as the results give them."""
        outcomes, classes = self.outcomes, self.classifier.manifest.classes
        images = self.sets[outcomes.sets[row]]
        return {
            "set": images.name,
            "path": as_text(images.paths[self.columns["position"][row]]) if images.paths else None,
            "label": classes[outcomes.labels[row]] if outcomes.inside[row] else None,
        }

    def answer(self, row: int) -> Answer:
        decisions = self.outcomes.decisions
        return Answer(
            accepted=decisions.accepted[row].item(),
            predicted=self.classifier.manifest.classes[decisions.predicted[row]],
            confidence=decisions.confidence[row].item(),
            threshold=decisions.threshold[row].item(),
        )

    def pixels(self, row: int) -> Array:
        """The main model's input for one image."""
        images: ImageSet = self.sets[self.outcomes.sets[row]]
        return images.pixels(
            int(self.columns["position"][row]), self.classifier.manifest.preprocessing
        )

    def shared_with(self, other: Self) -> Self:
        """Keep the images that both bundles read. One's preprocessing alone may refuse some."""
        ours, theirs = ((m.outcomes.sets << 32) + m.columns["position"] for m in (self, other))
        rows, own = np.isin(ours, theirs), self.outcomes
        stages = [ScoreTable(stage).rows(rows) for stage in own.stages]
        return replace(self, outcomes=Outcomes(own.point, stages, own.sets[rows], own.labels[rows]))


def measure(
    classifier: SelectiveClassifier,
    sets: Sequence[ImageSet],
    extraction: Extraction,
    more: MoreColumns | None = None,
) -> Measured:
    """Score every image as the service would. `more` adds columns from the main model's outputs."""
    by_set = [_measure_set(classifier, images, extraction, more) for images in sets]
    positions = [tables[-1]["position"] for tables in by_set]
    numbers = np.repeat(np.arange(len(sets)), list(map(len, positions)))
    labels = np.concatenate([each.labels[at] for each, at in zip(sets, positions, strict=True)])
    stages = [ScoreTable.join(parts) for parts in zip(*by_set, strict=True)]
    if sets[0].numbered:
        classes = Classes.of_bundle(classifier.manifest)
        check_numbering(by_set[0][-1]["predicted"], labels[numbers == 0], classes)
    return Measured(classifier, sets, Outcomes(classifier.point, stages, numbers, labels))


def _measure_set(
    classifier: SelectiveClassifier,
    images: ImageSet,
    extraction: Extraction,
    more: MoreColumns | None,
) -> list[ScoreTable]:
    """Each stage's columns, for the images that every member could score."""
    read, title = classifier.bundle.read, f"Evaluating {images.name!r}"
    stages = classifier.stages[-1 if classifier.point.exit_confidence is None else 0 :]
    tables = []
    for stage in stages:
        name, extra = (title, more) if stage is stages[-1] else (f"{title}, fast model", None)
        blocks = images.blocks(extraction, read(stage.variant.graph), name)
        threads = classifier.backend.threads
        tables.append(ScoreTable.join([_columns(stage, b, threads, extra) for b in blocks]))
        if np.isnan(tables[-1]["confidence"]).any():
            raise NonFiniteError(f"The confidence is NaN or infinite for some of {images.name!r}.")
    positions = reduce(np.intersect1d, (table["position"] for table in tables))
    tables = [table.rows(np.isin(table["position"], positions)) for table in tables]
    if not (opinion := classifier.opinion):
        return tables

    viewing = replace(extraction, second_view=classifier.manifest.views[-1])
    informed: list[list[Tensors]] = [[] for _ in stages]
    for block in images.blocks(viewing, read(opinion.files.graph), f"{title}, second opinion"):
        _, ours, theirs = np.intersect1d(positions, block.positions, return_indices=True)
        features = block.features[theirs]
        for stage, table, parts in zip(stages, tables, informed, strict=True):
            parts.append(opinion.inform(stage.variant.recipe, table.rows(ours), features))
    return list(map(ScoreTable.join, informed))


def _columns(
    stage: LoadedStage, block: Features, threads: int, more: MoreColumns | None
) -> Tensors:
    def score(rows: slice) -> Tensors:
        columns = stage.score(block.outputs.rows(rows))
        del columns["probabilities"]  # a number for each class is too much to keep
        return columns

    columns = in_batches(score, len(block), threads=threads)
    columns.update(position=block.positions, digest=block.digests)
    return columns | more(block.outputs) if more else columns
