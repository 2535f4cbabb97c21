"""Everything that is fitted on the outputs of one graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors.numpy
from threadpoolctl import threadpool_limits

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Precision, Variant
from sircplus.bundle.stored_scores import Rows, StoredScores
from sircplus.errors import UsageError
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.features.extraction import Extraction, Features
from sircplus_calibration.fitting.operating_point import ScoredVariant
from sircplus_calibration.fitting.recipes import fit_combination
from sircplus_calibration.fitting.reference import CrossFit, sum_rows
from sircplus_calibration.fitting.score_names import PAPER_RECIPE, PAPER_SECONDARIES, parse_score
from sircplus_calibration.fitting.scoring import Scorer
from sircplus_calibration.fitting.split import Split
from sircplus_calibration.fitting.statistics import StatisticsFit
from sircplus_calibration.inputs import Inputs
from sircplus_calibration.models.network import Network
from sircplus_calibration.options import Options
from sircplus_calibration.probes import probe_pixels

UNFAMILIAR_QUANTILE = 0.95
_SAMPLE_IMAGES = 200


@dataclass(frozen=True)
class FittedVariant(ScoredVariant):
    files: dict[str, bytes]
    training_rows: int
    bank_rows: int

    @property
    def graph(self) -> bytes:
        return self.files[self.variant.graph]


class VariantFitter:
    def __init__(
        self, inputs: Inputs, split: Split, extraction: Extraction, options: Options
    ) -> None:
        self.inputs = inputs
        self.split = split
        self.extraction = extraction
        self.options = options
        self.journal = extraction.journal
        self.probes = probe_pixels(inputs.preprocessing)
        self._other_digests: list[Array] = []

    @property
    def rows(self) -> Rows:
        others = np.unique(np.concatenate([np.empty(0, np.int64), *self._other_digests]))
        return Rows(self.split.digests, self.split.labels, self.split.reserved, others)

    @cached_property
    def sample_pixels(self) -> Array:
        """Some unreserved validation images."""
        positions = self.split.positions[~self.split.reserved][:_SAMPLE_IMAGES]
        return self.extraction.pixels([self.inputs.val.paths[position] for position in positions])

    def validate(self, network: Network, graph: bytes, precision: Precision) -> Features | None:
        description = f"{network.name}, {precision}: validation"
        return self.split.align(self.extraction.collect(graph, self.inputs.val.paths, description))

    def fit(
        self, network: Network, graph: bytes, precision: Precision, validation: Features
    ) -> FittedVariant:
        title = f"{network.name}, {precision}"
        hardware, bank_size = self.extraction.workers.hardware, self.options.bank_size
        sums = sum_rows(self._training_rows(graph, title), network.head, bank_size)
        training_rows = sums.count
        cross_fit = CrossFit(validation, self.split, network.head, bank_size)
        if not training_rows:
            sums = cross_fit.sums()
        probes = self.extraction.of_pixels(graph, self.probes, f"{title}: probes")

        with self.journal.step(f"{title}: fitting"):
            fit = StatisticsFit(sums, network.head)
            with threadpool_limits(hardware.threads, user_api="blas"):
                groups = {group: fit.statistics.load(group) for group in fit.groups}
            bank_rows = len(groups["bank"]["rows"])
            parameters = self.options.parameters(bank_rows, network.class_count)
            scorer = Scorer(fit.statistics, parameters, hardware)
            combination = parse_score(self.options.score) if self.options.score else PAPER_RECIPE
            names = [*combination.names, *PAPER_SECONDARIES]
            if training_rows:
                scores = scorer.table(validation.outputs, names)
            else:
                scores = cross_fit.table(scorer, parameters, hardware, names)
            recipe = fit_combination(combination, scores.rows(~self.split.reserved), parameters)
            stored = StoredScores(
                validation=_columns(recipe, scores),
                outliers=_columns(recipe, scorer.table(probes.outputs, names)),
                probes=_columns(recipe, scorer.table(probes.outputs, names)),
            )

        stem = f"{'fast' if network is self.inputs.fast else 'main'}-{precision}"
        correct = self.rows.correct(stored.validation["predicted"])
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
        return FittedVariant(precision, variant, stored, files, training_rows, bank_rows)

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
            self.journal.warn(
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
