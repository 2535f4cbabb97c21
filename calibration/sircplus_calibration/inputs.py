"""The models and the data of one calibration, loaded and checked against each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sircplus.arrays import Array
from sircplus.errors import UsageError
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.data.checks import (
    Claim,
    check_classes_present,
    check_not_a_parent,
    check_not_one_class,
    check_value_range,
)
from sircplus_calibration.data.classes import Classes, choose_classes
from sircplus_calibration.data.datasets import Dataset, Source, pooled, read_datasets
from sircplus_calibration.graph.network import Network, build_network
from sircplus_calibration.option_groups import InputOptions
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.run_log import RunLog, logger
from sircplus_calibration.sources.input_options import Setup, resolve_setup
from sircplus_calibration.sources.loading import load_source
from sircplus_calibration.sources.source import ModelSource
from sircplus_calibration.trial.search import settle


@dataclass(frozen=True)
class Images:
    """Files with their class indices, which are all `UNLABELLED` for a set without labels."""

    paths: list[Path]
    labels: Array


@dataclass(frozen=True)
class Inputs:
    """`spent` has the positions in `val` of the images that chose the preprocessing."""

    main: Network
    fast: Network | None
    preprocessing: Preprocessing
    classes: Classes
    val: Images
    train: Images | None
    outliers: list[Path]
    spent: Array
    claim: Claim
    question: str


def load_inputs(model: object, options: CalibrateOptions, log: RunLog) -> Inputs:
    """The quick checks come first, so that a typing mistake costs no export."""
    val = read_validation(options.val, options.images, need_labels=options.coverage is None)
    train = read_datasets(options.train or (), "train", options.images)
    for dataset in train:
        check_not_a_parent(dataset)
    outliers = read_outliers(options.outliers, options.images)
    if options.value_range is None:
        check_value_range(pooled(val).paths)

    with log.step("Loading the model"):
        source = load_source(model, options.checkpoint, options.size)
        assumed = resolve_setup(source.name, source.declared, options)
        main = _network(source, assumed)
    if options.coverage is not None:
        train, val = _labelled_or_not(train, val, main, options, log)
    classes = _classes_of(main, options, train, val)
    for dataset in (*train, *val):
        check_not_one_class(dataset, classes.names)
    validation = labelled_images(val, classes)
    training = labelled_images(train, classes) if train else None
    banked = training or validation
    check_classes_present(banked.labels, classes, "--train" if training else "--val", log)

    verdict = settle(source, options, validation.paths, validation.labels, log)
    preprocessing = verdict.setup.preprocessing
    if verdict.setup != assumed:
        main = _network(source, verdict.setup)
    given = options.fast_model is not None and not options.automatic_fast_model
    fast = load_fast_model(options, main, preprocessing, log) if given else None
    claim = Claim(source.declared.accuracy, verdict.unconfirmed)
    return Inputs(
        main,
        fast,
        preprocessing,
        classes,
        validation,
        training,
        outliers,
        verdict.spent,
        claim,
        verdict.question,
    )


def read_validation(
    sources: Sequence[Source], folders: Sequence[Path], *, need_labels: bool
) -> list[Dataset]:
    """The sets of --val."""
    val = read_datasets(sources, "val", folders)
    if not val:
        raise UsageError("`val` is an empty list. Give at least one folder or CSV.")
    for dataset in val:
        if dataset.labels is None and need_labels:
            raise UsageError(
                f"{dataset.lacks_labels}. Give a folder with a subfolder for each class "
                "(if this is one class, the folder above it), or a CSV of path and label. To "
                "calibrate without labels, use --coverage."
            )
        check_not_a_parent(dataset)
    return val


def read_outliers(sources: Sequence[Source] | None, folders: Sequence[Path]) -> list[Path]:
    """The images of --outliers, whatever folders they lie in."""
    examples = read_datasets(sources or (), images=folders)
    return sorted({path for dataset in examples for path in dataset.without_labels().paths})


def labelled_images(datasets: Sequence[Dataset], classes: Classes) -> Images:
    """The images of all the sets, with each label as the output that it stands for."""
    datasets = list(map(classes.named, datasets))
    for dataset in datasets:
        classes.indices(dataset)  # so that an unknown label is blamed on its own file
    whole = pooled(datasets)
    if whole.unsorted:
        logger.warning(
            "Skipping %d image(s) that lie in no class folder, such as %r.",
            len(whole.unsorted),
            str(whole.unsorted[0]),
        )
    return Images(whole.paths, classes.indices(whole))


def _network(source: ModelSource, setup: Setup, shared: Preprocessing | None = None) -> Network:
    own = setup.preprocessing
    return build_network(source.switched(*setup.switches), own, shared or own)


def _classes_of(main: Network, options: CalibrateOptions, *sets: list[Dataset]) -> Classes:
    datasets = [pooled(parts) for parts in sets if parts]
    return choose_classes(main.class_count, options.classes, main.class_entries, datasets)


def _labelled_or_not(
    train: list[Dataset], val: list[Dataset], main: Network, options: CalibrateOptions, log: RunLog
) -> tuple[list[Dataset], list[Dataset]]:
    """--coverage takes any folder of images, whose subfolders need not be classes.

    Where most of them are, the others are mistakes, and stop the job later.
    """
    try:
        classes = _classes_of(main, options, train, val)
    except UsageError:
        if options.classes:
            raise
        classes = Classes.from_entries([str(index) for index in range(main.class_count)])

    def checked(dataset: Dataset) -> Dataset:
        known = [bool(classes.candidates(name)) for name in dataset.class_names]
        if not dataset.labels or 2 * sum(known) > len(known):
            return dataset
        log.note("The folders are not named after classes, so their images count as unlabelled.")
        return dataset.without_labels()

    return list(map(checked, train)), list(map(checked, val))


def load_fast_model(
    options: CalibrateOptions, main: Network, shared: Preprocessing, log: RunLog
) -> Network:
    """It gets the main model's pixels; what it does not declare itself is taken from there too."""
    source = load_source(options.fast_model, options.fast_checkpoint)
    declared = source.declared
    channels = declared.channels or shared.channels
    if channels not in (shared.channels, 3):  # grey can be shown to a model of colour
        raise UsageError("--fast-model must take three channels, or as many as --model.")
    declared = replace(
        declared,
        size=declared.size or shared.size,
        channels=channels,
        fit="squash",
        mean=declared.mean or shared.mean,
        std=declared.std or shared.std,
    )
    inherited = InputOptions(bgr=declared.bgr or (shared.bgr and source.declared.mean is None))
    setup = resolve_setup(source.name, declared, inherited)
    if setup.ema is False:
        log.note("--fast-checkpoint also holds EMA weights, which are not used.")
    fast = _network(source, setup, shared)
    if fast.class_count != main.class_count:
        raise UsageError(
            f"--fast-model has {fast.class_count} outputs and --model has {main.class_count}. Both "
            "must have the same classes; --fast-checkpoint loads fine-tuned weights."
        )
    return fast
