"""Every variant of a bundle, fitted again on the rows of a plan. Its graphs and its bank stay."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from threadpoolctl import threadpool_limits

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Precision
from sircplus.bundle.manifest import OpinionFiles, Stage, Variant
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import StoredScores
from sircplus.errors import UsageError
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.cascade import HELD_OUT_RANK, with_held_out_ranks
from sircplus_calibration.fitting.kept_features import DIGESTS, DIRECTIONS, features_file, kept
from sircplus_calibration.fitting.known_outliers import with_known_scores
from sircplus_calibration.fitting.opinion import Encoded, Opinion, base_recipe
from sircplus_calibration.fitting.opinion_head import OUTLIER, Embedded, OpinionHead
from sircplus_calibration.fitting.opinion_plan import in_view
from sircplus_calibration.fitting.scoring import join_tables
from sircplus_calibration.fitting.split import FEWEST_ROWS
from sircplus_calibration.renewal.base_scores import base_columns, recentred
from sircplus_calibration.renewal.more_outliers import known_columns, with_more_outliers
from sircplus_calibration.renewal.plan import Plan

Files = dict[str, bytes]


@dataclass(frozen=True)
class _Refitted:
    variant: Variant
    scores: StoredScores
    files: Files


def refit_stages(
    source: Bundle, plan: Plan, extraction: Extraction
) -> tuple[tuple[Stage, ...], Files]:
    """The stages for the manifest, and the files that differ from the source's."""
    refitter, stages = _Refitter(source, plan, extraction), source.manifest.stages
    variants = {v.graph: v for stage in stages for v in stage.variants.values()}
    alone = {graph: refitter.variant(variant) for graph, variant in variants.items()}
    main = alone[stages[-1].variants["fp32"].graph]
    encoders = {v.opinion for s in stages for v in s.variants.values() if v.opinion}
    opinions = {names: refitter.opinion(names, main) for names in encoders}
    files = {name: content for each in alone.values() for name, content in each.files.items()}
    for opinion in opinions.values():
        files |= opinion.files

    def finished(old: Variant) -> Variant:
        """Two variants may share a graph, and differ in their second opinion's precision."""
        fitted = alone[old.graph]
        recipe, scores, names = fitted.variant.recipe, fitted.scores, None
        if old.opinion:
            recipe, scores = opinions[old.opinion].inform(recipe, scores, plan.rows)
            names = opinions[old.opinion].names
        files[old.scores] = safetensors.numpy.save(scores.pack())
        changes = {"recipe": recipe, "scores": old.scores, "opinion": names}
        return fitted.variant.model_copy(update=changes)

    return tuple(
        Stage(model=stage.model, variants={p: finished(v) for p, v in stage.variants.items()})
        for stage in stages
    ), files


