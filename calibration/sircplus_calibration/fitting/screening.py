"""The main model's pass over --val and --train, which settles the validation images that count."""

from functools import partial

from sircplus.bundle.stored_scores import UNLABELLED
from sircplus_calibration.data.checks import check_accuracy, check_claim
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.independence import find_independent
from sircplus_calibration.fitting.scatter import check_width
from sircplus_calibration.fitting.split import Split, split_validation
from sircplus_calibration.fitting.training import Training, read_training
from sircplus_calibration.inputs import Inputs
from sircplus_calibration.run_log import RunLog

_IMAGES_CHECKED_EARLY = 5_000


class _RefusalsOnly(RunLog):
    def warn(self, message: str) -> None:
        pass


def screen(
    inputs: Inputs, bank_size: int, extraction: Extraction, *, exact_only: bool = False
) -> tuple[Split, Features, Training]:
    """The split, and the main model's fp32 outputs for its images and for --train."""
    main, val, log, threads = inputs.main, inputs.val, extraction.log, extraction.backend.threads
    most = max(len(images.paths) for images in (val, inputs.train) if images)
    for network in filter(None, (main, inputs.fast)):
        check_width(network.name, network.head["weight"].shape[1], most)
    find = partial(find_independent, threads=threads, exact_only=exact_only)
    title = f"{main.name}, fp32"
    features = extraction.collect(main.graph, val.paths, f"{title}: validation")
    if inputs.train:  # which may take hours, so a model that is plainly wrong stops before it
        some = features.rows(slice(None, None, 1 + len(features) // _IMAGES_CHECKED_EARLY))
        kept = find(some, val.labels[some.positions]).kept
        if 2 * len(kept) > len(some):
            _check_model(some.rows(kept), inputs, _RefusalsOnly())
    training = read_training(inputs.train, main, main.graph, title, bank_size, extraction)

    with log.step("Looking for near-identical images"):
        independence = find(features, val.labels[features.positions], training)
    independence.report([val.paths[position] for position in features.positions], log)
    split = split_validation(features, val.labels, independence, inputs.spent)
    validation = features.rows(independence.kept)
    _check_model(validation, inputs, log)
    return split, validation, training


def _check_model(rows: Features, inputs: Inputs, log: RunLog) -> None:
    labels = inputs.val.labels[rows.positions]
    if (labels != UNLABELLED).any():
        check_accuracy(rows.predicted, labels, inputs.classes, log)
        check_claim(rows.predicted == labels, inputs.claim, log)
