"""The recalibration job, from a bundle and new images to a better bundle."""

from sircplus.backends.base import Backend
from sircplus.bundle.manifest import Manifest
from sircplus.bundle.reading import Bundle
from sircplus.classifier import SelectiveClassifier
from sircplus.errors import BundleError
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.execution.extraction import extracting
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.fitting.members.stored import refit_lineups
from sircplus_calibration.fitting.pipeline import Contents, fit_bundle
from sircplus_calibration.fitting.samples.reviewed import read_offered
from sircplus_calibration.fitting.samples.updating import updated_table
from sircplus_calibration.fitting.table import Table
from sircplus_calibration.fitting.thresholds.operating_point import warn_if_cascade_is_slower
from sircplus_calibration.fitting.thresholds.targets import changed_target
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.options import RecalibrateOptions
from sircplus_calibration.publishing import check_destination, finish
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
            table = updated_table(source, offered, extraction, exact_only=independent)
            lineups = refit_lineups(source, table, extraction)
            contents = Contents.of_lineups(lineups, len(log.unreadable))
    _warn_if_unused(old, table, log)

    settings = {**dict(old), **options.naming, "target": target, "independent_images": independent}
    provenance = {**dict(old.provenance), "made_from": old.id, "warnings": _inherited(old)}
    bundle = fit_bundle(contents, settings, provenance, log)
    warn_if_cascade_is_slower(bundle)
    return finish(bundle, options.out)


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


def _warn_if_unused(old: Manifest, table: Table, log: RunLog) -> None:
    recipe = old.stages[-1].variants["fp32"].recipe
    if (table.outliers & table.new).any() and recipe.secondaries is None:
        log.warn(
            f"The bundle serves {recipe} alone, which outliers cannot change. To refuse images "
            "like them, calibrate without --score."
        )
