"""One graph's pass over --train."""

from dataclasses import dataclass

import numpy as np

from sircplus.arrays import Array
from sircplus_calibration.execution import sketches
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.agreement import Leaders
from sircplus_calibration.fitting.sums import TrainingSums
from sircplus_calibration.graph.network import Network
from sircplus_calibration.inputs import Images


@dataclass(frozen=True)
class Training:
    """The sums, and each distinct image's hash and sketch in the order of the hashes."""

    sums: TrainingSums
    digests: Array
    sketches: Array
    leaders: list[Leaders]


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
    leaders = []
    if images:
        for rows in extraction.stream(graph, images.paths, f"{title}: training"):
            sums.add(rows.digests, rows.logits, rows.features, images.labels[rows.positions])
            digests.append(rows.digests)
            sketched.append(rows.sketches)
            leaders.append(Leaders.of(rows))
    distinct, first = np.unique(np.concatenate(digests), return_index=True)
    return Training(sums.finish(), distinct, np.concatenate(sketched)[first], leaders)
