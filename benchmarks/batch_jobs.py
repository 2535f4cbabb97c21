"""`predict` and feature extraction against the bare engine, in one process and on local Ray."""

import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.serving import engine_ceiling
from benchmarks.workspace import SIRCPLUS, Workspace, arguments, print_table
from sircplus.bundle.reading import Bundle
from sircplus.images.files import walk_images
from sircplus.process import claim_process
from sircplus_calibration.execution.cache import FeatureCache
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.run_log import RunLog

_ROUNDS = 3
_WARM_UP_IMAGES = 128


def rate_once_started(arrivals: Iterable[int]) -> float:
    """`arrivals` yields how many images each step finished."""
    done, start = 0, None
    for count in arrivals:
        done, now = done + count, time.perf_counter()
        if start is None and done >= _WARM_UP_IMAGES:
            start = done, now
    assert start is not None
    return (done - start[0]) / (now - start[1])


def predict(bundle: Path, folder: Path, *options: str) -> float:
    command = [*SIRCPLUS, "predict", bundle, folder, "--format=jsonl", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        return rate_once_started(1 for _ in process.stdout)


def extract(space: Workspace, folder: Path, precision: str) -> float:
    bundle = Bundle.open(space.default_bundle)
    graph = bundle.read(bundle.manifest.stages[-1].variants[precision].graph)
    cache = FeatureCache(space.work / "empty-cache")
    cache.trim(0)
    with open_workers(space.device) as workers:
        extraction = Extraction(bundle.manifest.preprocessing, workers, RunLog(), cache)
        return rate_once_started(map(len, extraction.stream(graph, list(walk_images(folder)), "")))


def main() -> None:
    given = arguments(__doc__).parse_args()
    claim_process()
    space, folder = Workspace(given.data, given.work, given.device), given.data / "imagenet/train"
    precision = list(Bundle.open(space.default_bundle).manifest.operating_points)[-1]
    command = partial(predict, space.default_bundle, folder, f"--device={space.device}")
    jobs = {
        "Bare engine": lambda: engine_ceiling(space.default_bundle, precision, space.device, 8),
        "Feature extraction": lambda: extract(space, folder, precision),
        "`predict`": command,
        "`predict --ray-address local`": partial(command, "--ray-address=local"),
    }
    rates = defaultdict(list)
    for _ in range(_ROUNDS):
        for name, job in jobs.items():
            rates[name].append(job())
    medians = {name: np.median(values) for name, values in rates.items()}
    rows = [
        [name, f"{rate:.1f}", f"{rate / medians['Bare engine']:.0%}"]
        for name, rate in medians.items()
    ]
    print_table(
        f"ResNet-50 in {precision}, once started", ["Job", "Images a second", "Of the engine"], rows
    )


if __name__ == "__main__":
    main()
