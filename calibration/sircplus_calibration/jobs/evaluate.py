"""The evaluation job, from a bundle and images to figures and a report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from sircplus.arrays import Array
from sircplus.backends.base import Backend
from sircplus.bundle.manifest import PROBES_FILE
from sircplus.bundle.reading import Bundle
from sircplus.classifier import SelectiveClassifier
from sircplus.errors import UsageError, needs_extra
from sircplus_calibration.data.datasets import PathLike
from sircplus_calibration.evaluation.findings import mistake_rows, summarize
from sircplus_calibration.evaluation.image_sets import read_id_set, read_ood_sets
from sircplus_calibration.evaluation.measuring import Measurer
from sircplus_calibration.evaluation.metrics import Costs
from sircplus_calibration.evaluation.options import Options
from sircplus_calibration.evaluation.outputs import check_outputs, write_output
from sircplus_calibration.evaluation.results import Evaluation
from sircplus_calibration.execution.cache import FeatureCache
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.progress import Journal

_PROBES_TO_MATCH = 3


def evaluate(bundle: PathLike, **options: Any) -> Evaluation:
    """Judge a bundle at its threshold, and compare its confidence with every other score.

    The options are those of `sircplus evaluate`; `id` is required. A failed gate raises nothing:
    read `gate.passed`.

        evaluate("bundle", id="data/test", ood=["data/ood", "noise"], html="report.html")
    """
    settings = Options.checked(options)
    if settings.checkpoint and settings.model is None:
        raise UsageError("--checkpoint holds weights for --model, which is missing. Give both.")
    opened, journal = Bundle.open(bundle), Journal(progress=settings.progress)
    preprocessing = opened.manifest.preprocessing
    sets = [read_id_set(settings.id, opened.manifest)]
    sets += read_ood_sets(settings.ood, settings.noise_images)
    check_outputs([file for file in (settings.json_file, settings.html_file) if file], Path(bundle))
    costs = Costs(settings.alpha if settings.ood else 1.0, settings.beta)
    if "alpha" in options and costs.alpha != settings.alpha:
        journal.warn("Without --ood every image is in distribution, so α is 1.")

    cache = FeatureCache(settings.cache) if settings.cache else None
    with open_workers(settings.device, settings.ray_address) as workers:
        classifier = SelectiveClassifier.from_bundle(opened, workers.backend, settings.precision)
        odin = None if settings.model is None else _load_odin(opened, settings, workers.backend)
        parameters = settings.parameters(classifier.stages[-1].variant.recipe.parameters)
        extraction = Extraction(preprocessing, workers, journal, cache, settings.max_unreadable)
        with threadpool_limits(1, user_api="blas"):  # the work is spread over threads already
            measured = Measurer(classifier, extraction, parameters, odin).measure(sets)
            evaluation = summarize(
                classifier, sets, measured, costs, parameters, settings.fail_above, journal
            )
    if cache:
        cache.trim()

    if settings.json_file:
        write_output(settings.json_file, evaluation.model_dump_json(indent=1) + "\n")
    if settings.html_file:
        from sircplus_calibration.report.evaluation_report import evaluation_report  # slow import

        pictures = [
            sets[measured.answers.sets[row]].pixels(int(measured.positions[row]), preprocessing)
            for row in mistake_rows(measured.answers)
        ]
        page = evaluation_report(opened.manifest, evaluation, measured, pictures)
        write_output(settings.html_file, page)
    return evaluation


def _load_odin(bundle: Bundle, settings: Options, backend: Backend) -> Callable[[Array], Array]:
    from sircplus_calibration.sources.loading import load_source

    manifest = bundle.manifest
    if str(settings.model).lower().endswith(".onnx"):
        raise UsageError("ODIN needs gradients, which an .onnx file lacks. Give a PyTorch --model.")
    with needs_extra("torch", "ODIN"):
        from sircplus_calibration.evaluation.odin import Odin
        from sircplus_calibration.sources.torch_source import TorchSource
    source = load_source(settings.model, settings.checkpoint, manifest.preprocessing.size)
    assert isinstance(source, TorchSource)
    step = (settings.odin_temperature, settings.odin_epsilon)
    odin = Odin(source.module, manifest.preprocessing, *step, backend.name)
    probes = bundle.tensors(PROBES_FILE)["pixels"][:_PROBES_TO_MATCH]
    exact = backend.engine(bundle.read(manifest.stages[-1].variants["fp32"].graph))
    odin.match(probes, exact.run(probes).logits)
    return odin.confidence
