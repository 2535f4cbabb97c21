"""The comparison job, from two bundles and the same images to their differences."""

from datetime import UTC, datetime

from sircplus.bundle.manifest import Manifest, Prices
from sircplus.bundle.reading import Bundle
from sircplus.classifier import SelectiveClassifier
from sircplus_calibration.evaluation import differences
from sircplus_calibration.evaluation.image_sets import read_id_set, read_ood_sets
from sircplus_calibration.evaluation.measuring import Measured, measure
from sircplus_calibration.evaluation.outputs import check_outputs, write_outputs
from sircplus_calibration.evaluation.results import BundleComparison, Flip, Side
from sircplus_calibration.evaluation.summary import set_facts
from sircplus_calibration.execution.extraction import extracting
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.option_groups import DEFAULT_ALPHA
from sircplus_calibration.options import CompareOptions
from sircplus_calibration.report.page import render
from sircplus_calibration.run_log import RunLog

_PICTURES_OF_EACH_KIND = 24


@takes(CompareOptions)
def compare(options: CompareOptions) -> BundleComparison:
    """Judge two bundles on the same images, each at its own threshold.

    The options are those of `sircplus compare`; `id` is required. A failed gate raises nothing:
    read `gate.passed`.

        compare("bundle", "new-bundle", id="data/test", ood="data/ood", max_loss=0.03)
    """
    bundles = [Bundle.open(options.old), Bundle.open(options.new)]
    log = RunLog(progress=options.progress)
    known = [read_id_set(options.id, bundle.manifest, options.images) for bundle in bundles]
    unknown = read_ood_sets(options.ood, options.noise_images, options.images)
    check_outputs(options, options.old, options.new)

    measured, sides = [], []
    with open_workers(options.device, options.ray_address) as workers:
        for bundle, images in zip(bundles, known, strict=True):
            classifier = SelectiveClassifier.from_bundle(bundle, workers.backend, options.precision)
            with extracting(bundle.manifest.preprocessing, workers, log, options) as extraction:
                measured.append(measure(classifier, [images, *unknown], extraction))
            sides.append(_side(measured[-1], log))
    old, new = measured[0].shared_with(measured[1]), measured[1].shared_with(measured[0])

    both, manifests = [old.outcomes, new.outcomes], [bundle.manifest for bundle in bundles]
    share = options.unknown_share or manifests[1].target.unknown_share or 1 - DEFAULT_ALPHA
    share *= bool(unknown)
    figures = differences.figure_changes(both, share, _prices(*manifests))
    flipped = differences.flipped_rows(both)
    found = BundleComparison(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        old=sides[0],
        new=sides[1],
        unknown_share=share,
        figures=figures,
        ood_accepted={s.name: differences.set_change(both, n) for n, s in enumerate(unknown, 1)},
        flips=[
            Flip(kind=kind, **new.image(row), old=old.answer(row), new=new.answer(row))
            for kind, rows in flipped.items()
            for row in rows
        ],
        gate=differences.release_gate(figures, options.max_loss) if options.max_loss else None,
        warnings=log.warnings,
    )

    def page() -> str:
        shown = {kind: rows[:_PICTURES_OF_EACH_KIND] for kind, rows in flipped.items()}
        pictures = {kind: list(map(new.pixels, rows)) for kind, rows in shown.items()}
        return render("comparison.html", found=found, pictures=pictures)

    write_outputs(options, found, page)
    return found


def _side(measured: Measured, log: RunLog) -> Side:
    manifest, (known, *unknown) = measured.classifier.manifest, set_facts(measured, log)
    return Side(
        bundle_id=manifest.id,
        name=manifest.name,
        note=manifest.note,
        precision=measured.classifier.precision,
        target=manifest.target,
        id_set=known,
        ood_sets=unknown,
    )


def _prices(old: Manifest, new: Manifest) -> list[Prices]:
    """Return the new bundle's prices, or else the old one's, in each bundle's class numbers."""
    owner = new if new.target.prices else old
    if not (prices := owner.target.prices):
        return []

    def renumbered(costs: dict[int, float], classes: tuple[str, ...]) -> dict[int, float]:
        named = {owner.classes[index]: cost for index, cost in costs.items()}
        same = classes == owner.classes
        return costs if same else {i: named[n] for i, n in enumerate(classes) if n in named}

    by_class = {"saying": prices.saying, "missing": prices.missing}
    return [
        prices.model_copy(update={key: renumbered(c, each.classes) for key, c in by_class.items()})
        for each in (old, new)
    ]
