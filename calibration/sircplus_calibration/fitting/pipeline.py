"""The one fit, from members' scores and a target to a bundle. Every job that writes one ends so."""

import hashlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from sircplus.bundle.manifest import FORMAT_VERSION, Manifest, Provenance, content_id
from sircplus.bundle.reading import Bundle
from sircplus_calibration.fitting.contents import Contents
from sircplus_calibration.fitting.thresholds.alternatives import fit_alternatives
from sircplus_calibration.fitting.thresholds.operating_point import (
    fit_operating_point,
    warn_if_rough,
)
from sircplus_calibration.run_log import RunLog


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
