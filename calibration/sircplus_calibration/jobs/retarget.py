"""A new target for an existing bundle, from its stored scores."""

from datetime import UTC, datetime

from sircplus.bundle.manifest import REPORT_FILE
from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_calibration.declaring import takes
from sircplus_calibration.fitting.operating_point import fit_operating_point
from sircplus_calibration.fitting.thresholds import choose_target
from sircplus_calibration.options import RetargetOptions
from sircplus_calibration.packaging import package
from sircplus_calibration.publishing import check_destination, publish


@takes(RetargetOptions)
def retarget(options: RetargetOptions) -> Bundle:
    """Write a bundle with the same graphs and recipes, and thresholds for the new target."""
    if options.recall is options.coverage is options.max_error is None:
        raise UsageError("Give the new target: --recall, --coverage or --max-error.")
    target = choose_target(options.recall, options.coverage, options.max_error)
    source = Bundle.open(options.bundle)
    check_destination(options.out)
    old, rows = source.manifest, source.rows()
    points = {
        name: fit_operating_point(source.scored_variants(point), rows, target, old.precisions_tried)
        for name, point in old.operating_points.items()
    }
    created = datetime.now(UTC).isoformat(timespec="seconds")
    provenance = old.provenance.model_copy(update={"created": created})
    manifest = old.model_copy(
        update={"target": target, "operating_points": points, "provenance": provenance}
    )
    files = {name: source.read(name) for name in old.files if name != REPORT_FILE}
    publish(package(manifest, files), options.out)
    return Bundle.open(options.out)
