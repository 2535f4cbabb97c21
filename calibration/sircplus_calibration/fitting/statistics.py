"""Each group of statistics that a score reads, fitted in float64 from the training sums."""

from functools import cache, cached_property

import numpy as np
import scipy.linalg

from sircplus.arrays import Array, Tensors, embed, unit_rows
from sircplus.backends.base import SHORTLIST
from sircplus.backends.faiss_algebra import FaissAlgebra
from sircplus.scores.feature_scores import REACT_QUANTILE
from sircplus.statistics import Statistics
from sircplus_calibration.fitting.sums import TrainingSums

# A softmax-trained W has rows that sum to nearly zero, which would make a plain W⁺ explode.
_WEIGHT_CUTOFF = 1e-5
# Features are float32: directions with less than this share of the largest variance are rounding.
_VARIANCE_CUTOFF = 1e-10
_SHORTLIST_AXES = 128
_FULL_SEARCH_NUMBERS = 1_000_000
_DAMPED_AXES = 32
# An axis is damped once its variance nears this many times the mean variance.
_DAMPING_RIDGE = 10
_DIRECTION_RIDGE = 0.01
_RARE = 0.25  # of an even share of the training rows


def paper_dimension(length: int) -> int:
    """The size of the principal subspace that the papers use for features of this length."""
    return 1000 if length > 1500 else 512 if length >= 768 else length // 2


