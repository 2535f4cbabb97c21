"""What the rest of sircplus may ask of a device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from sircplus.arrays import Array, Statistics
from sircplus.errors import InferenceError
from sircplus.parallel import threaded_map

PIXELS, LOGITS, FEATURES = "pixels", "logits", "features"
# A bank with `axes` is searched in two steps: this many candidates along those few directions,
# then the candidates in full.
SHORTLIST = 64

Precision = Literal["fp32", "fp16", "int8"]
Item = TypeVar("Item")
Result = TypeVar("Result")


class Outputs(NamedTuple):
    logits: Array
    features: Array

    def rows(self, selection: Array | slice) -> "Outputs":
        return Outputs(self.logits[selection], self.features[selection])

    @property
    def predicted(self) -> Array:
        """The network's own class for each image."""
        predicted: Array = self.logits.argmax(axis=1)
        return predicted

    @property
    def finite(self) -> Array:
        """For each image, whether all of its outputs are finite."""
        finite: Array = np.all([np.isfinite(array).all(axis=1) for array in self], axis=0)
        return finite


class Engine(ABC):
    """A loaded network: uint8 pixels in, logits and features out. Safe to share among threads."""

    def run(self, pixels: Array) -> Outputs:
        try:
            return Outputs(*self._run(pixels))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InferenceError(f"The network failed: {error}") from error

    @abstractmethod
    def _run(self, pixels: Array) -> list[Array]: ...


class InSlices(Engine):
    """Gives the inner engine at most so many pixels at a time, or else one image."""

    def __init__(self, inner: Engine, most_pixels: int) -> None:
        self._inner, self._most_pixels = inner, most_pixels

    def _run(self, pixels: Array) -> list[Array]:
        count, height, width, _ = pixels.shape
        size = max(1, self._most_pixels // (height * width))
        if count <= size:
            return self._inner._run(pixels)
        parts = map(self._inner._run, np.array_split(pixels, math.ceil(count / size)))
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def without_batch_effects(engine: Engine, graph: bytes) -> Engine:
    """Dynamic quantization takes its ranges from a whole batch, so such a graph gets no batches."""
    return InSlices(engine, 0) if b"DynamicQuantizeLinear" in graph else engine


class Algebra(Protocol):
    """The heavy linear algebra of scoring."""

    def kth_similarity(self, directions: Array, k: int) -> Array:
        """The inner product of each unit row with its k-th nearest bank row."""

    def residual_norm(self, offsets: Array) -> Array:
        """The length of each row's part outside the principal subspace."""


class Demand(NamedTuple):
    """What a server's queue looks like when one of its lanes is free."""

    waiting: int  # decoded images; while single ones come, a batch counts as one
    admitted: int  # those, and the ones being decoded or run
    busy_lanes: int
    seconds_per_image: float  # in the last batch


class Turn(NamedTuple):
    """What that lane does."""

    images: int  # it takes at most so many
    exclusive: bool = False  # the other lanes wait until it is done
    enough: int = 1  # it first waits for so many,
    patience: float = 0  # but for no more seconds than these


@dataclass(frozen=True)
class Backend(ABC):
    """One device, and the way of working that suits it.

    `threads` is how many cores this process may keep busy. `gpu_problem` says why a GPU was
    passed over for this back end.
    """

    threads: int = 1
    index: int = 0
    gpu_problem: str | None = None

    name: ClassVar[str]
    precisions: ClassVar[tuple[Precision, ...]]  # those worth serving, the fastest first
    batch_size: ClassVar[int]  # the most images worth running at once

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many such devices this process can see, whether or not they work."""

    @classmethod
    def workers(cls, index: int | None) -> int:
        """How many serving processes it takes to keep one device busy, or else all of them."""
        return 1

    @classmethod
    def open(cls, threads: int, index: int) -> Self:
        """Raise `DeviceError` with the cause unless the device runs."""
        return cls(threads, index)

    @abstractmethod
    def engine(self, graph: bytes) -> Engine:
        """The same graph always gets the same arithmetic, so it is served as it was calibrated."""

    @abstractmethod
    def algebra(self, statistics: Statistics) -> Algebra: ...

    @property
    @abstractmethod
    def lanes(self) -> int:
        """How many batches a server runs at once."""

    def turn(self, demand: Demand) -> Turn:
        return Turn(self.batch_size)

    def side_by_side(self) -> AbstractContextManager[object]:
        """Within it, this thread's runs leave room for other threads' runs."""
        return nullcontext()

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in order, from all of `threads` side by side, in bounded memory."""

        def beside_others(item: Item) -> Result:
            with self.side_by_side():
                return function(item)

        return threaded_map(beside_others, items, self.threads)