@dataclass(frozen=True)
class _Refitter:
    source: Bundle
    plan: Plan
    extraction: Extraction

    def variant(self, old: Variant) -> _Refitted:
        """Without its second opinion."""
        source, backend, base = self.source, self.extraction.backend, base_recipe(old.recipe)
        new = self._run(old.graph, self.extraction, source.probes(), self.plan.synthetic)
        stored = source.scores(old)
        rescored = {part: base.reapply(t) if t else t for part, t in vars(stored).items()}
        tables = self._merged(rescored, new, lambda rows: base_columns(source, old, rows, backend))
        unreserved = ~self.plan.rows.reserved
        recipe = recentred(base, tables["validation"].rows(unreserved))

        files: Files = {}
        statistics, features = dict(old.statistics), None
        if old.statistics:  # an automatic first stage has none: what it learned is in its graph
            directions = self._merged(self._kept(old.features), new, _kept_columns)
            files = features_file(old.graph, directions)
            features = next(iter(files), None)
            if known := self._known(old, new.get("unknown")):
                statistics["known"] = f"{old.graph.removesuffix('.onnx')}.known.safetensors"
                files[statistics["known"]] = safetensors.numpy.save(known)
                embedding = source.statistics(old)["embedding"]
                for part, rows in directions.items():
                    tables[part] |= known_columns(
                        embedding, known, rows[DIRECTIONS], backend, examples=part == "unknown"
                    )
                if recipe.secondaries is not None:
                    usual = tables["validation"].rows(unreserved)
                    recipe = with_known_scores(recipe, usual, len(known["embeddings"]))

        columns = {part: recipe.reapply(table) for part, table in tables.items()}
        columns.setdefault("outliers", columns.get("unknown") or _no_rows(columns["probes"]))
        if HELD_OUT_RANK in stored.validation:  # it describes the head, which stays as it is
            ranks = stored.validation[HELD_OUT_RANK][~source.rows().reserved]
            columns = with_held_out_ranks(columns, np.resize(ranks, (len(unreserved), 2)))
        changes = {"recipe": recipe, "statistics": statistics, "features": features}
        variant = old.model_copy(update=changes | {"unfamiliar_penalty": None})
        return _Refitted(variant, StoredScores(**columns), files)

    def opinion(self, names: OpinionFiles, main: _Refitted) -> Opinion:
        """The same encoder and weight. New outliers become rows of its head."""
        source, manifest = self.source, self.source.manifest
        record, probes = manifest.second_opinion, source.probes("second_view")
        assert record is not None
        view, synthetic = record.preprocessing, self.plan.synthetic
        looking = replace(self.extraction, second_view=view)
        made = None if synthetic is None else in_view(synthetic, view)
        new = self._run(names.graph, looking, probes, made)
        merged = self._merged(self._kept(names.features), new, _kept_columns)
        sets = {
            p: Embedded(t[DIGESTS], t[DIRECTIONS].astype(np.float32)) for p, t in merged.items()
        }
        sets["probes"] = Embedded.of(new["probes"])
        sets.setdefault("outliers", sets.get("unknown", sets["probes"][:0]))

        tensors = source.tensors(names.head)
        bank, labels = Embedded(tensors["digests"], tensors["rows"]), tensors["labels"]
        if examples := new.get("unknown"):
            bank, labels = bank + Embedded.of(examples), np.r_[labels, [OUTLIER] * len(examples)]
        head = OpinionHead.fit(bank, labels, len(manifest.classes), tensors["width"])
        precision: Precision = names.graph.removesuffix(".onnx").rpartition("-")[2]  # type: ignore[assignment]
        encoded = Encoded(precision, source.read(names.graph), 0, head, sets)
        table = encoded.table("validation", main.variant.recipe, main.scores)
        right, _ = encoded.guides(table, self.plan.rows)
        if right.sum() < FEWEST_ROWS:
            raise UsageError(
                f"The second opinion cannot be fitted on {right.sum()} correctly classified "
                "image(s) of the classes that it knows. Give --val a few hundred."
            )
        return Opinion.fit(record, encoded, table.rows(right), probes)

    def _run(
        self, name: str, extraction: Extraction, probes: Array, synthetic: Array | None
    ) -> dict[str, Features]:
        """A graph's outputs for the new images, by the parts of `StoredScores`."""
        graph, plan, title = self.source.read(name), self.plan, name.removesuffix(".onnx")

        def of_files(paths: list[Path], what: str) -> Features:
            rows = extraction.collect(graph, paths, f"{title}: {what}")
            if len(rows) < len(paths):
                raise UsageError(f"{name} fails on the images above. Leave them out.")
            return rows

        found = {"probes": extraction.run(graph, probes)}
        if plan.val:
            found["validation"] = of_files(plan.val, "validation")
        if plan.outliers:
            found["unknown"] = of_files(plan.outliers, "outliers")
        if synthetic is not None:
            found["outliers"] = extraction.of_pixels(
                graph, synthetic, f"{title}: synthetic outliers"
            )
        return found

    def _merged(
        self,
        stored: dict[str, Tensors],
        outputs: dict[str, Features],
        columns: Callable[[Features], Tensors],
    ) -> dict[str, ScoreTable]:
        """Each part that has rows in the new bundle. Only a cascade has `outliers` of its own."""
        plan = self.plan
        new = {part: ScoreTable(columns(rows)) for part, rows in outputs.items()}
        old = {part: ScoreTable(t) for part, t in stored.items() if t and plan.has_features}
        parts: dict[str, list[Tensors]] = {"validation": [], "unknown": [], "outliers": []}
        if plan.val:
            parts["validation"].append(new["validation"])
        if plan.staying.any():
            parts["validation"].append(old["validation"].rows(plan.staying))
        if plan.typical.any():
            parts["unknown"].append(new["unknown"].rows(plan.typical))
        if "unknown" in old:
            parts["unknown"].append(old["unknown"])
        if len(self.source.manifest.stages) > 1:
            parts["outliers"].append(new.get("outliers") or old["outliers"])
        # The probes' columns are those that every part has now.
        like = _no_rows(new["probes"])
        tables = {part: join_tables([like, *some]) for part, some in parts.items() if some}
        return tables | {
            "validation": tables["validation"].rows(plan.order),
            "probes": new["probes"],
        }

    def _kept(self, name: str | None) -> dict[str, Tensors]:
        return vars(StoredScores.unpack(self.source.tensors(name))) if name else {}

    def _known(self, old: Variant, examples: Features | None) -> Tensors | None:
        statistics = self.source.statistics(old)
        had = statistics["known"] if "known" in old.statistics else None
        if not examples:
            return had
        with threadpool_limits(self.extraction.backend.threads, user_api="blas"):
            return with_more_outliers(statistics, had, examples.features)


def _kept_columns(rows: Features) -> Tensors:
    return kept(rows.features, rows.digests)


def _no_rows(table: Tensors) -> ScoreTable:
    return ScoreTable(table).rows(np.arange(0))
