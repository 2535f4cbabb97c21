"""Each group of statistics that a score reads, fitted in float64 from the training sums."""

from functools import cache, cached_property

import numpy as np

from sircplus.arrays import Array, Tensors, embed, unit_rows
from sircplus.backends.base import SHORTLIST
from sircplus.backends.faiss_algebra import FaissAlgebra
from sircplus.scores.feature_scores import REACT_QUANTILE
from sircplus.statistics import Statistics
from sircplus_calibration.fitting.sums import TrainingSums

# A softmax-trained W has rows that sum to nearly zero, which would make a plain W⁺ explode.
_WEIGHT_CUTOFF = 1e-5
_SHORTLIST_AXES = 128
_FULL_SEARCH_NUMBERS = 1_000_000
_DAMPED_AXES = 32
# An axis is damped once its variance nears this many times the mean variance.
_DAMPING_RIDGE = 10
_DIRECTION_RIDGE = 0.01
_MOST_PULL = 0.25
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
        root, mean = np.sqrt(sums.count), self._mean
        means, copies = self._rare_classes()
        # Σ(z − u)(z − u)ᵀ is the scatter about the mean, plus that of the mean about u.
        _, axes = sums.outer.spectrum(
            [root * (mean - origin), np.sqrt(copies)[:, None] * (means - origin)], [root * mean]
        )
        # Leave real variance outside the subspace, also with few rows or many dead features.
        dimension = min(paper_dimension(len(origin)), sums.count // 4, 2 * len(axes) // 3)
        subspace = _stored({"origin": origin, "axes": axes[: max(1, dimension)]})

        algebra = FaissAlgebra(Statistics(lambda _: subspace))
        residual = algebra.residual_norm(sums.sample.rows - subspace["origin"]).mean()
        # λ only matches two scales. A negative one would reward a large residual.
        scale = abs(sums.max_logit_sum / sums.count) / residual if residual > 1e-12 else 0.0
        return subspace | {"vim_scale": np.array([scale])}

    def bank(self) -> Tensors:
        rows = self._evened(unit_rows(self._sums.sample.rows))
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
        # Rounding is relative to the raw sums, which may dwarf the scatter within classes.
        scatters, axes = sums.outer.spectrum(
            minus=[np.sqrt(sums.class_counts[seen, None]) * means], floor=1e-13 * sums.outer.trace
        )
        whitening = axes / np.sqrt(scatters / sums.count)[:, None]
        centre = self._mean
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
        weight, count = self._head["weight"], self._sums.count
        means, copies = self._rare_classes()
        return {
            "features": (count * self._mean + copies @ means) / (count + copies.sum()),
            "class_directions": unit_rows(weight - weight.mean(axis=0)),
        }

    def embedding(self) -> Tensors:
        centre, variances, axes = self._unit_moments
        ridge = _DAMPING_RIDGE * _mean_variance(variances, len(centre))
        damping = 1 - np.sqrt(ridge / (variances[:_DAMPED_AXES] + ridge))
        return {"centre": centre, "axes": axes[:_DAMPED_AXES], "damping": damping}

    def known(self) -> Tensors:
        assert self._examples is not None
        return fit_known(self._examples, self._unit_moments, self.statistics["embedding"])

    def _evened(self, rows: Array) -> Array:
        """The sample's unit rows, with a rare class's neighbours about as near as a common one's.

        The tenth neighbour among 20 rows is far more distant than among 2,000. Repeating each row
        asks for a nearer one. Where even the first is too far, the rows move towards their mean.
        """
        classes = self._sums.sample.classes
        sizes = np.bincount(classes)
        usual = np.median(sizes[classes])  # the usual row's class sets the threshold
        k = neighbours_for(len(classes), len(self._sums.class_counts))
        repeats = np.ones(len(sizes), int)
        for rare in np.flatnonzero((sizes > 0) & (sizes < _RARE * sizes[sizes > 0].mean())):
            repeats[rare], own = min(k, usual // sizes[rare]), rows[classes == rare]
            pull = _MOST_PULL * np.clip(np.log10(usual / (k * sizes[rare])), 0, 1)
            rows[classes == rare] = unit_rows(own + pull * (own.mean(axis=0) - own))
        return np.repeat(rows, repeats[classes], axis=0) if repeats.max() > 1 else rows

    def _rare_classes(self) -> tuple[Array, Array]:
        """Each rare class's mean, and how many copies of it bring the class up to an even share.

        Without them its direction stays outside the subspace, the centre lies among the common
        classes, and its images look unfamiliar.
        """
        counts = self._sums.class_counts
        even = counts[counts > 0].mean()
        rare = (counts > 0) & (counts < _RARE * even)
        return self._sums.class_sums[rare] / counts[rare, None], even - counts[rare]

    @property
    def _mean(self) -> Array:
        mean: Array = self._sums.class_sums.sum(axis=0) / self._sums.count
        return mean

    @cached_property
    def _unit_moments(self) -> tuple[Array, Array, Array]:
        """The unit rows' mean, and their variances about it along their principal axes."""
        sums = self._sums
        centre = sums.unit_sum / sums.count
        scatters, axes = sums.unit_outer.spectrum(minus=[np.sqrt(sums.count) * centre])
        return centre, scatters / sums.count, axes

    @cached_property
    def _unit_spectrum(self) -> tuple[Array, Array]:
        return self._sums.unit_outer.spectrum()


def fit_known(examples: Array, moments: tuple[Array, Array, Array], embedding: Tensors) -> Tensors:
    """From outliers' features, and the unit training rows' centre, variances and axes."""
    centre, variances, axes = moments
    ridge = _DIRECTION_RIDGE * _mean_variance(variances, len(centre))
    offsets = unit_rows(examples) - centre
    # (Σ + ridge)⁻¹, which is 1/ridge outside the axes.
    whitened = (offsets - (offsets @ axes.T * (variances / (variances + ridge))) @ axes) / ridge
    products = offsets @ whitened.T
    return {
        "embeddings": embed(unit_rows(examples), embedding),
        "direction": whitened.mean(axis=0),
        "left_out": (products.diagonal() - products.sum(axis=1)) / max(1, len(offsets) - 1),
    }


def _mean_variance(variances: Array, length: int) -> float:
    return max(float(variances.sum()) / length, 1e-12)


def _stored(group: Tensors) -> Tensors:
    """As the bundle will hold it, so that the threshold is fitted on what is served."""
    return {
        name: np.ascontiguousarray(array, np.float32 if array.dtype == np.float64 else None)
        for name, array in group.items()
    }
