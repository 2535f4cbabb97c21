"""A new target for an existing bundle, from its stored scores."""

from datetime import UTC, datetime
from pathlib import Path

from sircplus.bundle.manifest import REPORT_FILE, ROWS_FILE
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import Rows
from sircplus.errors import UsageError
from sircplus_calibration.data.datasets import PathLike
from sircplus_calibration.fitting.operating_point import fit_operating_point, scored_variants
from sircplus_calibration.fitting.thresholds import choose_target
from sircplus_calibration.publishing import check_destination, publish
from sircplus_calibration.sealing import seal


def retarget(
    bundle: PathLike,
    *,
    out: PathLike,
    recall: float | None = None,
    coverage: float | None = None,
    max_error: float | None = None,
) -> Bundle:
    """Write a bundle with the same graphs and recipes, and thresholds for the new target."""
    if recall is coverage is max_error is None:
        raise UsageError("Give the new target: --recall, --coverage or --max-error.")
    target = choose_target(recall, coverage, max_error)
    source = Bundle.open(bundle)
    check_destination(Path(out))
    old, rows = source.manifest, Rows(**source.tensors(ROWS_FILE))
    points = {
        name: fit_operating_point(
            scored_variants(source, point), rows, target, old.precisions_tried
        )
        for name, point in old.operating_points.items()
    }
    created = datetime.now(UTC).isoformat(timespec="seconds")
    provenance = old.provenance.model_copy(update={"created": created})
    manifest = old.model_copy(
        update={"target": target, "operating_points": points, "provenance": provenance}
    )
    files = {name: source.read(name) for name in old.files if name != REPORT_FILE}
    publish(seal(manifest, files), Path(out))
    return Bundle.open(out)
