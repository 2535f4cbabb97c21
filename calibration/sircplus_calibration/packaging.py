"""The last step of making a bundle: its manifest, hashes, id and report."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version

import safetensors.numpy

from sircplus.backends.base import Precision
from sircplus.backends.onnx_runtime import ort
from sircplus.bundle.manifest import (
    FORMAT_VERSION,
    PROBES_FILE,
    REPORT_FILE,
    ROWS_FILE,
    Manifest,
    OperatingPoint,
    Provenance,
    Stage,
    content_id,
)
from sircplus.bundle.reading import Bundle
from sircplus_calibration.fitting.alternatives import fit_alternatives
from sircplus_calibration.fitting.study import Study
from sircplus_calibration.fitting.variant import FittedVariant
from sircplus_calibration.report.calibration_report import calibration_report
from sircplus_calibration.run_log import RunLog


def assemble(
    study: Study,
    lineups: Sequence[Sequence[FittedVariant]],
    points: dict[Precision, OperatingPoint],
    precisions_tried: int,
    device: str,
    log: RunLog,
) -> Bundle:
    """`lineups` holds a variant of every stage for each operating point, fp32's first."""
    inputs, exact = study.inputs, lineups[0][-1]
    stages = list(zip(*lineups, strict=True))
    variants = [variant for stage in stages for variant in stage]
    rows = replace(study.split.rows, others=exact.other_digests)
    files = {name: content for variant in variants for name, content in variant.files.items()}
    files[PROBES_FILE] = safetensors.numpy.save({"pixels": study.probes})
    files[ROWS_FILE] = safetensors.numpy.save(vars(rows))
    libraries = ["sircplus", "numpy", "onnx", "pillow", "pillow-heif", "faiss-cpu"]
    libraries += [name for name in ("torch", "torchvision", "timm") if name in sys.modules]
    provenance = Provenance(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        libraries={name: version(name) for name in libraries} | {"onnxruntime": ort.__version__},
        device=device,
        milliseconds_per_image={v.variant.graph: round(v.graph.milliseconds, 3) for v in variants},
        half_range_checked=True,
        notes=tuple(log.notes),
        warnings=tuple(log.warnings),
    )
    manifest = Manifest(
        classes=inputs.classes.names,
        class_aliases=inputs.classes.aliases,
        preprocessing=inputs.preprocessing,
        target=study.target,
        stages=tuple(
            Stage(model=s[0].graph.network.name, variants={v.precision: v.variant for v in s})
            for s in stages
        ),
        operating_points=points,
        precisions_tried=precisions_tried,
        counts=exact.counts.model_copy(update={"unreadable": len(log.unreadable)}),
        provenance=provenance,
    )
    return package(manifest, files)


def package(manifest: Manifest, files: Mapping[str, bytes]) -> Bundle:
    """A bundle in memory, ready to publish."""
    hashes = {name: _sha256(files[name]) for name in sorted(files)}
    manifest = manifest.model_copy(update={"files": hashes, "format_version": FORMAT_VERSION})
    alternatives = fit_alternatives(Bundle(manifest, files))
    manifest = manifest.model_copy(update={"alternatives": alternatives})
    manifest = manifest.model_copy(update={"id": content_id(manifest.model_dump(mode="json"))})
    report = calibration_report(Bundle(manifest, files)).encode()
    manifest = manifest.model_copy(update={"files": hashes | {REPORT_FILE: _sha256(report)}})
    return Bundle(manifest, {**files, REPORT_FILE: report})


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
