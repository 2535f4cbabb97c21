"""What every graph of one calibration is fitted on, and a graph's outputs for those images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sircplus.arrays import Array
from sircplus.backends.base import Backend, Precision
from sircplus.bundle.manifest import Target
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.agreement import Leaders
from sircplus_calibration.fitting.known_outliers import usable_examples
from sircplus_calibration.fitting.opinion import Opinion
from sircplus_calibration.fitting.split import Split
from sircplus_calibration.fitting.sums import TrainingSums
from sircplus_calibration.fitting.synthetic import Synthetic, synthesize
from sircplus_calibration.fitting.training import Training, read_training
from sircplus_calibration.graph.network import Network
from sircplus_calibration.graph.precision import milliseconds_per_image
from sircplus_calibration.graph.probes import probe_pixels
from sircplus_calibration.inputs import Inputs
from sircplus_calibration.options import CalibrateOptions

_SAMPLE_IMAGES = 300
# Below this, handling the request takes far longer than the network does.
_SMALLEST_GRAPH_BYTES = 1 << 20


@dataclass(frozen=True)
class Study:
    """`faster` is the precision to try beside fp32. An `opinion` informs every variant."""

    options: CalibrateOptions
    target: Target
    inputs: Inputs
    split: Split
    faster: Precision | None
    probes: Array
    synthetic: Synthetic | None
    opinion: Opinion | None = None


@dataclass(frozen=True)
class Graph:
    """A network in one precision. `role` is `main`, `fast` or `opinion`; the time is an image's."""

    network: Network
    role: str
    precision: Precision
    content: bytes
    milliseconds: float
    share_in_fp32: float = 0.0

    @property
    def title(self) -> str:
        return f"{self.network.name}, {self.precision}"


@dataclass(frozen=True)
class Extracted:
    """One graph's outputs. `other_digests` identify the images that are not in the split."""

    validation: Features
    probes: Features
    synthetic: Features | None
    known: Features | None
    training: TrainingSums
    other_digests: Array
    leaders: Leaders


def plan_study(
    options: CalibrateOptions, target: Target, inputs: Inputs, split: Split, extraction: Extraction
) -> Study:
    """Add the images that exist only in memory: probes and synthetic outliers."""
    faster = faster_precision(options, inputs.main, extraction.backend)
    synthetic = None
    if options.fast_model is not None:  # a cascade's exit is checked on them
        paths = [inputs.val.paths[at] for at in split.positions[~split.reserved]]
        synthetic = synthetic_from(paths, extraction)
    probes = probe_pixels(inputs.preprocessing)
    return Study(options, target, inputs, split, faster, probes, synthetic)


def synthetic_from(unreserved: list[Path], extraction: Extraction) -> Synthetic:
    """Outliers that are made from the first of these images."""
    return synthesize(extraction.pixels(unreserved[:_SAMPLE_IMAGES]))


def faster_precision(
    options: CalibrateOptions, network: Network, backend: Backend
) -> Precision | None:
    """The precision to try for this network beside fp32, if any."""
    if options.precision != "auto":
        return None if options.precision == "fp32" else options.precision
    return backend.precisions[0] if len(network.graph) >= _SMALLEST_GRAPH_BYTES else None


def exact_graph(network: Network, role: str, probes: Array, backend: Backend) -> Graph:
    """The network as it was exported, timed on this machine."""
    milliseconds = milliseconds_per_image(network.graph, probes, backend)
    return Graph(network, role, "fp32", network.graph, milliseconds)


def validate(study: Study, graph: Graph, extraction: Extraction) -> Features | None:
    """The graph's outputs for the split's images; None if any is NaN or infinite."""
    paths, title = study.inputs.val.paths, f"{graph.title}: validation"
    return study.split.align(extraction.collect(graph.content, paths, title))


def extract(
    study: Study,
    graph: Graph,
    validation: Features,
    extraction: Extraction,
    training: Training | None = None,
) -> Extracted:
    """Run the graph on every other image; on those of --train too, unless `training` has them."""
    content, title, inputs, split = graph.content, graph.title, study.inputs, study.split
    probes = extraction.of_pixels(content, study.probes, f"{title}: probes")
    synthetic, known, digests = None, None, [split.left_out]
    if made := study.synthetic:
        synthetic = extraction.of_pixels(content, made.pixels, f"{title}: synthetic outliers")
    if inputs.outliers:
        found = extraction.collect(content, inputs.outliers, f"{title}: outliers")
        known = usable_examples(found, inputs.outliers, split.digests, extraction.log)
        digests.append(found.digests)

    training = training or read_training(
        inputs.train, graph.network, content, title, study.options.bank_size, extraction
    )
    others = np.unique(np.concatenate([*digests, training.digests]))
    leaders = Leaders.join([Leaders.of(validation), *training.leaders])
    return Extracted(validation, probes, synthetic, known, training.sums, others, leaders)
