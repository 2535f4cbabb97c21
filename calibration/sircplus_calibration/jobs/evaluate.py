"""The evaluation job, from a bundle and images to figures and a report."""

from collections.abc import Callable
from contextlib import suppress

from sircplus.arrays import Array
from sircplus.backends.base import Backend
from sircplus.bundle.manifest import Target
from sircplus.bundle.reading import Bundle
from sircplus.classifier import SelectiveClassifier
from sircplus.errors import UsageError, needs_extra
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.evaluation.comparison import measure_every_score
from sircplus_calibration.evaluation.image_sets import read_id_set, read_ood_sets
from sircplus_calibration.evaluation.metrics import Costs
from sircplus_calibration.evaluation.outputs import check_outputs, write_outputs
from sircplus_calibration.evaluation.results import Evaluation
from sircplus_calibration.evaluation.summary import summarize
from sircplus_calibration.execution.extraction import extracting
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.fitting.thresholds.targets import choose_prices
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.option_groups import DEFAULT_ALPHA
from sircplus_calibration.options import EvaluateOptions
from sircplus_calibration.run_log import RunLog

_PROBES_TO_MATCH = 3


@takes(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Evaluation:
    """Judge a bundle at its threshold, and compare its confidence with every other score.

    The options are those of `sircplus evaluate`; `id` is required. A failed gate raises nothing:
    read `gate.passed`.

        evaluate("bundle", id="data/test", ood=["data/ood", "noise"], html="report.html")
    """
    if options.checkpoint and options.model is None:
        raise UsageError("--checkpoint holds weights for --model, which is missing. Give both.")
    opened, log = Bundle.open(options.bundle), RunLog(progress=options.progress)
    sets = [read_id_set(options.id, opened.manifest, options.images)]
    sets += read_ood_sets(options.ood, options.noise_images, options.images)
    check_outputs(options, options.bundle)
    target = opened.manifest.target
    prices = choose_prices(options, Classes.of_bundle(opened.manifest)) or target.prices
    costs = Costs(_known_share(options, target, log), options.beta)

    with open_workers(options.device, options.ray_address) as workers:
        classifier = SelectiveClassifier.from_bundle(opened, workers.backend, options.precision)
        odin = None if options.model is None else _load_odin(opened, options, workers.backend)
        with extracting(opened.manifest.preprocessing, workers, log, options) as extraction:
            overrides = options.score_overrides
            measured = measure_every_score(classifier, sets, extraction, overrides, odin)
            evaluation = summarize(measured, costs, prices, options.fail_above, log)

    def page() -> str:
        from sircplus_calibration.report.bundle_pages import evaluation_report  # slow import

        return evaluation_report(evaluation, measured)

    write_outputs(options, evaluation, page)
    return evaluation


def _known_share(options: EvaluateOptions, target: Target, log: RunLog) -> float:
    """Choose α: from the options, else from the bundle's target, else the paper's."""
    given = options.alpha
    if options.unknown_share is not None:
        if given is not None:
            raise UsageError("--unknown-share is 1 − --alpha. Give one of the two.")
        given = 1 - options.unknown_share
    stated = given or (1 - target.unknown_share if target.unknown_share else None)
    if options.ood:
        return stated or DEFAULT_ALPHA
    if stated not in (None, 1):
        log.warn("Without --ood every image is in distribution, so α is 1.")
    return 1.0


def _load_odin(
    bundle: Bundle, options: EvaluateOptions, backend: Backend
) -> Callable[[Array], Array]:
    from sircplus_calibration.sources.loading import load_source

    manifest = bundle.manifest
    if str(options.model).lower().endswith(".onnx"):
        raise UsageError("ODIN needs gradients, which an .onnx file lacks. Give a PyTorch --model.")
    with needs_extra("torch", "ODIN"):
        from sircplus_calibration.evaluation.odin import Odin
        from sircplus_calibration.sources.torch_source import TorchSource
    source = load_source(options.model, options.checkpoint, manifest.preprocessing.size)
    assert isinstance(source, TorchSource)
    step = (options.odin_temperature, options.odin_epsilon)
    probes = bundle.probes()[0][:_PROBES_TO_MATCH]
    exact = backend.engine(bundle.read(manifest.stages[-1].variants["fp32"].graph))
    expected = exact.run(probes).logits
    *others, last = (Odin(m, manifest.preprocessing, *step, backend.name) for m in source.modules())
    for odin in others:  # the bundle may have taken the EMA weights, or `transform_input`
        with suppress(UsageError):
            odin.match(probes, expected)
            return odin.confidence
    last.match(probes, expected)
    return last.confidence
