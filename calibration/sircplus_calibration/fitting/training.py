"""One graph's pass over --train."""

from dataclasses import dataclass, field

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus_calibration.execution import sketches
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.agreement import Leaders
from sircplus_calibration.fitting.sums import TrainingSums
from sircplus_calibration.graph.network import Network
from sircplus_calibration.inputs import Images


@dataclass(frozen=True)
class Training:
    """The sums, and each distinct image's hash, sketch and `agreed_classes`, ordered by hash."""

    sums: TrainingSums
    digests: Array
    sketches: Array
    leaders: list[Leaders]
    classes: Array = field(default_factory=lambda: np.arange(0))


def agreed_classes(predicted: Array, labels: Array) -> Array:
    """The model's answers, where a label agrees. The others are `UNLABELLED`."""
    return np.where(labels == predicted, labels, UNLABELLED)


def read_training(
    images: Images | None,
    network: Network,
    graph: bytes,
    title: str,
    bank_size: int,
    extraction: Extraction,
) -> Training:
    """Features are summed as they stream by. `graph` is the network in some precision."""
    class_count, length = network.head["weight"].shape
    sums = TrainingSums(class_count, length, bank_size)
    digests, sketched = [np.empty(0, np.int64)], [np.empty((0, sketches.LENGTH), np.float16)]
    classes, leaders = [np.arange(0)], []
    if images:
        for rows in extraction.stream(graph, images.paths, f"{title}: training"):
            labels = images.labels[rows.positions]
            sums.add(rows.digests, rows.logits, rows.features, labels)
            classes.append(agreed_classes(rows.predicted, labels))
            digests.append(rows.digests)
            sketched.append(rows.sketches)
            leaders.append(Leaders.of(rows))
    distinct, first = np.unique(np.concatenate(digests), return_index=True)
    sketch_rows, agreed = (np.concatenate(parts)[first] for parts in (sketched, classes))
    return Training(sums.finish(), distinct, sketch_rows, leaders, agreed)
