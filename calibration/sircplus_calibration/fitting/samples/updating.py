"""The table of a recalibration: the bundle's rows that stay, and those of new images."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import fisher_exact

from sircplus.arrays import Array, Tensors
from sircplus.bundle.manifest import Manifest
from sircplus.bundle.reading import Bundle
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.data.checks import check_accuracy
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.confidence.recipes import base_recipe
from sircplus_calibration.fitting.members.stored import base_columns
from sircplus_calibration.fitting.members.training import Seen
from sircplus_calibration.fitting.samples.independence import Independence, find_independent
from sircplus_calibration.fitting.samples.reviewed import Offered
from sircplus_calibration.fitting.samples.screening import MAX_OUTLIERS
from sircplus_calibration.fitting.samples.synthetic import synthetic_block
from sircplus_calibration.fitting.table import (
    FEWEST_ROWS,
    FEWEST_TO_HOLD_OUT,
    NO_ROW,
    OUTLIER,
    PROBE,
    SYNTHETIC,
    VALIDATION,
    Table,
    block,
    hold_out,
)
from sircplus_calibration.graph.probes import probe_pixels
from sircplus_calibration.inputs import Images

_MOST_OUTLIERS_IN_ALL = 4 * MAX_OUTLIERS
_SIGNIFICANCE = 0.01


def updated_table(
    source: Bundle, offered: Offered, extraction: Extraction, *, exact_only: bool = False
) -> Table:
    """Load a bundle's table, and change it by the images that were offered."""
    manifest, old, in_bank = source.manifest, source.rows(), _in_bank(source)
    seen = np.union1d(old.others, old.validation[in_bank])
    validation = _validation(source, offered, seen, extraction, exact_only)
    outliers = _new_outliers(source, offered.outliers, validation["digests"], seen, extraction)
    new = validation["carried"] == NO_ROW
    if not new.any() and not len(outliers["digests"]):
        raise UsageError("Nothing here is new to the bundle, so no other was written.")

    stored = source.scores(manifest.stages[-1].variants["fp32"])
    blocks: list[Tensors] = [validation, outliers]
    if stored.unknown and _has_features(manifest):
        blocks.append(_carried(OUTLIER, stored.unknown))
    if len(manifest.stages) > 1:
        blocks.append(
            synthetic_block(validation, extraction)
            if new.all()
            else _carried(SYNTHETIC, stored.outliers)
        )
    blocks.append(block(PROBE, probe_pixels(manifest.preprocessing)))
    trained_on = manifest.counts.training + int(in_bank.sum())
    return Table.of(blocks, np.union1d(seen, outliers["digests"]), trained_on)


def _carried(role: str, stored: Tensors) -> Tensors:
    count = len(stored["confidence"])
    return block(role, [None] * count, carried=np.arange(count))


def _validation(
    source: Bundle, offered: Offered, seen: Array, extraction: Extraction, exact_only: bool
) -> ScoreTable:
    """--val replaces the stored rows. Reviewed images join them, or replace them if they differ."""
    old, in_bank, log = source.rows(), _in_bank(source), extraction.log
    val = _count(source, offered.val, seen, extraction, exact_only, strictly=True)
    traffic = _count(source, offered.traffic, seen, extraction, exact_only, strictly=False)
    staying = ~in_bank & _has_features(source.manifest) & (val is None)
    if traffic and staying.any():
        unusable = offered.needs_labels and not old.labelled
        if _outdates(*traffic, source, staying, extraction) or unusable:
            staying[:] = False
    if not (val or staying.any() or (traffic and len(traffic[1]) >= FEWEST_TO_HOLD_OUT)):
        raise UsageError(
            "This bundle's validation images cannot be used again: it is of format 1, or they were "
            "very many, very few or unlabelled. Give --val too, once; the same images will do. Or "
            "label more accepted images."
        )
    if in_bank.any():
        log.note(f"{in_bank.sum():,} validation images are the bank, and count as training images.")

    places = np.flatnonzero(staying)
    stored = {"digests": old.validation[places], "labels": old.labels[places], "carried": places}
    new = [each[0] for each in (val, traffic) if each]
    rows = ScoreTable.join([*new, block(VALIDATION, [None] * len(places), **stored)])
    if (rows["labels"] == UNLABELLED).any():
        rows["labels"][:] = UNLABELLED
    rows = rows.rows(np.unique(rows["digests"], return_index=True)[1])  # a newer label wins
    digests, count = rows["digests"], int((rows["carried"] == NO_ROW).sum())
    if len(digests) < FEWEST_ROWS:
        raise UsageError(
            f"Only {len(digests)} validation image(s) count. Give --val a few hundred."
        )
    rows["held_out"] = hold_out(digests, ~np.isin(digests, old.validation[~old.held_out]))
    if new:
        log.note(f"Validation images: {count:,} new, and {len(digests) - count:,} from before.")
    return rows


