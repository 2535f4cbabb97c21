"""A new target for an existing bundle, from its stored scores."""

from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_calibration.fitting.pipeline import Contents, fit_bundle
from sircplus_calibration.fitting.thresholds.operating_point import warn_if_cascade_is_slower
from sircplus_calibration.fitting.thresholds.targets import changed_target
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.options import RetargetOptions
from sircplus_calibration.publishing import check_destination, finish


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
    check_destination(options.out)
    settings = {**dict(old), **options.naming, "target": changed or old.target}
    provenance = {**dict(old.provenance), "made_from": old.id}
    bundle = fit_bundle(Contents.of_bundle(source), settings, provenance)
    warn_if_cascade_is_slower(bundle)
    return finish(bundle, options.out)
