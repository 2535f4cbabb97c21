"""Everything that is fitted on the outputs of one graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors.numpy

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Precision
from sircplus.bundle.manifest import Variant
from sircplus.bundle.stored_scores import CalibrationRows, StoredScores
from sircplus.errors import UsageError
from sircplus.scores import Parameters
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.known_outliers import (
    left_out,
    usable_examples,
)
from sircplus_calibration.fitting.operating_point import ScoredVariant
from sircplus_calibration.fitting.recipe_choice import RecipeChooser, RecipeInputs
from sircplus_calibration.fitting.reference import NO_FOLD, Reference
from sircplus_calibration.fitting.score_names import (
    PAPER_SECONDARIES,
)
from sircplus_calibration.fitting.split import Split
from sircplus_calibration.fitting.statistics import Examples, neighbours_for
from sircplus_calibration.fitting.synthetic import Synthetic, synthesize
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.probes import probe_pixels
from sircplus_calibration.inputs import Inputs
from sircplus_calibration.options import CalibrateOptions

UNFAMILIAR_QUANTILE = 0.95
SAMPLE_IMAGES = 300


@dataclass(frozen=True)
class FittedVariant(ScoredVariant):
    files: dict[str, bytes]
    training_rows: int
    bank_rows: int
    known_rows: int

    @property
    def graph(self) -> bytes:
        return self.files[self.variant.graph]


class VariantFitter:
    def __init__(
        self, inputs: Inputs, split: Split, extraction: Extraction, options: CalibrateOptions
    ) -> None:
        self.inputs = inputs
        self.split = split
        self.extraction = extraction
        self.options = options
        self.log = extraction.log
        self.probes = probe_pixels(inputs.preprocessing)
        self._other_digests: list[Array] = []
        self._choosers = {
            role: RecipeChooser(options, self.log, is_main=role == "main")
            for role in ("main", "fast")
        }

    @property
    def rows(self) -> CalibrationRows:
        others = np.unique(np.concatenate([np.empty(0, np.int64), *self._other_digests]))
        return CalibrationRows(self.split.digests, self.split.labels, self.split.reserved, others)

    @cached_property
    def sample_pixels(self) -> Array:
        """The first few hundred of the unreserved validation images."""
        positions = self.split.positions[~self.split.reserved][:SAMPLE_IMAGES]
        return self.extraction.pixels([self.inputs.val.paths[position] for position in positions])

    @cached_property
    def _synthetic(self) -> Synthetic | None:
        """Tuning learns from them, and a cascade's exit is checked on them."""
        needed = self._choosers["main"].tuned or self.inputs.fast
        return synthesize(self.sample_pixels) if needed else None

    def validate(self, network: Network, graph: bytes, precision: Precision) -> Features | None:
        description = f"{network.name}, {precision}: validation"
        return self.split.align(self.extraction.collect(graph, self.inputs.val.paths, description))

    def fit(
        self, network: Network, graph: bytes, precision: Precision, validation: Features
    ) -> FittedVariant:
        role = "fast" if network is self.inputs.fast else "main"
        title = f"{network.name}, {precision}"
        rows, examples = self._run_extra_images(graph, title)
        backend = self.extraction.workers.backend
        reference = Reference(
            network.head, validation, self.split, examples, self.options.bank_size, backend
        )
        groups = reference.fit(self._training_rows(graph, title))
        bank_rows = len(groups["bank"]["rows"])
        parameters = Parameters(
            neighbours=neighbours_for(bank_rows, network.class_count)
        ).model_copy(update=self.options.score_overrides)
        with self.log.step(f"{title}: fitting"):
            chooser = self._choosers[role]
            tables = self._score(
                reference, rows | {"validation": validation}, chooser.score_names, parameters
            )
            unreserved, known = ~self.split.reserved, rows.get("known")
            correct = self.rows.correct(tables["validation"]["predicted"])
            evidence = RecipeInputs(
                validation=tables["validation"].rows(unreserved),
                correct=correct[unreserved],
                parameters=parameters,
                synthetic=tables["synthetic"],
                kinds=self._synthetic.kinds if self._synthetic else np.arange(0),
                known=left_out(tables["known"], groups["known"]) if known else None,
                known_paths=[self.inputs.outliers[at] for at in (known.positions if known else ())],
            )
            recipe = chooser.fit(evidence)

        stored = StoredScores(
            *(_columns(recipe, tables[name]) for name in ("validation", "synthetic", "probes"))
        )
        stem = f"{role}-{precision}"
        variant = Variant(
            graph=f"{stem}.onnx",
            statistics={group: f"{stem}.{group}.safetensors" for group in groups},
            scores=f"{stem}.scores.safetensors",
            recipe=recipe,
            unfamiliar_penalty=float(
                np.quantile(stored.validation["penalty"][correct], UNFAMILIAR_QUANTILE)
            ),
        )
        files = {variant.graph: graph, variant.scores: safetensors.numpy.save(stored.pack())}
        files |= {variant.statistics[g]: safetensors.numpy.save(t) for g, t in groups.items()}
        counts = reference.training_rows, bank_rows, len(evidence.known_paths)
        return FittedVariant(precision, variant, stored, files, *counts)

    def _run_extra_images(self, graph: bytes, title: str) -> tuple[dict[str, Features], Examples]:
        rows = {"probes": self.extraction.of_pixels(graph, self.probes, f"{title}: probes")}
        by_kind, known = [], None
        if synthetic := self._synthetic:
            rows["synthetic"] = self.extraction.of_pixels(
                graph, synthetic.pixels, f"{title}: synthetic outliers"
            )
            by_kind = synthetic.by_kind(rows["synthetic"].features)
        if self.inputs.outliers:
            found = self.extraction.collect(graph, self.inputs.outliers, f"{title}: outliers")
            rows["known"] = usable_examples(found, self.split.digests, self.log)
            known = rows["known"].features
            self._other_digests.append(found.digests)
        return rows, Examples(by_kind, known)

    def _score(
        self,
        reference: Reference,
        rows: dict[str, Features],
        names: list[str],
        parameters: Parameters,
    ) -> dict[str, ScoreTable]:
        folds = {"validation": reference.folds}
        if self._synthetic:  # each is as close to its source as a copy would be
            folds["synthetic"] = reference.folds[~self.split.reserved][self._synthetic.sources]
        sets = [(own, folds.get(name, NO_FOLD)) for name, own in rows.items()]
        tables = dict(zip(rows, reference.score(sets, names, parameters), strict=True))
        return {"synthetic": tables["probes"].rows(np.arange(0))} | tables

    def _training_rows(self, graph: bytes, title: str) -> Iterator[tuple[Features, Array]]:
        """Without the images that are also in --val, which would make those look too familiar."""
        train, shared = self.inputs.train, 0
        if train is None:
            return
        for rows in self.extraction.stream(graph, train.paths, f"{title}: training"):
            self._other_digests.append(rows.digests)
            own = rows.rows(~np.isin(rows.digests, self.split.digests))
            shared += len(rows) - len(own)
            yield own, train.labels[own.positions]
        if shared:
            self.log.warn(
                f"{shared:,} image(s) are in both --train and --val and were kept out of the bank. "
                "If the model trained on them, the service will reject more than promised."
            )


def _columns(recipe: Recipe, scores: ScoreTable) -> Tensors:
    """The paper's secondary scores are always kept: `evaluate` takes their μ and σ from here."""
    kept = {name: scores[name] for name in ("predicted", *PAPER_SECONDARIES)}
    columns = kept | recipe.apply(scores)
    if not np.isfinite(columns["confidence"]).all():
        raise UsageError(f"{recipe} is not finite for this model, whose outputs are too large.")
    return columns
