"""The last step of making a bundle: its hashes, its id and its report."""

import hashlib
from collections.abc import Mapping

from sircplus.bundle.manifest import FORMAT_VERSION, REPORT_FILE, Manifest, content_id
from sircplus.bundle.reading import Bundle
from sircplus_calibration.report.calibration_report import calibration_report


def package(manifest: Manifest, files: Mapping[str, bytes]) -> Bundle:
    """A bundle in memory, ready to publish."""
    hashes = {name: _sha256(files[name]) for name in sorted(files)}
    manifest = manifest.model_copy(update={"files": hashes, "format_version": FORMAT_VERSION})
    manifest = manifest.model_copy(update={"id": content_id(manifest.model_dump(mode="json"))})
    report = calibration_report(Bundle(manifest, files)).encode()
    manifest = manifest.model_copy(update={"files": hashes | {REPORT_FILE: _sha256(report)}})
    return Bundle(manifest, {**files, REPORT_FILE: report})


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
