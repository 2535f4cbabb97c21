"""Each group of statistics that a score reads, fitted in float64 from the training sums."""

from functools import cache, cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from sircplus.arrays import Array, Statistics, Tensors, embed, unit_rows
from sircplus.backends.base import SHORTLIST
from sircplus.backends.cpu import FaissAlgebra
from sircplus.parallel import threaded_map
from sircplus_calibration.fitting.members import baselines
from sircplus_calibration.fitting.members.training import TrainingSums

# A softmax-trained W has rows that sum to nearly zero, which would make a plain W⁺ explode.
_WEIGHT_CUTOFF = 1e-5
_SHORTLIST_AXES = 128
_FULL_SEARCH_NUMBERS = 1_000_000
_DAMPED_AXES = 32
# An axis is damped once its variance nears this many times the mean variance.
_DAMPING_RIDGE = 10
_DIRECTION_RIDGE = 0.01
_MOST_PULL = 0.25
_DECOMPOSITIONS, _WIDEST_TOGETHER = 4, 2048
_RARE = 0.25  # of an even share of the training rows


def paper_dimension(length: int) -> int:
    """The size of the principal subspace that the papers use for features of this length."""
    return 1000 if length > 1500 else 512 if length >= 768 else length // 2


def neighbours_for(bank_rows: int, class_count: int) -> int:
    """The paper's k = 10, or fewer where the tenth neighbour would be of another class."""
    return min(10, max(1, bank_rows // class_count))


class StatisticsFit:
    """Each method that is named like a group fits that group. `statistics` calls it when needed."""

    def __init__(self, sums: TrainingSums, head: Tensors, outliers: Array | None = None) -> None:
        self._sums, self._head = sums, head
        self._outliers = np.empty((0, 0)) if outliers is None else outliers  # their features
        self.groups = ["head", "subspace", "bank", "centres", "embedding", *baselines.groups(sums)]
        self.groups += ["examples", "known"] if len(self._outliers) else []
        self.statistics = Statistics(cache(self._fit))

    def fit_all(self, threads: int) -> dict[str, Tensors]:
        """Fit every group that these rows allow."""
        # A decomposition gains little from more cores, so they run side by side if memory allows.
        together = min(threads, _DECOMPOSITIONS) if len(self._sums.mean) <= _WIDEST_TOGETHER else 1
        with threadpool_limits(threads // together, user_api="blas"):
            fitted = threaded_map(self.statistics.load, self.groups, together)
            return dict(zip(self.groups, fitted, strict=True))

    def _fit(self, group: str) -> Tensors:
        baseline = baselines.groups(self._sums).get(group)
        return _stored(baseline(self._sums) if baseline else getattr(self, group)())

    def head(self) -> Tensors:
        return self._head

    def subspace(self) -> Tensors:
        sums = self._sums
        weight, bias = (self._head[name].astype(np.float64) for name in ("weight", "bias"))
        origin = -np.linalg.lstsq(weight, bias, rcond=_WEIGHT_CUTOFF)[0]
        root, mean = np.sqrt(sums.count), sums.mean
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
        axes = self._sums.unit_spectrum[1][:_SHORTLIST_AXES]
        return {"rows": rows.astype(np.float16), "axes": axes}

    def centres(self) -> Tensors:
        weight, count = self._head["weight"], self._sums.count
        means, copies = self._rare_classes()
        return {
            "features": (count * self._sums.mean + copies @ means) / (count + copies.sum()),
            "class_directions": unit_rows(weight - weight.mean(axis=0)),
        }

    def embedding(self) -> Tensors:
        centre, variances, axes = self._unit_moments
        ridge = _DAMPING_RIDGE * _mean_variance(variances, len(centre))
        damping = 1 - np.sqrt(ridge / (variances[:_DAMPED_AXES] + ridge))
        return {"centre": centre, "axes": axes[:_DAMPED_AXES], "damping": damping}

    def examples(self) -> Tensors:
        return {"directions": unit_rows(self._outliers)}

    def known(self) -> Tensors:
        return _known(self._outliers, self._unit_moments, self.statistics["embedding"])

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

    @cached_property
    def _unit_moments(self) -> tuple[Array, Array, Array]:
        """The unit rows' mean, and their variances about it along their principal axes."""
        sums = self._sums
        centre = sums.unit_sum / sums.count
        scatters, axes = sums.unit_outer.spectrum(minus=[np.sqrt(sums.count) * centre])
        return centre, scatters / sums.count, axes


def with_more_outliers(statistics: Statistics, had: bool, features: Array) -> dict[str, Tensors]:
    """The groups that calibration would have fitted, had it been given these outliers as well.

    The training rows' moments follow from pNML's whitening. Its rows are the axes of Σẑẑᵀ, each
    over the root of its eigenvalue, and for unit rows those values add up to the rows' count.
    """
    embedding = {name: array.astype(float) for name, array in statistics["embedding"].items()}
    whitening = statistics["pnml"]["whitening"].astype(float)
    values = 1 / np.square(whitening).sum(axis=1)
    axes = whitening * np.sqrt(values)[:, None]
    mean = axes @ embedding["centre"]
    variances, turned = np.linalg.eigh(np.diag(values / values.sum()) - np.outer(mean, mean))
    moments = embedding["centre"], np.maximum(variances, 0), turned.T @ axes
    examples = np.vstack([statistics["examples"]["directions"], features]) if had else features
    known = _known(examples, moments, embedding)
    return {"examples": _stored({"directions": unit_rows(examples)}), "known": _stored(known)}


def _known(examples: Array, moments: tuple[Array, Array, Array], embedding: Tensors) -> Tensors:
    """Fit `known` from outliers' features, and the unit training rows' centre, variances, axes."""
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