def _in_bank(source: Bundle) -> Array:
    """Without --train, the fitting rows became the bank. They are training images now."""
    return ~source.rows().held_out & (source.manifest.counts.training == 0)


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
) -> tuple[Tensors, Features] | None:
    """The rows and the outputs of the images that are independent of each other and of the bank.

    Copies are a fault in a set that someone put together, and are normal in traffic.
    """
    if images is None:
        return None
    found = _outputs(source, images.paths, "new images", extraction)
    labels, log = images.labels[found.positions], extraction.log

    def judged(trained_on: Array) -> Independence:
        training, threads = Seen.of_digests(trained_on), extraction.backend.threads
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
    rows = block(VALIDATION, paths, digests=found.digests[kept], labels=labels[kept])
    return (rows, found.rows(kept)) if paths else None


def _outdates(
    traffic: Tensors, outputs: Features, source: Bundle, staying: Array, extraction: Extraction
) -> bool:
    """Whether the sample should stand alone: it is the larger, or the traffic has changed."""
    variant, rows = source.manifest.stages[-1].variants["fp32"], source.rows()
    stored = base_recipe(variant.recipe).reapply(source.scores(variant).validation)
    now = base_columns(source, variant, outputs, extraction.backend)
    before = stored["confidence"][staying]
    traits = [(before < q, now["confidence"] < q) for q in np.quantile(before, [0.05, 0.5])]
    if rows.labelled:
        right = rows.correct(stored["predicted"])[staying]
        traits.append((right, now["predicted"] == traffic["labels"]))
    tables = ([np.bincount(each, minlength=2) for each in pair] for pair in traits)
    changed = any(fisher_exact(table).pvalue < _SIGNIFICANCE for table in tables)

    count, finding = len(outputs), "The reviewed images differ from the validation images"
    if changed and count < FEWEST_TO_HOLD_OUT:
        extraction.log.warn(
            f"{finding}, but {count} are too few to replace them, so the target may be missed. "
            "Label more accepted images, or give --val."
        )
    elif changed:
        extraction.log.note(f"{finding}, and replace them.")
    return count >= FEWEST_TO_HOLD_OUT and (changed or count >= staying.sum())


def _new_outliers(
    source: Bundle, roles: dict[Path, str], validation: Array, seen: Array, extraction: Extraction
) -> Tensors:
    if not (paths := list(roles)):
        return block(OUTLIER, [])
    found, log = _outputs(source, paths, "outliers", extraction), extraction.log
    found = found.rows(np.unique(found.digests, return_index=True)[1])
    if disputed := int(np.isin(found.digests, validation).sum()):
        log.warn(f"{disputed:,} outlier(s) are validation images too, and were ignored.")
    found = found.rows(~np.isin(found.digests, np.append(validation, seen)))
    had = source.manifest.counts.outliers
    room = min(MAX_OUTLIERS, _MOST_OUTLIERS_IN_ALL - had)
    if len(found) > room:
        log.warn(
            f"Of {len(found):,} new outliers, a random {room} are used. One run adds up to "
            f"{MAX_OUTLIERS}, and a bundle holds {_MOST_OUTLIERS_IN_ALL:,}."
        )
    found = found.rows(slice(room))
    log.note(f"Outliers: {len(found):,} new, and {had:,} from before.")
    kept = [paths[at] for at in found.positions]
    return block(np.array([roles[path] for path in kept], str), kept, digests=found.digests)
