"""The calibration job, from a model and its images to a published bundle."""

import sys
from datetime import UTC, datetime
from importlib.metadata import version

import safetensors.numpy
from threadpoolctl import threadpool_limits

from sircplus.backends.base import Precision
from sircplus.backends.onnx_runtime import ort
from sircplus.bundle.manifest import (
    PROBES_FILE,
    ROWS_FILE,
    Counts,
    Manifest,
    Provenance,
    Stage,
    Target,
)
from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_calibration.data.checks import check_accuracy
from sircplus_calibration.declaring import takes
from sircplus_calibration.execution.cache import FeatureCache
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.fitting.faster_variant import FasterVariants
from sircplus_calibration.fitting.operating_point import fit_operating_point
from sircplus_calibration.fitting.score_names import parse_score
from sircplus_calibration.fitting.split import split_validation
from sircplus_calibration.fitting.thresholds import choose_target
from sircplus_calibration.fitting.variant import FittedVariant, VariantFitter
from sircplus_calibration.inputs import Inputs, load_inputs
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.packaging import package
from sircplus_calibration.publishing import check_destination, publish
from sircplus_calibration.run_log import RunLog

# For each precision that can be served, a variant of every stage.
Lineups = dict[Precision, list[FittedVariant]]

_WIDE_INTERVAL = 0.1


@takes(CalibrateOptions)
def calibrate(settings: CalibrateOptions) -> Bundle:
    """Fit a model's statistics and threshold, and write the bundle.

    `model` is a `torch.nn.Module`, or whatever `sircplus calibrate --model` takes. The options
    are the fields of `CalibrateOptions`; `val` and `out` are required.

        calibrate(net, val="data/val", out="bundle", input_size=224, resize=256, mean=0.5, std=0.5)
    """
    target = choose_target(settings.recall, settings.coverage, settings.max_error)
    if settings.score and parse_score(settings.score).secondaries is None and settings.outliers:
        raise UsageError(
            "--outliers adds a secondary score to SIRC+, and --score names a single one. Omit "
            "--score, or name a combination such as entropy+knn."
        )
    check_destination(settings.out)

    log = RunLog(progress=settings.progress)
    cache = FeatureCache(settings.cache) if settings.cache else None
    with open_workers(settings.device, settings.ray_address) as workers:
        inputs = load_inputs(settings.model, settings, log)
        extraction = Extraction(inputs.preprocessing, workers, log, cache, settings.max_unreadable)
        with threadpool_limits(1, user_api="blas"):  # the work is spread over threads already
            bundle = _fit_bundle(inputs, extraction, settings, target)
    if cache:
        cache.trim()
    publish(bundle, settings.out)
    return Bundle.open(settings.out)


def _fit_bundle(
    inputs: Inputs, extraction: Extraction, options: CalibrateOptions, target: Target
) -> Bundle:
    main, log = inputs.main, extraction.log
    features = extraction.collect(main.graph, inputs.val.paths, f"{main.name}, fp32: validation")
    split = split_validation(features, inputs.val.labels, log)
    fitter = VariantFitter(inputs, split, extraction, options)
    validation = split.align(features)
    assert validation is not None
    del features
    if fitter.rows.labelled:
        check_accuracy(validation.predicted, split.labels, inputs.classes, log)
    exact = fitter.fit(main, main.graph, "fp32", validation)
    del validation

    faster = FasterVariants(fitter, target)
    tried = 2 if faster.precision else 1
    fit_operating_point([exact], fitter.rows, target, tried)  # refuses early, if it must
    faster.time(exact)
    lineups: Lineups = {"fp32": [exact]}
    if faster.precision and (variant := faster.of_main(exact, faster.precision)):
        lineups[faster.precision] = [variant]
    if inputs.fast:
        _add_fast_stage(lineups, faster)
    return _assemble(lineups, faster, tried)


def _add_fast_stage(lineups: Lineups, faster: FasterVariants) -> None:
    fitter, network = faster.fitter, faster.fitter.inputs.fast
    assert network is not None
    validation = fitter.validate(network, network.graph, "fp32")
    if validation is None:
        raise UsageError("--fast-model gives NaN or infinite outputs on --val.")
    agreement = (validation.predicted == lineups["fp32"][0].scores.validation["predicted"]).mean()
    if agreement < 0.25:
        raise UsageError(
            f"--fast-model agrees with --model on only {agreement:.0%} of --val. Both must have "
            "the same classes in the same order."
        )
    exact = fitter.fit(network, network.graph, "fp32", validation)
    faster.time(exact)
    for precision, (main,) in list(lineups.items()):
        first = exact if precision == "fp32" else faster.of_fast(network, exact, main)
        lineups[precision] = [first, main]
        if faster.cascade_milliseconds(first, main) >= faster.milliseconds[main.variant.graph]:
            fitter.log.warn(
                f"In {precision}, the fast model cannot answer enough images to save time. "
                "Calibrate without --fast-model, or try another one."
            )


def _assemble(lineups: Lineups, faster: FasterVariants, tried: int) -> Bundle:
    fitter = faster.fitter
    inputs, rows, log = fitter.inputs, fitter.rows, fitter.log
    points = {
        precision: fit_operating_point(lineup, rows, faster.target, tried)
        for precision, lineup in lineups.items()
    }
    expected = points["fp32"].expected.rejection_rate
    if expected.high - expected.low > _WIDE_INTERVAL:
        log.warn(
            f"With {len(rows.labels):,} validation images the threshold is rough: the rejection "
            f"rate may be anywhere from {expected.low:.0%} to {expected.high:.0%}. A few hundred "
            "images make it steady."
        )
    files = {
        PROBES_FILE: safetensors.numpy.save({"pixels": fitter.probes}),
        ROWS_FILE: safetensors.numpy.save(vars(rows)),
    }
    stages = []
    networks = [network for network in (inputs.fast, inputs.main) if network]
    for network, variants in zip(networks, zip(*lineups.values(), strict=True), strict=True):
        stages.append(
            Stage(model=network.name, variants={v.precision: v.variant for v in variants})
        )
        for variant in variants:
            files |= variant.files
    exact = lineups["fp32"][-1]
    libraries = ["sircplus", "numpy", "onnx", "pillow", "pillow-heif", "faiss-cpu"]
    libraries += [name for name in ("torch", "torchvision", "timm") if name in sys.modules]
    manifest = Manifest(
        classes=inputs.classes.names,
        class_aliases=inputs.classes.aliases,
        preprocessing=inputs.preprocessing,
        target=faster.target,
        stages=tuple(stages),
        operating_points=points,
        precisions_tried=tried,
        counts=Counts(
            validation=len(rows.labels),
            reserved=int(rows.reserved.sum()),
            training=exact.training_rows,
            bank=exact.bank_rows,
            outliers=exact.known_rows,
            unreadable=len(fitter.extraction.unreadable),
        ),
        provenance=Provenance(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            libraries={name: version(name) for name in libraries}
            | {"onnxruntime": ort.__version__},
            device=fitter.extraction.workers.backend.name,
            milliseconds_per_image={
                graph: round(time, 3)
                for graph, time in faster.milliseconds.items()
                if graph in files
            },
            notes=tuple(log.notes),
            warnings=tuple(log.warnings),
        ),
    )
    return package(manifest, files)
