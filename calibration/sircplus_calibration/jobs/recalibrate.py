"""The recalibration job, from a bundle and new images to a better bundle."""

import safetensors.numpy

from sircplus.backends.base import Backend
from sircplus.bundle.manifest import ROWS_FILE, Manifest
from sircplus.bundle.reading import Bundle
from sircplus.classifier import SelectiveClassifier
from sircplus.errors import BundleError
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.execution.extraction import extracting
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.fitting.operating_point import (
    fit_operating_points,
    warn_if_cascade_is_slower,
    warn_if_rough,
)
from sircplus_calibration.fitting.targets import changed_target
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.options import RecalibrateOptions
from sircplus_calibration.packaging import derived
from sircplus_calibration.publishing import check_destination, publish
from sircplus_calibration.renewal.offered import read_offered
from sircplus_calibration.renewal.plan import Plan, plan_rows
from sircplus_calibration.renewal.refitting import refit_stages
from sircplus_calibration.run_log import RunLog

_INHERITED = "From an earlier run: "


@takes(RecalibrateOptions)
def recalibrate(options: RecalibrateOptions) -> Bundle:
    """Write a bundle with the same graphs, bank and options, fitted on what is new.

    The options are those of `sircplus recalibrate`; `out` is required.

        recalibrate("bundle", review="review", out="new-bundle")
    """
    source, log = Bundle.open(options.bundle), RunLog(progress=options.progress)
    old = source.manifest
    target = changed_target(options, old) or old.target
    independent = options.independent_images or old.independent_images
    check_destination(options.out)
    offered = read_offered(options, Classes.of_bundle(old), target, log)

    with open_workers(options.device, options.ray_address) as workers:
        _check_arithmetic(source, workers.backend)
        with extracting(old.preprocessing, workers, log, options) as extraction:
            plan = plan_rows(source, offered, extraction, exact_only=independent)
            stages, files = refit_stages(source, plan, extraction)
    files[ROWS_FILE] = safetensors.numpy.save(vars(plan.rows))

    refitted = Bundle(old.model_copy(update={"stages": stages}), {**source.sources, **files})
    points = fit_operating_points(refitted, target)
    _warn_if_unused(old, plan, log)
    warn_if_rough(points["fp32"], len(plan.order), log)

    counts = {
        "validation": len(plan.order),
        "reserved": int(plan.rows.reserved.sum()),
        "training": plan.banked,
        "outliers": old.counts.outliers + len(plan.outliers),
        "unreadable": len(log.unreadable),
    }
    changes = {"target": target, "stages": stages, "operating_points": points, **options.naming}
    changes["independent_images"] = independent
    changes["counts"] = old.counts.model_copy(update=counts)
    messages = {"notes": tuple(log.notes), "warnings": (*log.warnings, *_inherited(old))}
    bundle = derived(source, changes, files, **messages)
    warn_if_cascade_is_slower(bundle)
    publish(bundle, options.out)
    return Bundle.open(options.out)


def _check_arithmetic(source: Bundle, backend: Backend) -> None:
    """New scores are mixed with stored ones, so both must come from the same arithmetic."""
    for precision in source.manifest.operating_points:
        try:
            SelectiveClassifier(source, precision, backend)
        except BundleError as error:
            raise BundleError(
                f"The bundle's {precision} variant fails here. {error} Recalibrate on the kind of "
                "hardware that serves it."
            ) from error


def _inherited(old: Manifest) -> list[str]:
    """Calibration's warnings may be about the model, so they stay, marked as such."""
    warnings = old.provenance.warnings
    marked = [each for each in warnings if each.startswith(_INHERITED)]
    return marked or [_INHERITED + each for each in warnings]


def _warn_if_unused(old: Manifest, plan: Plan, log: RunLog) -> None:
    recipe = old.stages[-1].variants["fp32"].recipe
    if plan.outliers and recipe.secondaries is None:
        log.warn(
            f"The bundle serves {recipe} alone, which outliers cannot change. To refuse images "
            "like them, calibrate without --score."
        )
