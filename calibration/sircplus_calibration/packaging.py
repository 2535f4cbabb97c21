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
from sircplus_calibration.report.bundle_pages import calibration_report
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
    probes, times = (
        {"pixels": study.probes},
        {v.variant.graph: v.graph.milliseconds for v in variants},
    )
    for opinion in filter(None, (variant.opinion for variant in stages[-1])):
        files |= opinion.files
        probes["second_view"] = opinion.probes
        times[opinion.names.graph] = opinion.encoded.milliseconds
    files[PROBES_FILE] = safetensors.numpy.save(probes)
    files[ROWS_FILE] = safetensors.numpy.save(vars(rows))
    libraries = ["sircplus", "numpy", "onnx", "pillow", "pillow-heif", "faiss-cpu"]
    libraries += [name for name in ("torch", "torchvision", "timm") if name in sys.modules]
    provenance = Provenance(
        created=_now(),
        libraries={name: version(name) for name in libraries} | {"onnxruntime": ort.__version__},
        device=device,
        milliseconds_per_image={name: round(time, 3) for name, time in times.items()},
        half_range_checked=True,
        notes=tuple(log.notes),
        warnings=tuple(log.warnings),
    )
    manifest = Manifest(
        name=study.options.name or "",
        note=study.options.note or "",
        classes=inputs.classes.names,
        class_aliases=inputs.classes.aliases,
        preprocessing=inputs.preprocessing,
        target=study.target,
        stages=tuple(
            Stage(model=s[0].graph.network.name, variants={v.precision: v.variant for v in s})
            for s in stages
        ),
        second_opinion=exact.opinion.record if exact.opinion else None,
        operating_points=points,
        precisions_tried=precisions_tried,
        independent_images=study.options.independent_images,
        counts=exact.counts.model_copy(update={"unreadable": len(log.unreadable)}),
        provenance=provenance,
    )
    return package(manifest, files)


def derived(
    source: Bundle, changes: Mapping[str, object], files: Mapping[str, bytes], **provenance: object
) -> Bundle:
    """Another bundle: these fields of the manifest and its provenance differ, and these files."""
    old = source.manifest
    made = old.provenance.model_copy(update={"created": _now(), "made_from": old.id, **provenance})
    kept = {name: source.read(name) for name in old.files.keys() - {REPORT_FILE, *files}}
    manifest = old.model_copy(update={**changes, "provenance": made})
    stale = _features_files(old) - _features_files(manifest)
    return package(manifest, {k: v for k, v in {**kept, **files}.items() if k not in stale})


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


def _features_files(manifest: Manifest) -> set[str | None]:
    variants = [variant for stage in manifest.stages for variant in stage.variants.values()]
    return {each.features for variant in variants for each in (variant, variant.opinion) if each}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
