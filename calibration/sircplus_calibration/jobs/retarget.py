"""A new target for an existing bundle, from its stored scores."""

from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_calibration.fitting.operating_point import (
    fit_operating_points,
    warn_if_cascade_is_slower,
)
from sircplus_calibration.fitting.targets import changed_target
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.options import RetargetOptions
from sircplus_calibration.packaging import derived
from sircplus_calibration.publishing import check_destination, publish


@takes(RetargetOptions)
def retarget(options: RetargetOptions) -> Bundle:
    """Write a bundle with the same graphs and recipes, and thresholds for the new target.

    With `always_review`, `one_threshold`, `name` or `note` alone, the rest of the target stays.
    """
    source = Bundle.open(options.bundle)
    old = source.manifest
    changed = changed_target(options, old)
    if not changed and not options.naming:
        raise UsageError(
            "Give the new target: --recall, --coverage, --max-error, or --cost-wrong and "
            "--cost-review."
        )
    target = changed or old.target
    check_destination(options.out)
    points = fit_operating_points(source, target)
    changes = {"target": target, "operating_points": points, **options.naming}
    bundle = derived(source, changes, {})
    warn_if_cascade_is_slower(bundle)
    publish(bundle, options.out)
    return Bundle.open(options.out)
