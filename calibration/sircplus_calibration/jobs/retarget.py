"""A new target for an existing bundle, from its stored scores."""

from datetime import UTC, datetime

from sircplus.bundle.manifest import REPORT_FILE, Manifest, Target
from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.declaring import takes
from sircplus_calibration.fitting.operating_point import fit_operating_point
from sircplus_calibration.fitting.targets import choose_target
from sircplus_calibration.options import RetargetOptions
from sircplus_calibration.packaging import package
from sircplus_calibration.publishing import check_destination, publish
from sircplus_calibration.run_log import logger


@takes(RetargetOptions)
def retarget(options: RetargetOptions) -> Bundle:
    """Write a bundle with the same graphs and recipes, and thresholds for the new target.

    With `always_review` or `one_threshold` alone, the rest of the bundle's target stays.
    """
    source = Bundle.open(options.bundle)
    old, rows = source.manifest, source.rows()
    target = _new_target(options, old)
    check_destination(options.out)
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


def _new_target(options: RetargetOptions, old: Manifest) -> Target:
    target = choose_target(options, Classes.of_bundle(old), default=old.target)
    values = (options.recall, options.coverage, options.max_error, options.cost_wrong)
    if not any((*values, options.always_review, options.one_threshold)):
        raise UsageError(
            "Give the new target: --recall, --coverage, --max-error, or --cost-wrong and "
            "--cost-review."
        )
    if freed := [old.classes[i] for i in old.target.always_review if i not in target.always_review]:
        logger.warning(
            "No longer always reviewed: %s. Repeat --always-review to keep that.", ", ".join(freed)
        )
    return target
