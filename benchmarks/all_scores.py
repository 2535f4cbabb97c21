"""Time and memory for every score and its metrics, with the features in hand.

    python -m benchmarks.all_scores [--rows 50000] [--features 2048] [--classes 1000]

The features are synthetic, so it needs no data: the cost depends on their shape alone. Exits with
1 above two minutes or 4 GB.
"""

import argparse
import resource
import sys
import time

import numpy as np
from threadpoolctl import threadpool_limits

from sircplus.arrays import Array, Statistics, Tensors
from sircplus.backends.base import Outputs
from sircplus.backends.choice import open_backend
from sircplus.errors import BundleError
from sircplus.members import Classifier
from sircplus.scores import Parameters
from sircplus_calibration.evaluation.bootstrap import score_figures
from sircplus_calibration.evaluation.comparison import Comparison
from sircplus_calibration.evaluation.metrics import ID, Costs, Sweep
from sircplus_calibration.evaluation.results import SERVED
from sircplus_calibration.fitting.confidence.recipes import PAPER_SECONDARIES
from sircplus_calibration.fitting.members.statistics import StatisticsFit
from sircplus_calibration.fitting.members.training import BANK_SIZE, TrainingSums

MAX_SECONDS, MAX_GIGABYTES = 120, 4
VALIDATION_ROWS = 1000


class Population:
    """Rectified Gaussian features around a direction for each class, and a head that reads it."""

    def __init__(self, length: int, classes: int) -> None:
        self._random = np.random.default_rng(0)
        weight = self._random.standard_normal((classes, length), np.float32) * (4 / length**0.5)
        self.head = {"weight": weight, "bias": np.zeros(classes, np.float32)}

    def draw(self, rows: int) -> tuple[Outputs, Array]:
        weight = self.head["weight"]
        labels = self._random.integers(len(weight), size=rows)
        features = self._random.standard_normal((rows, weight.shape[1]), np.float32)
        for row, label in zip(features, labels, strict=True):  # in place, to spare the peak
            np.maximum(row + 1.2 * weight[label], 0, out=row)
        return Outputs(features @ weight.T, features), labels

    def statistics(self, bank_rows: int) -> Statistics:
        sums = TrainingSums(*self.head["weight"].shape, bank_rows)
        outputs, labels = self.draw(bank_rows)
        sums.add(np.arange(bank_rows), *outputs, labels)
        fit = StatisticsFit(sums.finish(), self.head)
        groups = {group: fit.statistics.load(group) for group in fit.groups}

        def load(group: str) -> Tensors:
            if group not in groups:
                raise BundleError(f"Training rows alone give no `{group}` statistics.")
            return groups[group]

        return Statistics(load)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, size in {
        "rows": 50_000,
        "features": 2048,
        "classes": 1000,
        "bank": BANK_SIZE,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    sizes, backend, parameters = parser.parse_args(), open_backend("cpu"), Parameters()
    population = Population(sizes.features, sizes.classes)
    statistics = population.statistics(sizes.bank)
    validation = Classifier(statistics, parameters, backend).scores(
        population.draw(VALIDATION_ROWS)[0], PAPER_SECONDARIES
    )
    outputs, labels = population.draw(sizes.rows)
    correct = outputs.logits.argmax(axis=1) == labels
    sets = np.where(np.arange(sizes.rows) % 5, ID, 1)  # a fifth stand in for an OOD set

    with threadpool_limits(1, user_api="blas"):
        started = time.perf_counter()
        comparison = Comparison(statistics, validation, parameters, parameters, backend)
        confidences = comparison.confidences(outputs)
        scored = time.perf_counter()
        sweeps = {name: Sweep(values, correct, sets) for name, values in confidences.items()}
        sweeps[SERVED] = sweeps["sirc_plus_entropy"]
        score_figures(sweeps, sets, ["ood"], Costs(0.5, 0.5), backend.threads)
        finished = time.perf_counter()

    unit = 1 if sys.platform == "darwin" else 1024
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(
        f"{len(confidences)} scores for {sizes.rows:,} rows of {sizes.features:,} features, "
        f"{sizes.classes:,} classes, a bank of {sizes.bank:,}, {backend.threads} threads\n"
        f"Scores:                     {scored - started:6.1f} s\n"
        f"Metrics and the bootstrap:  {finished - scored:6.1f} s\n"
        f"Peak memory, set-up included: {gigabytes:.2f} GB"
    )
    for name, cause in comparison.skipped.items():
        print(f"Skipped {name}: {cause}")
    return int(finished - started > MAX_SECONDS or gigabytes > MAX_GIGABYTES)


if __name__ == "__main__":
    sys.exit(main())
