"""The one fit, from members and a target to a bundle. No other module names a member's files."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np
import safetensors.numpy

from sircplus.arrays import Tensors
from sircplus.backends.base import Precision
from sircplus.bundle.manifest import (
    FORMAT_VERSION,
    PROBES_FILE,
    REPORT_FILE,
    ROWS_FILE,
    Counts,
    Manifest,
    OpinionFiles,
    Provenance,
    SecondOpinion,
    Stage,
    Variant,
    content_id,
)
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant
from sircplus_calibration.fitting.members.classifier import FittedClassifier, kept_features
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.members.kernel_head import HeadMember
from sircplus_calibration.fitting.members.lineup import Lineups
from sircplus_calibration.fitting.table import Table
from sircplus_calibration.fitting.thresholds.operating_point import (
    fit_alternatives,
    fit_operating_point,
    warn_if_rough,
)
from sircplus_calibration.graph.probes import probe_files
from sircplus_calibration.run_log import RunLog

# 64 MB. With more validation images than that holds, `recalibrate` asks for them again.
_MOST_FEATURE_NUMBERS = 32_000_000


@dataclass
class Contents:
    """The members' files, their `fields` of the manifest, and each lineup's stored scores."""

    rows: CalibrationRows
    lineups: dict[Precision, list[ScoredVariant]]
    files: dict[str, bytes] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> Self:
        """Those of an existing bundle, as they are."""
        points = bundle.manifest.operating_points
        lineups = {name: bundle.scored_variants(point) for name, point in points.items()}
        files = {name: bundle.read(name) for name in bundle.manifest.files if name != REPORT_FILE}
        return cls(bundle.rows(), lineups, files)

    @classmethod
    def of_lineups(cls, lineups: Lineups, unreadable: int) -> Self:
        """Write these members' files."""
        exact = lineups["fp32"]
        table, statistics = exact.main.table, exact.main.statistics
        self = cls(table.rows, {name: lineup.scored() for name, lineup in lineups.items()})
        roles = ["fast", "main"][-len(exact.stages) :]
        variants: dict[str, dict[Precision, Variant]] = {role: {} for role in roles}
        for name, lineup in lineups.items():
            opinion = self._add_head(lineup.opinion.member, table) if lineup.opinion else None
            for role, stage, scored in zip(roles, lineup.stages, self.lineups[name], strict=True):
                variants[role][scored.precision] = self._add_variant(role, stage, scored, opinion)

        probes = {f"{n}.jpg": np.frombuffer(file, np.uint8) for n, file in enumerate(probe_files())}
        probes["pixels"] = exact.main.graph.probes
        if exact.opinion:
            encoder = exact.opinion.member.graph
            probes["second_view"] = encoder.probes
            self.fields["second_opinion"] = SecondOpinion(
                model=encoder.network.name, preprocessing=encoder.view, weight=exact.opinion.weight
            )
        self.files[PROBES_FILE] = safetensors.numpy.save(probes)
        self.files[ROWS_FILE] = safetensors.numpy.save(table.rows.pack())
        self.fields["stages"] = tuple(
            Stage(model=stage.graph.network.name, variants=variants[role])
            for role, stage in zip(roles, exact.stages, strict=True)
        )
        self.fields["counts"] = Counts(
            validation=int(table.validation.sum()),
            reserved=int(table.held_out.sum()),
            training=table.training_count,
            bank=len(statistics["bank"]["rows"]),
            outliers=len(statistics["known"]["embeddings"]) if "known" in statistics else 0,
            unreadable=unreadable,
        )
        return self

    def _add_variant(
        self,
        role: str,
        stage: FittedClassifier,
        scored: ScoredVariant,
        opinion: OpinionFiles | None,
    ) -> Variant:
        stem = f"{role}-{stage.graph.precision}"
        return Variant(
            graph=self._add_graph(stem, stage.graph),
            statistics={g: self._add(f"{stem}.{g}", t) for g, t in stage.statistics.items()},
            scores=self._add(f"{role}-{scored.precision}.scores", scored.scores.pack()),
            features=self._add_features(stem, stage.features, stage.table),
            recipe=scored.recipe,
            opinion=opinion,
        )

    def _add_head(self, member: HeadMember, table: Table) -> OpinionFiles:
        stem, rows = f"opinion-{member.graph.precision}", member.embedded
        return OpinionFiles(
            graph=self._add_graph(stem, member.graph),
            head=self._add(f"{stem}.head", member.head.tensors),
            features=self._add_features(stem, kept_features(rows.features, rows.digests), table),
        )

    def _add_graph(self, stem: str, graph: Graph) -> str:
        name = f"{stem}.onnx"
        self.files[name], self.milliseconds[name] = graph.content, round(graph.milliseconds, 3)
        return name

    def _add_features(self, stem: str, features: Tensors, table: Table) -> str | None:
        stored = replace(table.by_role(features), probes={})
        if not features or stored.validation["directions"].size > _MOST_FEATURE_NUMBERS:
            return None
        return self._add(f"{stem}.features", stored.pack())

    def _add(self, stem: str, tensors: Tensors) -> str:
        name = f"{stem}.safetensors"
        self.files[name] = safetensors.numpy.save(tensors)
        return name


def fit_bundle(
    contents: Contents,
    settings: Mapping[str, Any],
    provenance: Mapping[str, Any],
    log: RunLog | None = None,
) -> Bundle:
    """Fit each lineup's thresholds, and give the bundle in memory, still without its report.

    `settings` and `provenance` are fields of the manifest. A `log` adds its notes and warnings.
    """
    rows, target, tried = contents.rows, settings["target"], settings["precisions_tried"]
    points = {
        name: fit_operating_point(stages, rows, target, tried)
        for name, stages in contents.lineups.items()
    }
    made = {**provenance, "created": datetime.now(UTC).isoformat(timespec="seconds")}
    if log:
        warn_if_rough(points["fp32"], len(rows.labels), log)
        made |= {"notes": log.notes, "warnings": (*log.warnings, *made.get("warnings", ()))}
    fitted = {
        "format_version": FORMAT_VERSION,
        "operating_points": points,
        "alternatives": fit_alternatives(contents.lineups, rows, target, tried),
        "files": {n: hashlib.sha256(c).hexdigest() for n, c in sorted(contents.files.items())},
        "provenance": Provenance(**made),
    }
    manifest = Manifest(**{**settings, **contents.fields, **fitted})
    identified = manifest.model_copy(update={"id": content_id(manifest.model_dump(mode="json"))})
    return Bundle(identified, contents.files)
