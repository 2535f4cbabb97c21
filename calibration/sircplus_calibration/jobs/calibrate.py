"""The calibration job, from a model and its images to a published bundle."""

from dataclasses import replace

from sircplus.bundle.manifest import Target
from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_calibration.execution.extraction import Extraction, extracting
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.fitting.automatic_plan import load_candidates
from sircplus_calibration.fitting.automatic_stage import automatic_cascades
from sircplus_calibration.fitting.faster_variant import faster_main
from sircplus_calibration.fitting.first_stage import fit_first_stage, quickest_cascade
from sircplus_calibration.fitting.operating_point import fit_operating_point, warn_if_rough
from sircplus_calibration.fitting.opinion_choice import choose_opinions, with_faster_opinion
from sircplus_calibration.fitting.opinion_plan import plan_opinion
from sircplus_calibration.fitting.score_names import parse_score
from sircplus_calibration.fitting.screening import screen
from sircplus_calibration.fitting.study import Study, exact_graph, plan_study
from sircplus_calibration.fitting.targets import choose_target
from sircplus_calibration.fitting.thresholds import UnreachableTargetError
from sircplus_calibration.fitting.variant import FittedVariant, fit_variant, informed
from sircplus_calibration.inputs import Inputs, load_inputs
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.packaging import assemble
from sircplus_calibration.publishing import check_destination, publish
from sircplus_calibration.run_log import RunLog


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
            bundle = _fit_bundle(options, target, inputs, extraction)
    publish(bundle, options.out)
    return Bundle.open(options.out)


def _fit_bundle(
    options: CalibrateOptions, target: Target, inputs: Inputs, extraction: Extraction
) -> Bundle:
    backend = extraction.backend
    spec = options.second_opinion
    plan = plan_opinion(str(spec), inputs, extraction.log) if spec else None
    automatic = options.automatic_fast_model
    candidates = load_candidates(options, inputs, extraction.log) if automatic else None
    split, validation, training = screen(
        inputs, options.bank_size, extraction, exact_only=options.independent_images
    )
    study = plan_study(options, target, inputs, split, extraction)

    graph = exact_graph(inputs.main, "main", study.probes, backend)
    exact = fit_variant(study, graph, validation, extraction, training=training)
    opinions = choose_opinions(study, plan, exact, validation.logits, extraction) if plan else None
    del validation, training  # they can be gigabytes
    if opinions:
        study, exact = (
            replace(study, opinion=opinions.exact),
            informed(exact, opinions.exact, study),
        )

    tried = 1 + bool(study.faster) + bool(opinions and opinions.faster)
    _refuse_early(study, exact, tried)
    faster = faster_main(study, exact, study.faster, extraction) if study.faster else None

    # For each precision that can be served, a variant of every stage.
    lineups = {main.precision: [main] for main in (exact, faster) if main}
    if inputs.fast:
        graph = exact_graph(inputs.fast, "fast", study.probes, backend)
        first = fit_first_stage(study, graph, exact, extraction)
        lineups = {
            name: quickest_cascade(study, first, main, extraction)
            for name, (main,) in lineups.items()
        }
    if candidates:
        lineups = automatic_cascades(study, candidates, lineups, extraction)
        if target.kind != "max_error":  # every row helped to choose, which `retarget` must pay for
            tried *= 1 + 2 * len(candidates.networks)
    if opinions and opinions.faster:
        lineups = with_faster_opinion(lineups, opinions.faster, study)

    points = {
        name: fit_operating_point(lineup, split.rows, target, tried)
        for name, lineup in lineups.items()
    }
    warn_if_rough(points["fp32"], len(split.labels), extraction.log)
    return assemble(study, list(lineups.values()), points, tried, backend.name, extraction.log)


def _check_score(options: CalibrateOptions) -> None:
    adding = "--second-opinion" if options.second_opinion else options.outliers and "--outliers"
    if options.score and parse_score(options.score).secondaries is None and adding:
        raise UsageError(
            f"{adding} adds a secondary score to SIRC+, and --score names a single one. Omit "
            "--score, or name a combination such as entropy+knn."
        )


def _refuse_early(study: Study, exact: FittedVariant, precisions_tried: int) -> None:
    try:
        fit_operating_point([exact], study.split.rows, study.target, precisions_tried)
    except UnreachableTargetError as error:
        raise UnreachableTargetError(f"{error} {study.split.why_fewer}".strip()) from error
