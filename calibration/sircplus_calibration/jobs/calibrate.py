"""The calibration job, from a model and its images to a published bundle."""

import sys
from importlib.metadata import version

import numpy as np

from sircplus.arrays import Array
from sircplus.backends.onnx_runtime import ort
from sircplus.bundle.manifest import Target
from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus.images.preprocessing import pixel_libraries
from sircplus_calibration.execution.extraction import Extraction, extracting
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.fitting.confidence.recipes import base_recipe, parse_score
from sircplus_calibration.fitting.context import Context
from sircplus_calibration.fitting.members.classifier import FittedClassifier, fit_classifier
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.members.lineup import Lineup, Lineups
from sircplus_calibration.fitting.pipeline import Contents, fit_bundle
from sircplus_calibration.fitting.samples.screening import screen
from sircplus_calibration.fitting.second_opinion import (
    choose_opinion,
    faster_opinion,
    plan_opinion,
    with_faster_opinion,
)
from sircplus_calibration.fitting.speed.automatic import automatic_cascades
from sircplus_calibration.fitting.speed.cascade import given_cascades, load_candidates
from sircplus_calibration.fitting.speed.precision import faster_precision, in_each_precision
from sircplus_calibration.fitting.thresholds.guarantee import UnreachableTargetError
from sircplus_calibration.fitting.thresholds.operating_point import fit_operating_point
from sircplus_calibration.fitting.thresholds.targets import choose_target
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.probes import probe_pixels
from sircplus_calibration.inputs import Inputs, load_inputs
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.publishing import check_destination, finish
from sircplus_calibration.run_log import RunLog, logger

_ORDINARY_QUANTILE = 0.25


@takes(CalibrateOptions)
def calibrate(options: CalibrateOptions) -> Bundle:
    """Fit a model's statistics and threshold, and write the bundle.

    `model` is a `torch.nn.Module`, or whatever `sircplus calibrate --model` takes. The keywords
    are the command's options; `val` and `out` are required.

        calibrate(net, val="data/val", out="bundle", input_size=224, resize=256, mean=0.5, std=0.5)
    """
    choose_target(options, None)  # refuses before the model is loaded, if it must
    _check_score(options)
    check_destination(options.out)
    log = RunLog(progress=options.progress)
    with open_workers(options.device, options.ray_address) as workers:
        inputs = load_inputs(options.model, options, log)
        target = choose_target(options, inputs.classes)
        with extracting(inputs.preprocessing, workers, log, options) as extraction:
            bundle = _steps(options, target, inputs, extraction)
    return finish(bundle, options.out)


def _steps(
    options: CalibrateOptions, target: Target, inputs: Inputs, extraction: Extraction
) -> Bundle:
    spec, log = options.second_opinion, extraction.log
    plan = plan_opinion(str(spec), inputs, extraction) if spec else None
    candidates = load_candidates(options, inputs, log) if options.automatic_fast_model else []

    # The table
    graph = Graph.exact(inputs.main, probe_pixels(inputs.preprocessing), extraction.backend)
    screened = screen(graph, inputs, options, extraction)
    context = Context(options, target, inputs, screened.table, extraction)
    why_fewer = screened.why_fewer

    # The members in fp32
    main = fit_classifier(context, graph, screened.outputs, screened.training)
    _report_outliers(main, log)
    opinion = choose_opinion(context, plan, main, screened.outputs.logits) if plan else None
    del screened  # its outputs can be gigabytes
    exact = Lineup(main, opinion)

    # Faster members
    quick_opinion = faster_opinion(context, plan, opinion, main) if plan and opinion else None
    precisions = 1 + bool(faster_precision(context, graph)) + bool(quick_opinion)
    _refuse_early(context, exact, precisions, why_fewer)
    cascades = _with_first_stage(context, candidates, in_each_precision(context, exact))
    lineups = with_faster_opinion(cascades, quick_opinion) if quick_opinion else cascades

    # The one fit. Where every row helped to choose a candidate, a later guarantee must pay for it.
    tried = precisions * (1 if target.kind == "max_error" else 1 + 2 * len(candidates))
    contents = Contents.of_lineups(lineups, len(log.unreadable))
    return fit_bundle(contents, _settings(context, tried), _provenance(context, contents), log)


def _with_first_stage(context: Context, candidates: list[Network], lineups: Lineups) -> Lineups:
    if context.inputs.fast:
        return given_cascades(context, context.inputs.fast, lineups)
    return automatic_cascades(context, candidates, lineups) if candidates else lineups


def _check_score(options: CalibrateOptions) -> None:
    adding = "--second-opinion" if options.second_opinion else options.outliers and "--outliers"
    if options.score and parse_score(options.score).secondaries is None and adding:
        raise UsageError(
            f"{adding} adds a secondary score to SIRC+, and --score names a single one. Omit "
            "--score, or name a combination such as entropy+knn."
        )


def _refuse_early(context: Context, exact: Lineup, tried: int, why_fewer: str) -> None:
    """Stop before the slow steps if the target cannot be met."""
    try:
        fit_operating_point(exact.scored(), context.table.rows, context.target, tried)
    except UnreachableTargetError as error:
        raise UnreachableTargetError(f"{error} {why_fewer}".strip()) from error


def _report_outliers(main: FittedClassifier, log: RunLog) -> None:
    """Say what --outliers bought, and name those that may have been filed there by mistake."""
    table, columns = main.table, main.columns
    if not table.outliers.any():
        return

    def passing(confidence: Array, share: float) -> Array:
        usual = confidence[table.fitting & table.correct(columns["predicted"])]
        passes: Array = confidence[table.outliers] >= np.quantile(usual, share)
        return passes

    without = base_recipe(main.recipe).reapply(columns)
    before, after = (passing(each["confidence"], 0.05).mean() for each in (without, columns))
    log.note(
        f"Each left out, {after:.0%} of --outliers pass the model's own scores at 95% recall, "
        f"against {before:.0%} without them."
    )
    ordinary = table.images[table.outliers][passing(columns["confidence"], _ORDINARY_QUANTILE)]
    for path in sorted(ordinary):
        logger.info("Looks like an ordinary image: %r", str(path))
    if len(ordinary):
        log.warn(
            f"{len(ordinary):,} image(s) in --outliers look like ordinary images of a class. "
            "If they are, remove them: images like them will be rejected more often."
        )


def _settings(context: Context, tried: int) -> dict[str, object]:
    options, inputs = context.options, context.inputs
    return {
        **options.naming,
        "classes": inputs.classes.names,
        "class_aliases": inputs.classes.aliases,
        "preprocessing": inputs.preprocessing,
        "target": context.target,
        "precisions_tried": tried,
        "independent_images": options.independent_images,
    }


def _provenance(context: Context, contents: Contents) -> dict[str, object]:
    libraries = [*pixel_libraries(), "numpy", "onnx", "faiss-cpu"]
    libraries += [name for name in ("torch", "torchvision", "timm") if name in sys.modules]
    return {
        "libraries": {name: version(name) for name in libraries} | {"onnxruntime": ort.__version__},
        "device": context.extraction.backend.name,
        "milliseconds_per_image": contents.milliseconds,
        "half_range_checked": True,
        "question": context.inputs.question,
    }
