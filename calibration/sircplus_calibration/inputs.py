"""The models and the data of one calibration, loaded and checked against each other."""

from dataclasses import dataclass, replace
from pathlib import Path

from sircplus.arrays import Array
from sircplus.errors import UsageError
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.data.checks import (
    check_classes_present,
    check_not_a_parent,
    check_not_one_class,
    check_value_range,
)
from sircplus_calibration.data.classes import Classes, choose_classes
from sircplus_calibration.data.datasets import Dataset, read_dataset
from sircplus_calibration.graph.network import Network, build_network
from sircplus_calibration.options import CalibrateOptions, InputOptions
from sircplus_calibration.run_log import RunLog, logger
from sircplus_calibration.sources.input_options import (
    resolve_preprocessing,
    warn_of_other_levels,
)
from sircplus_calibration.sources.loading import load_source


@dataclass(frozen=True)
class Images:
    """Files with their class indices, which are all `UNLABELLED` for a set without labels."""

    paths: list[Path]
    labels: Array


@dataclass(frozen=True)
class Inputs:
    main: Network
    fast: Network | None
    preprocessing: Preprocessing
    classes: Classes
    val: Images
    train: Images | None
    outliers: list[Path]


def load_inputs(model: object, options: CalibrateOptions, log: RunLog) -> Inputs:
    """The quick checks come first, so that a typing mistake costs no export."""
    val = read_dataset(options.val)
    if val.labels is None and options.coverage is None:
        raise UsageError(
            f"{val.source} has no labels. Give a folder with a subfolder for each class (if this "
            "is one class, the folder above it), or a CSV of path and label. To calibrate without "
            "labels, use --coverage."
        )
    train = read_dataset(options.train) if options.train else None
    datasets = [dataset for dataset in (train, val) if dataset]
    for dataset in datasets:
        check_not_a_parent(dataset)
    outliers = read_dataset(options.outliers).without_labels().paths if options.outliers else []
    if options.value_range is None:
        check_value_range(val.paths)

    with log.step("Loading the model"):
        source = load_source(model, options.checkpoint, options.size)
        preprocessing = resolve_preprocessing(source.name, source.declared, options)
        main = build_network(source, preprocessing, preprocessing)
        fast = _load_fast_model(options, main, preprocessing)
    warn_of_other_levels(source.name, source.declared, preprocessing, log)

    if options.coverage is not None:
        datasets = _labelled_or_not(datasets, main, options, log)
    classes = choose_classes(main.class_count, options.classes, main.class_entries, datasets)
    for dataset in datasets:
        check_not_one_class(dataset, classes.names)
    *training, validation = (labelled_images(dataset, classes) for dataset in datasets)
    banked = training[0] if training else validation
    check_classes_present(banked.labels, classes, "--train" if training else "--val", log)
    return Inputs(
        main, fast, preprocessing, classes, validation, next(iter(training), None), outliers
    )


def labelled_images(dataset: Dataset, classes: Classes) -> Images:
    if dataset.unsorted:
        logger.warning(
            "Skipping %d image(s) that lie in no class folder, such as %r.",
            len(dataset.unsorted),
            str(dataset.unsorted[0]),
        )
    return Images(dataset.paths, classes.indices(dataset))


def _labelled_or_not(
    datasets: list[Dataset], main: Network, options: CalibrateOptions, log: RunLog
) -> list[Dataset]:
    """--coverage takes any folder of images, whose subfolders need not be classes."""
    try:
        classes = choose_classes(main.class_count, options.classes, main.class_entries, datasets)
    except UsageError:
        if options.classes:
            raise
        classes = Classes.from_entries([str(index) for index in range(main.class_count)])
    checked = []
    for dataset in datasets:
        if dataset.labels and not all(map(classes.candidates, dataset.class_names)):
            log.warn("The folders' names are not all classes, so their images count as unlabelled.")
            dataset = dataset.without_labels()
        checked.append(dataset)
    return checked


def _load_fast_model(
    options: CalibrateOptions, main: Network, shared: Preprocessing
) -> Network | None:
    """It gets the main model's pixels; what it does not declare itself is taken from there too."""
    if options.fast_model is None:
        return None
    source = load_source(options.fast_model, options.fast_checkpoint)
    declared = source.declared
    if declared.channels not in (None, shared.channels):
        raise UsageError("--fast-model must take as many channels as --model.")
    declared = replace(
        declared,
        size=declared.size or shared.size,
        channels=shared.channels,
        fit="squash",
        mean=declared.mean or shared.mean,
        std=declared.std or shared.std,
    )
    inherited = InputOptions(bgr=shared.bgr and source.declared.mean is None)
    fast = build_network(source, resolve_preprocessing(source.name, declared, inherited), shared)
    if fast.class_count != main.class_count:
        raise UsageError(
            f"--fast-model has {fast.class_count} outputs and --model has {main.class_count}. Both "
            "must have the same classes; --fast-checkpoint loads fine-tuned weights."
        )
    return fast
