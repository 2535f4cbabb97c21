import numpy as np
import pytest
from scipy.stats import rankdata

from sircplus.arrays import Statistics
from sircplus.backends.base import Outputs
from sircplus.backends.cpu import CpuBackend
from sircplus.errors import BundleError
from sircplus.scores import Parameters
from sircplus_calibration.evaluation.comparison import Comparison
from sircplus_calibration.fitting.members.statistics import StatisticsFit
from sircplus_calibration.fitting.members.training import TrainingSums


def comparison(missing):
    random = np.random.default_rng(0)
    head = {"weight": random.normal(size=(3, 8)).astype("f4"), "bias": np.zeros(3, "f4")}
    features = random.random((60, 8), np.float32)
    sums = TrainingSums(3, 8)
    sums.add(np.arange(60), features @ head["weight"].T, features, np.arange(60) % 3)
    fit = StatisticsFit(sums.finish(), head)

    def load(group):
        if group == missing or group not in fit.groups:
            raise BundleError(f"no {group}")
        return fit.statistics.load(group)

    validation = {name: random.normal(size=30) for name in ("knn", "residual", "l1_norm")}
    return Comparison(Statistics(load), validation, Parameters(), Parameters(), CpuBackend())


def outputs(gaps):
    logits = np.zeros((len(gaps), 3), np.float32)
    logits[:, 0] = gaps
    return Outputs(logits, np.ones((len(gaps), 8), np.float32))


@pytest.mark.parametrize("name", ["msp", "doctor", "entropy", "gen", "sirc_plus_msp"])
def test_saturation_makes_no_ties(name):
    confidences = comparison(None).confidences(outputs([40, 50, 800, 9000]))
    assert rankdata(confidences[name]).tolist() == [1, 2, 3, 4]


def test_a_score_without_its_statistics_is_skipped():
    compared = comparison("templates")
    confidences = compared.confidences(outputs([1, 2]))
    assert compared.skipped["kl_matching"] == "Calibration did not fit it for this bundle."
    assert "kl_matching" not in confidences
    assert "mahalanobis" in confidences
