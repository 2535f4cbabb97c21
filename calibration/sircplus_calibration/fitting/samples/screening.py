"""The table of a new calibration, from the main model's first pass over the images."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus_calibration.data.checks import check_accuracy, check_claim
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.members.training import Training, check_width, read_training
from sircplus_calibration.fitting.samples.independence import Independence, find_independent
from sircplus_calibration.fitting.samples.synthetic import synthetic_block
from sircplus_calibration.fitting.table import (
    FEWEST_ROWS,
    OUTLIER,
    PROBE,
    VALIDATION,
    Table,
    block,
    hold_out,
)
from sircplus_calibration.inputs import Inputs
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.run_log import RunLog, name_images

# Every request is compared with each outlier.
MAX_OUTLIERS = 500

_IMAGES_CHECKED_EARLY = 5_000


@dataclass(frozen=True)
class Screened:
    """The table, and the main graph's outputs for it and for --train, which can be gigabytes.

    `why_fewer` says why not all of --val counts.
    """

    table: Table
    outputs: Features
    training: Training
    why_fewer: str


class _RefusalsOnly(RunLog):
    def warn(self, message: str) -> None:
        pass


def screen(
    graph: Graph, inputs: Inputs, options: CalibrateOptions, extraction: Extraction
) -> Screened:
    """Check the model, keep one image of each unseen scene, and hold half of those out."""
    val, log, threads = inputs.val, extraction.log, extraction.backend.threads
    most = max(len(images.paths) for images in (val, inputs.train) if images)
    for network in filter(None, (inputs.main, inputs.fast)):
        check_width(network.name, network.head["weight"].shape[1], most)
    find = partial(find_independent, threads=threads, exact_only=options.independent_images)
    found = extraction.collect(graph.content, val.paths, f"{graph.title}: validation")
    if inputs.train:  # which may take hours, so a model that is plainly wrong stops before it
        some = found.rows(slice(None, None, 1 + len(found) // _IMAGES_CHECKED_EARLY))
        kept = find(some, val.labels[some.positions]).kept
        if 2 * len(kept) > len(some):
            _check_model(some.rows(kept), inputs, _RefusalsOnly())
    training = read_training(graph, inputs.train, options.bank_size, extraction)

    with log.step("Looking for near-identical images"):
        independence = find(found, val.labels[found.positions], training.seen)
    independence.report([val.paths[position] for position in found.positions], log)
    held_out = choose_hold_out(found, independence, inputs.spent)
    others = [np.setdiff1d(found.digests, found.digests[independence.kept]), training.seen.digests]
    found = found.rows(independence.kept)
    _check_model(found, inputs, log)

    paths, labels = [val.paths[at] for at in found.positions], val.labels[found.positions]
    blocks = [block(VALIDATION, paths, digests=found.digests, labels=labels, held_out=held_out)]
    if inputs.outliers:
        given = extraction.collect(graph.content, inputs.outliers, f"{graph.title}: outliers")
        usable = _usable_outliers(given, inputs.outliers, found.digests, log)
        blocks.append(block(OUTLIER, [inputs.outliers[at] for at in usable.positions]))
        others.append(given.digests)
        found = Features.join([found, usable])
    if options.fast_model is not None:  # a cascade's exit is checked on them
        blocks.append(synthetic_block(blocks[0], extraction))
    blocks.append(block(PROBE, graph.probes))
    table = Table.of(blocks, np.unique(np.concatenate(others)), training.sums.count)
    why_fewer = independence.explained() if independence.findings else ""
    return Screened(table, graph.run(table, extraction, found), training, why_fewer)


def choose_hold_out(found: Features, independence: Independence, spent: Array) -> Array:
    """Mark the hold-out among the images that count.

    `spent` has the positions of the images that chose the preprocessing. Their near copies have
    helped to shape the bundle, so they are never held out.
    """
    kept, groups = independence.kept, independence.groups
    if len(kept) < FEWEST_ROWS:
        raise UsageError(
            f"--val has only {len(kept)} distinct readable image(s). Give a few hundred."
        )
    used = groups[np.isin(found.positions, spent)]
    return hold_out(found.digests[kept], ~np.isin(groups[kept], used))


def _check_model(rows: Features, inputs: Inputs, log: RunLog) -> None:
    labels = inputs.val.labels[rows.positions]
    if (labels != UNLABELLED).any():
        check_accuracy(rows.predicted, labels, inputs.classes, log)
        check_claim(rows.predicted == labels, inputs.claim, log)


def _usable_outliers(
    found: Features, paths: list[Path], validation: Array, log: RunLog
) -> Features:
    """The distinct outliers that are not also validation images, up to `MAX_OUTLIERS`."""
    distinct = found.rows(np.unique(found.digests, return_index=True)[1])
    shared = np.isin(distinct.digests, validation)
    if shared.all():
        raise UsageError("Every image in --outliers is also in --val.")
    if shared.any():
        name_images("Also in --val", [paths[at] for at in np.sort(distinct.positions[shared])])
        log.warn(f"{shared.sum():,} image(s) in --outliers are in --val, and were ignored.")
    own = distinct.rows(~shared)
    if len(own) > MAX_OUTLIERS:
        log.note(f"Of {len(own):,} outliers, a random {MAX_OUTLIERS} are used.")
    return own.rows(slice(MAX_OUTLIERS))