def neighbours_for(bank_rows: int, class_count: int) -> int:
    """The paper's k = 10, or fewer where the tenth neighbour would be of another class."""
    return min(10, max(1, bank_rows // class_count))


class StatisticsFit:
    """Each public method fits the group of its name. `statistics` calls it when needed."""

    def __init__(self, sums: TrainingSums, head: Tensors, examples: Array | None = None) -> None:
        self._examples = examples  # the features of --outliers
        self._sums = sums
        self._head = head
        self.statistics = Statistics(cache(lambda group: _stored(getattr(self, group)())))

    @property
    def groups(self) -> list[str]:
        optional = {
            "templates": self._sums.softmax_sums.size > 0,
            "known": self._examples is not None,
        }
        always = ["head", "subspace", "bank", "gaussians", "pnml", "react", "centres", "embedding"]
        return always + [group for group, possible in optional.items() if possible]

    def head(self) -> Tensors:
        return self._head

    def subspace(self) -> Tensors:
        sums = self._sums
        weight, bias = (self._head[name].astype(np.float64) for name in ("weight", "bias"))
        origin = -np.linalg.lstsq(weight, bias, rcond=_WEIGHT_CUTOFF)[0]
        cross = np.outer(sums.class_sums.sum(axis=0), origin)
        scatter = sums.outer - cross - cross.T + sums.count * np.outer(origin, origin)
        means, copies = self._rare_classes()
        _, axes = _spectrum(scatter + (means - origin).T * copies @ (means - origin))
        # Leave real variance outside the subspace, also with few rows or many dead features.
        dimension = min(paper_dimension(len(origin)), sums.count // 4, 2 * len(axes) // 3)
        subspace = _stored({"origin": origin, "axes": axes[: max(1, dimension)]})

        algebra = FaissAlgebra(Statistics(lambda _: subspace))
        residual = algebra.residual_norm(sums.sample.rows - subspace["origin"]).mean()
        # λ only matches two scales. A negative one would reward a large residual.
        scale = abs(sums.max_logit_sum / sums.count) / residual if residual > 1e-12 else 0.0
        return subspace | {"vim_scale": np.array([scale])}

    def bank(self) -> Tensors:
        rows = unit_rows(self._sums.sample.rows)
        count, length = rows.shape
        if (
            rows.size <= _FULL_SEARCH_NUMBERS
            or length <= 2 * _SHORTLIST_AXES
            or count <= 4 * SHORTLIST
        ):
            return {"rows": rows}
        return {"rows": rows.astype(np.float16), "axes": self._unit_spectrum[1][:_SHORTLIST_AXES]}

    def gaussians(self) -> Tensors:
        sums = self._sums
        seen = sums.class_counts > 0
        means = sums.class_sums[seen] / sums.class_counts[seen, None]
        scatter = sums.outer - means.T @ sums.class_sums[seen]
        # Rounding is relative to the raw sums, which may dwarf the scatter within classes.
        variances, axes = _spectrum(scatter / sums.count, 1e-13 * np.trace(sums.outer) / sums.count)
        whitening = axes / np.sqrt(variances)[:, None]
        centre = sums.class_sums.sum(axis=0) / sums.count
        whitened = (means - centre) @ whitening.T
        return {
            "centre": centre,
            "whitening": whitening,
            "whitened_means": whitened,
            "squared_lengths": np.square(whitened).sum(axis=1),
        }

    def pnml(self) -> Tensors:
        values, axes = self._unit_spectrum
        return {"whitening": axes / np.sqrt(values)[:, None]}

    def react(self) -> Tensors:
        return {"ceiling": np.quantile(self._sums.sample.rows, [REACT_QUANTILE])}

    def templates(self) -> Tensors:
        totals = self._sums.softmax_sums.sum(axis=1, keepdims=True)
        predicted = totals[:, 0] > 0
        means = self._sums.softmax_sums[predicted] / totals[predicted]
        return {"log_means": np.log(np.maximum(means, 1e-300))}

    def centres(self) -> Tensors:
        weight = self._head["weight"]
        return {
            "features": self._sums.class_sums.sum(axis=0) / self._sums.count,
            "class_directions": unit_rows(weight - weight.mean(axis=0)),
        }

    def embedding(self) -> Tensors:
        centre, covariance = self._unit_moments()
        strongest = (max(0, len(centre) - _DAMPED_AXES), len(centre) - 1)
        variances, axes = scipy.linalg.eigh(covariance, subset_by_index=strongest)
        ridge = _DAMPING_RIDGE * _mean_variance(covariance)
        damping = 1 - np.sqrt(ridge / (np.maximum(variances, 0) + ridge))
        return {"centre": centre, "axes": axes.T, "damping": damping}

    def known(self) -> Tensors:
        assert self._examples is not None
        centre, covariance = self._unit_moments()
        covariance[np.diag_indices(len(centre))] += _DIRECTION_RIDGE * _mean_variance(covariance)
        offsets = unit_rows(self._examples) - centre
        whitened = scipy.linalg.solve(covariance, offsets.T, assume_a="positive definite").T
        products = offsets @ whitened.T
        return {
            "embeddings": self._embedded(self._examples),
            "direction": whitened.mean(axis=0),
            "left_out": (products.diagonal() - products.sum(axis=1)) / max(1, len(offsets) - 1),
        }

    def _rare_classes(self) -> tuple[Array, Array]:
        """Each rare class's mean, and how many copies of it bring the class up to an even share.

        Without them its direction stays outside the subspace, and its images look unfamiliar.
        """
        counts = self._sums.class_counts
        even = counts[counts > 0].mean()
        rare = (counts > 0) & (counts < _RARE * even)
        return self._sums.class_sums[rare] / counts[rare, None], even - counts[rare]

    def _unit_moments(self) -> tuple[Array, Array]:
        centre = self._sums.unit_sum / self._sums.count
        return centre, self._sums.unit_outer / self._sums.count - np.outer(centre, centre)

    def _embedded(self, features: Array) -> Array:
        return embed(unit_rows(features), self.statistics["embedding"])

    @cached_property
    def _unit_spectrum(self) -> tuple[Array, Array]:
        return _spectrum(self._sums.unit_outer)


def _spectrum(matrix: Array, floor: float = 0.0) -> tuple[Array, Array]:
    """Eigenvalues above rounding, largest first, and their eigenvectors as rows."""
    values, vectors = np.linalg.eigh(matrix)
    kept = np.flatnonzero(values > max(floor, _VARIANCE_CUTOFF * values[-1], 0))[::-1]
    return values[kept], vectors.T[kept]


def _mean_variance(covariance: Array) -> float:
    return max(float(np.trace(covariance)) / len(covariance), 1e-12)


def _stored(group: Tensors) -> Tensors:
    """As the bundle will hold it, so that the threshold is fitted on what is served."""
    return {
        name: np.ascontiguousarray(array, np.float32 if array.dtype == np.float64 else None)
        for name, array in group.items()
    }
