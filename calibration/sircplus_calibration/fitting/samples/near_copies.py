"""Groups of near-identical images: video frames, bursts, and noisy or augmented copies.

No fixed distance would do: two different trousers at 28 px are closer than two frames of a video.
So images are near-identical when they are much closer to each other than to the next few images.
Only pixels count. A fine-tuned network's features barely differ within a class, yet move far under
a little noise.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import faiss
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from sircplus.arrays import Array, unit_rows

_NEIGHBOURS = 48
# A group with more members than that shows in a sample of every 4th, 16th, … image.
_THINNING = 4
_FEWEST_IN_A_SAMPLE = 3
_SMALLEST_POOL = 8
_RIDGE = 1.0
# Sketches are float16: smaller squared distances are rounding.
_ROUNDING = 1e-4
_ROWS_PER_SEARCH = 65_536
# At these squared distances, neighbours are alike and are all but unrelated.
_ALIKE_AND_UNRELATED = (0.7, 1.2)


@dataclass(frozen=True)
class _Gap:
    """A neighbour's squared distance is under a share of that of the one `beyond` places later.

    The second share is for unrelated neighbours, such as photographs have: chance brings none of
    those close. In a sample, neighbours lie further apart, and a gap has to be wider.
    """

    beyond: int
    shares: tuple[float, float]
    shares_in_a_sample: tuple[float, float]


# The more of a set has plain copies, the more likely a doubtful pair is a copy and not chance.
_CERTAIN = _Gap(4, (0.1, 0.25), (0.05, 0.15))
_PLAIN, _SOME_COPIES = _Gap(4, (0.2, 0.42), (0.1, 0.3)), 0.04
_LIKELY, _MANY_COPIES = _Gap(6, (0.42, 0.55), (0.17, 0.45)), 0.1


@dataclass(frozen=True)
class Groups:
    """For each image, its group's number, and whether one of the other images is in that group.

    `certain_numbers` are those of the smaller groups that no doubtful link holds together.
    `twins` has the place of each image's nearest in both sets, or its own if that is not alike.
    """

    numbers: Array
    shared: Array
    certain_numbers: Array
    twins: Array

    @classmethod
    def apart(cls, count: int) -> Self:
        """Each image on its own."""
        return cls(np.arange(count), np.zeros(count, bool), np.arange(count), np.arange(count))

    @property
    def accompanied(self) -> Array:
        """Which images are not alone in their group."""
        accompanied: Array = self.shared | (np.bincount(self.numbers)[self.numbers] > 1)
        return accompanied


@dataclass(frozen=True)
class _Neighbours:
    """For each image, the squared distances to its nearest, in order, and their places."""

    distances: Array
    places: Array
    sampled: bool

    def before(self, gap: _Gap) -> Array:
        """For each image, the largest distance that a gap follows, or else 0."""
        first = _FEWEST_IN_A_SAMPLE - 1 if self.sampled else 0
        near, far = self.distances[:, first : -gap.beyond], self.distances[:, first + gap.beyond :]
        shares = gap.shares_in_a_sample if self.sampled else gap.shares
        found = near < far * np.interp(far, _ALIKE_AND_UNRELATED, shares)
        radii: Array = np.where(found, near, 0).max(axis=1, initial=0)
        return radii


def find_groups(sketches: Array, others: Array, threads: int = 1) -> Groups:
    """Both hold the sketches of distinct images in the order of their hashes, which is random."""
    count = len(sketches)
    if count + len(others) < _SMALLEST_POOL:
        return Groups.apart(count)
    with threadpool_limits(threads):
        searches = list(_search(np.concatenate([sketches, others]), count))
    certain, plain = _join(searches, _CERTAIN), _join(searches, _PLAIN)
    copies = plain.accompanied.mean()
    if copies < _SOME_COPIES:
        return certain
    found = plain if copies < _MANY_COPIES else _join(searches, _LIKELY)
    return replace(found, certain_numbers=certain.numbers)


def _search(pool: Array, count: int) -> Iterator[_Neighbours]:
    """The neighbours of the first `count` rows: among all, then in ever thinner samples."""
    whiten = _whitening(pool[:: 1 + len(pool) // _ROWS_PER_SEARCH])
    queries, step = whiten(pool[:count]), 1
    while len(sample := pool[::step]) >= _SMALLEST_POOL:
        heap = faiss.ResultHeap(count, min(_NEIGHBOURS, len(sample)))
        for start in range(0, len(sample), _ROWS_PER_SEARCH):
            rows = whiten(sample[start : start + _ROWS_PER_SEARCH])
            distances, places = faiss.knn(queries, rows, heap.k)
            heap.add_result(distances, step * (start + places))
        heap.D[np.arange(count)[:, None] == heap.I] = np.inf  # not its own neighbour
        order = heap.D.argsort()[:, :-1]
        nearest = np.maximum(np.take_along_axis(heap.D, order, 1), _ROUNDING)
        yield _Neighbours(nearest, np.take_along_axis(heap.I, order, 1), step > 1)
        step *= _THINNING


def _whitening(sketches: Array) -> Callable[[Array], Array]:
    """Removes what all images share, such as a fixed camera's view, and damps what many share."""
    centre = sketches.mean(axis=0, dtype=np.float64)
    variances, axes = np.linalg.eigh(np.cov(sketches, rowvar=False))
    scaled = axes / np.sqrt(variances + _RIDGE * variances.mean() + 1e-12)
    return lambda rows: unit_rows((rows - centre) @ scaled).astype(np.float32)


def _join(searches: Sequence[_Neighbours], gap: _Gap) -> Groups:
    """Two images are linked if each lies before the other's gap. Links chain, as frames do."""
    radii = np.max([search.before(gap) for search in searches], axis=0) * 1.001
    count = len(radii)
    distances = np.hstack([search.distances for search in searches])
    sources, ranks = np.nonzero(distances <= radii[:, None])
    targets = np.hstack([search.places for search in searches])[sources, ranks]
    inside = targets < count
    mutual = inside & (distances[sources, ranks] <= radii[np.where(inside, targets, 0)])
    links = coo_array((np.ones(mutual.sum()), (sources[mutual], targets[mutual])), (count, count))
    numbers = connected_components(links, directed=False)[1]
    twins = np.where(distances[:, 0] <= radii, searches[0].places[:, 0], np.arange(count))
    return Groups(numbers, np.isin(numbers, numbers[sources[~inside]]), numbers, twins)
