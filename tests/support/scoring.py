import numpy as np

from sircplus.backends.cpu import CpuBackend
from sircplus.scores import Batch, Parameters
from sircplus_calibration.fitting.members.statistics import StatisticsFit
from sircplus_calibration.fitting.members.training import TrainingSums


class Fitted:
    """Statistics for a linear head and its training features, by the product's own fitting."""

    def __init__(self, weight, bias, features, labels):
        self.weight, self.bias = np.float32(weight), np.float32(bias)
        sums = TrainingSums(*self.weight.shape)
        sums.add(np.arange(len(features)), self.logits(features), np.float32(features), labels)
        self.outliers = np.random.default_rng(0).random((6, self.weight.shape[1]), np.float32)
        self.fit = StatisticsFit(
            sums.finish(), {"weight": self.weight, "bias": self.bias}, self.outliers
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


def assert_algebra_is_right(backend, rows, length):
    """`knn` and `residual`, against brute force in float64."""

    def clustered(count, seed):
        centres = np.random.default_rng(0).random((40, length)) ** 4
        noise = np.random.default_rng(seed).random((count, length)) ** 4
        return centres[np.arange(count) % 40] + 0.5 * noise

    train, query = clustered(rows, 1), clustered(50, 2)
    weight = np.random.default_rng(3).normal(size=(40, length))
    fitted = Fitted(weight, np.ones(40), train, np.arange(rows) % 40)
    assert ("axes" in fitted.statistics["bank"]) == (length == 512)

    bank, directions = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (train, query))
    distances = np.array([np.sort(np.square(bank - row).sum(axis=1))[4] for row in directions])
    origin = -np.linalg.pinv(weight) @ np.ones(40)
    outside = np.linalg.svd(train - origin, full_matrices=False)[2][length // 2 :]
    residuals = np.linalg.norm((query - origin) @ outside.T, axis=1)
    batch = fitted.batch(query, backend, neighbours=5)
    np.testing.assert_allclose(batch["knn"], -distances, atol=1e-4)
    np.testing.assert_allclose(batch["residual"], -residuals, rtol=1e-4)
