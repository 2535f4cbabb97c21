"""Which rows the new bundle has: those that stay, and those of new images."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.stats import fisher_exact

from sircplus.arrays import Array
from sircplus.bundle.manifest import Manifest
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import UNLABELLED, CalibrationRows
from sircplus.errors import UsageError
from sircplus_calibration.data.checks import check_accuracy
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.independence import Independence, find_independent
from sircplus_calibration.fitting.known_outliers import MAX_EXAMPLES
from sircplus_calibration.fitting.opinion import base_recipe
from sircplus_calibration.fitting.split import FEWEST_ROWS, FEWEST_TO_RESERVE, reserve
from sircplus_calibration.fitting.study import synthetic_from
from sircplus_calibration.fitting.sums import TrainingSums
from sircplus_calibration.fitting.training import Training
from sircplus_calibration.inputs import Images
from sircplus_calibration.renewal.base_scores import base_columns
from sircplus_calibration.renewal.offered import Offered

# Every request is compared with each of them.
MOST_OUTLIERS = 4 * MAX_EXAMPLES
_SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class Plan:
    """`rows` are those of `val` and then the stored ones that are `staying`, put in `order`.

    `has_features` says whether stored rows can be scored again. `synthetic` replaces a cascade's
    synthetic outliers. `banked` counts the images from which the bank was drawn.
    """

    rows: CalibrationRows
    staying: Array
    val: list[Path]
    order: Array
    outliers: list[Path]
    typical: Array
    synthetic: Array | None
    has_features: bool
    banked: int


@dataclass(frozen=True)
class _Counted:
    """New images that are independent of each other and of the bank."""

    paths: list[Path]
    labels: Array
    outputs: Features


def plan_rows(
    source: Bundle, offered: Offered, extraction: Extraction, *, exact_only: bool = False
) -> Plan:
    """--val replaces the stored rows. Reviewed images join them, or replace them if they differ."""
    manifest, old, log = source.manifest, source.rows(), extraction.log
    in_bank = _in_bank(source)
    seen = np.union1d(old.others, old.validation[in_bank])
    val = _count(source, offered.val, seen, extraction, exact_only, strictly=True)
    traffic = _count(source, offered.traffic, seen, extraction, exact_only, strictly=False)

    has_features = _has_features(manifest)
    staying = ~in_bank & has_features & (val is None)
    if traffic and staying.any():
        unusable = offered.needs_labels and not old.labelled
        if _outdates(traffic, source, staying, extraction) or unusable:
            staying[:] = False
    new = list(filter(None, (val, traffic)))
    if not (val or staying.any() or (traffic and len(traffic.paths) >= FEWEST_TO_RESERVE)):
        raise UsageError(
            "This bundle's validation images cannot be used again: it is of format 1, or they were "
            "very many, very few or unlabelled. Give --val too, once; the same images will do. Or "
            "label more accepted images."
        )
    if in_bank.any():
        log.note(f"{in_bank.sum():,} validation images are the bank, and count as training images.")

    paths = [path for each in new for path in each.paths]
    digests = np.concatenate([*(each.outputs.digests for each in new), old.validation[staying]])
    labels = np.concatenate([*(each.labels for each in new), old.labels[staying]])
    digests, order = np.unique(digests, return_index=True)  # a newer label wins
    if len(order) < FEWEST_ROWS:
        raise UsageError(f"Only {len(order)} validation image(s) count. Give --val a few hundred.")
    labels = np.full(len(order), UNLABELLED) if (labels == UNLABELLED).any() else labels[order]
    reserved = reserve(digests, ~np.isin(digests, old.validation[~old.reserved]))
    if new:
        count = int((order < len(paths)).sum())
        log.note(f"Validation images: {count:,} new, and {len(order) - count:,} from before.")

    examples = _new_outliers(source, offered.outliers, digests, seen, extraction)
    if not new and not examples:
        raise UsageError("Nothing here is new to the bundle, so no other was written.")
    positions = examples.positions if examples else np.arange(0)
    synthetic = None
    if len(manifest.stages) > 1 and not staying.any():
        synthetic = synthetic_from([paths[at] for at in order[~reserved]], extraction).pixels
    others = np.union1d(seen, examples.digests) if examples else seen
    return Plan(
        CalibrationRows(digests, labels, reserved, others),
        staying,
        paths,
        order,
        [offered.outliers[at] for at in positions],
        offered.typical[positions],
        synthetic,
        has_features,
        manifest.counts.training + int(in_bank.sum()),
    )


def _in_bank(source: Bundle) -> Array:
    """Without --train, the unreserved rows became the bank. They are training images now."""
    return ~source.rows().reserved & (source.manifest.counts.training == 0)


def _has_features(manifest: Manifest) -> bool:
    variants = [variant for stage in manifest.stages for variant in stage.variants.values()]
    return all(
        (each.features or not each.statistics) and (not each.opinion or each.opinion.features)
        for each in variants
    )


def _outputs(source: Bundle, paths: list[Path], what: str, extraction: Extraction) -> Features:
    main = source.manifest.stages[-1]
    graph = source.read(main.variants["fp32"].graph)
    return extraction.collect(graph, paths, f"Reading the {what}")


def _count(
    source: Bundle,
    images: Images | None,
    seen: Array,
    extraction: Extraction,
    exact_only: bool,
    *,
    strictly: bool,
) -> _Counted | None:
    """Copies are a fault in a set that someone put together, and are normal in traffic."""
    if images is None:
        return None
    found = _outputs(source, images.paths, "new images", extraction)
    labels, log = images.labels[found.positions], extraction.log

    def judged(trained_on: Array) -> Independence:
        # A bundle has no sketches of its training images, so only exact copies of those are found.
        training = Training(TrainingSums(1, 1), trained_on, found.sketches[:0], [])
        threads = extraction.backend.threads
        return find_independent(found, labels, training, threads, exact_only=exact_only)

    independence, stored, in_bank = judged(seen), source.rows().validation, _in_bank(source)
    own, banked = (
        np.isin(independence.groups, independence.groups[np.isin(found.digests, stored[rows])])
        for rows in (~in_bank, in_bank)
    )
    if (own & independence.trained_on).any():  # `seen` has the other shots of its own scenes too
        independence = judged(np.setdiff1d(seen, found.digests[own & ~banked]))
    kept = independence.kept
    if strictly:
        # The bank's half of the original images stays out, but is no fault in the set.
        rest = ~(banked & own.any())
        by_row = ("groups", "trained_on", "disputed", "classes")
        told = replace(independence, **{n: getattr(independence, n)[rest] for n in by_row})
        told.report([images.paths[at] for at in found.positions[rest]], log)
        if len(kept) and (labels != UNLABELLED).any():
            classes = Classes.of_bundle(source.manifest)
            check_accuracy(found.predicted[kept], labels[kept], classes, log)
    paths = [images.paths[at] for at in found.positions[kept]]
    return _Counted(paths, labels[kept], found.rows(kept)) if paths else None


def _outdates(traffic: _Counted, source: Bundle, staying: Array, extraction: Extraction) -> bool:
    """Whether the sample should stand alone: it is the larger, or the traffic has changed."""
    variant, rows = source.manifest.stages[-1].variants["fp32"], source.rows()
    stored = base_recipe(variant.recipe).reapply(source.scores(variant).validation)
    now = base_columns(source, variant, traffic.outputs, extraction.backend)
    before = stored["confidence"][staying]
    traits = [(before < q, now["confidence"] < q) for q in np.quantile(before, [0.05, 0.5])]
    if rows.labelled:
        right = rows.correct(stored["predicted"])[staying]
        traits.append((right, now["predicted"] == traffic.labels))
    tables = ([np.bincount(each, minlength=2) for each in pair] for pair in traits)
    changed = any(fisher_exact(table).pvalue < _SIGNIFICANCE for table in tables)

    count, finding = len(traffic.paths), "The reviewed images differ from the validation images"
    if changed and count < FEWEST_TO_RESERVE:
        extraction.log.warn(
            f"{finding}, but {count} are too few to replace them, so the target may be missed. "
            "Label more accepted images, or give --val."
        )
    elif changed:
        extraction.log.note(f"{finding}, and replace them.")
    return count >= FEWEST_TO_RESERVE and (changed or count >= staying.sum())


def _new_outliers(
    source: Bundle, paths: list[Path], validation: Array, seen: Array, extraction: Extraction
) -> Features | None:
    if not paths:
        return None
    found, log = _outputs(source, paths, "outliers", extraction), extraction.log
    found = found.rows(np.unique(found.digests, return_index=True)[1])
    if disputed := int(np.isin(found.digests, validation).sum()):
        log.warn(f"{disputed:,} outlier(s) are validation images too, and were ignored.")
    found = found.rows(~np.isin(found.digests, np.append(validation, seen)))
    had = source.manifest.counts.outliers
    room = min(MAX_EXAMPLES, MOST_OUTLIERS - had)
    if len(found) > room:
        log.warn(
            f"Of {len(found):,} new outliers, a random {room} are used. One run adds up to "
            f"{MAX_EXAMPLES}, and a bundle holds {MOST_OUTLIERS:,}."
        )
    found = found.rows(slice(room))
    log.note(f"Outliers: {len(found):,} new, and {had:,} from before.")
    return found or None
