"""The comparison job, from two bundles and the same images to their differences."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.manifest import Manifest, Prices
from sircplus.bundle.reading import Bundle
from sircplus.classifier import SelectiveClassifier
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.evaluation import differences
from sircplus_calibration.evaluation.image_sets import ImageSet, as_text, read_id_set, read_ood_sets
from sircplus_calibration.evaluation.measuring import Measurer
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.evaluation.outputs import check_outputs, write_output
from sircplus_calibration.evaluation.results import Answer, BundleComparison, Flip, FlipKind, Side
from sircplus_calibration.evaluation.summary import set_facts
from sircplus_calibration.execution.extraction import extracting
from sircplus_calibration.execution.tasks import Workers
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.option_groups import DEFAULT_ALPHA
from sircplus_calibration.options import CompareOptions
from sircplus_calibration.report.page import render
from sircplus_calibration.run_log import RunLog

_PICTURES_OF_EACH_KIND = 24


@dataclass(frozen=True)
class _Judged:
    """One bundle's answers. `positions` are within each row's set."""

    manifest: Manifest
    side: Side
    outcomes: Outcomes
    positions: Array

    @property
    def keys(self) -> Array:
        keys: Array = (self.outcomes.sets.astype(np.int64) << 32) + self.positions
        return keys

    def shared_with(self, other: "_Judged") -> "_Judged":
        """Keep the images that both bundles read. One's preprocessing alone may refuse some."""
        rows, own = np.isin(self.keys, other.keys), self.outcomes
        stages = [ScoreTable(stage).rows(rows) for stage in own.stages]
        outcomes = Outcomes(own.point, stages, own.sets[rows], own.labels[rows])
        return replace(self, outcomes=outcomes, positions=self.positions[rows])

    def answer(self, row: int) -> Answer:
        decisions = self.outcomes.decisions
        return Answer(
            accepted=decisions.accepted[row].item(),
            predicted=self.manifest.classes[decisions.predicted[row]],
            confidence=decisions.confidence[row].item(),
            threshold=decisions.threshold[row].item(),
        )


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
    for path in (options.old, options.new):
        check_outputs([file for file in (options.json, options.html) if file], path)

    with open_workers(options.device, options.ray_address) as workers:
        old, new = (
            _judge(bundle, [images, *unknown], options, workers, log)
            for bundle, images in zip(bundles, known, strict=True)
        )
    old, new = old.shared_with(new), new.shared_with(old)

    both, sets = [old.outcomes, new.outcomes], [known[1], *unknown]
    share = options.unknown_share or new.manifest.target.unknown_share or 1 - DEFAULT_ALPHA
    share *= bool(unknown)
    figures = differences.figure_changes(both, share, _prices(old.manifest, new.manifest))
    flipped = differences.flipped_rows(both)
    found = BundleComparison(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        old=old.side,
        new=new.side,
        unknown_share=share,
        figures=figures,
        ood_accepted={s.name: differences.set_change(both, n) for n, s in enumerate(unknown, 1)},
        flips=[_flip(kind, row, old, new, sets) for kind in flipped for row in flipped[kind]],
        gate=differences.release_gate(figures, options.max_loss) if options.max_loss else None,
        warnings=log.warnings,
    )

    if options.json:
        write_output(options.json, found.model_dump_json(indent=1) + "\n")
    if options.html:
        pictures = {
            kind: [
                sets[both[1].sets[row]].pixels(int(new.positions[row]), new.manifest.preprocessing)
                for row in rows[:_PICTURES_OF_EACH_KIND]
            ]
            for kind, rows in flipped.items()
        }
        write_output(options.html, render("comparison.html", found=found, pictures=pictures))
    return found


def _judge(
    bundle: Bundle, sets: list[ImageSet], options: CompareOptions, workers: Workers, log: RunLog
) -> _Judged:
    manifest = bundle.manifest
    classifier = SelectiveClassifier.from_bundle(bundle, workers.backend, options.precision)
    with extracting(manifest.preprocessing, workers, log, options) as extraction:
        measured = Measurer(classifier, extraction).measure(sets)
    known, *unknown = set_facts(sets, measured, classifier.rows, log)
    side = Side(
        bundle_id=manifest.id,
        name=manifest.name,
        note=manifest.note,
        precision=classifier.precision,
        target=manifest.target,
        id_set=known,
        ood_sets=unknown,
    )
    return _Judged(manifest, side, measured.outcomes, measured.positions)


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


def _flip(kind: FlipKind, row: int, old: _Judged, new: _Judged, sets: list[ImageSet]) -> Flip:
    outcomes = new.outcomes
    images = sets[outcomes.sets[row]]
    return Flip(
        kind=kind,
        set=images.name,
        path=as_text(images.paths[new.positions[row]]) if images.paths else None,
        label=new.manifest.classes[outcomes.labels[row]] if outcomes.inside[row] else None,
        old=old.answer(row),
        new=new.answer(row),
    )
