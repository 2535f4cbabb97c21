import numpy as np

from sircplus.backends.cpu import CpuBackend
from sircplus.scores import Batch, Parameters
from sircplus_calibration.fitting.statistics import Examples, StatisticsFit
from sircplus_calibration.fitting.sums import TrainingSums


class Fitted:
    """Statistics for a linear head and its training features, by the product's own fitting."""

    def __init__(self, weight, bias, features, labels):
        self.weight, self.bias = np.float32(weight), np.float32(bias)
        sums = TrainingSums(*self.weight.shape)
        sums.add(np.arange(len(features)), self.logits(features), np.float32(features), labels)
        self.outliers = np.random.default_rng(0).random((6, self.weight.shape[1]), np.float32)
        examples = Examples(np.split(self.outliers, 2), self.outliers)
        self.fit = StatisticsFit(
            sums.finish(), {"weight": self.weight, "bias": self.bias}, examples
        )
        self.statistics = self.fit.statistics

    def logits(self, features):
        return np.float32(features) @ self.weight.T + self.bias

    def batch(self, features, backend=None, **parameters):
        algebra = (backend or CpuBackend()).algebra(self.statistics)
        outputs = self.logits(features), np.float32(features)
        return Batch(*outputs, self.statistics, algebra, Parameters(**parameters))


def logit_batch(logits, features=None, **parameters):
    return Batch(np.float32(logits), features, None, None, Parameters(**parameters))
