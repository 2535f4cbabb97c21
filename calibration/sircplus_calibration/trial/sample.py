"""A few validation images, and the model's results on them under each setup."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import log_softmax, logit

from sircplus.arrays import Array
from sircplus.errors import ImageError
from sircplus.images.decoding import decode
from sircplus.images.preprocessing import Preprocessing
from sircplus.parallel import threaded_map
from sircplus_calibration.graph.network import normalized
from sircplus_calibration.sources.input_options import Setup
from sircplus_calibration.sources.source import ModelSource, Observation

BLOCK = 32
_MOST = 256
_BATCH = 8
_INVERSE_TEMPERATURES = 2.0 ** np.arange(-10, 3, 0.5)


@dataclass(frozen=True)
class Results:
    """For each image, whether the answer is right, and its log loss at the best temperature."""

    right: Array
    losses: Array


class Sample:
    """Up to 256 images, read and run on demand. At least half are left for the hold-out set."""

    def __init__(self, source: ModelSource, paths: Sequence[Path], labels: Array) -> None:
        chosen = np.random.default_rng(0).permutation(len(paths))[: min(_MOST, len(paths) // 2)]
        # The classes take turns, so that the first block has the rare ones too.
        turns = [(labels[chosen[:at]] == labels[image]).sum() for at, image in enumerate(chosen)]
        self.positions = chosen[np.argsort(turns, kind="stable")]
        self._source, self._paths, self._labels = source, paths, labels
        self._pixels: dict[tuple[Preprocessing, int], tuple[Array, Array]] = {}
        self._seen: dict[tuple[Setup, int], list[Observation] | None] = {}

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def looked_at(self) -> Array:
        """The positions of the images that have been read so far."""
        return self.positions[: BLOCK + max((start for _, start in self._pixels), default=-BLOCK)]

    def results(self, setup: Setup, count: int) -> Results | None:
        """Score a setup on the first `count` images. None if the model cannot run with it."""
        starts = range(0, min(count, len(self)), BLOCK)
        blocks = [self._observed(setup, start) for start in starts]
        batches = [batch.outputs for block in blocks for batch in block or ()]
        if None in blocks or not batches:
            return None
        logits = _as_logits(np.concatenate(batches).astype(np.float64))
        labels = np.concatenate([self._decoded(setup.preprocessing, at)[1] for at in starts])
        rows = np.arange(len(labels))
        # Confidence is calibrated later, so a setup must not lose by being over-confident.
        losses = (-log_softmax(t * logits, axis=1)[rows, labels] for t in _INVERSE_TEMPERATURES)
        return Results(logits.argmax(axis=1) == labels, min(losses, key=np.mean))

    def mismatch(self, setup: Setup) -> float:
        """How far the late activations lie from training's. Infinite without batch norms."""
        batches = self._observed(setup, 0)
        if not batches or batches[0].moments is None:
            return np.inf
        weights = [len(batch.outputs) for batch in batches]
        mean, square = np.average([np.asarray(b.moments) for b in batches], 0, weights)
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        alive = deviation > 0.01
        distances = np.minimum(mean**2 + (deviation - 1) ** 2, 1)[alive]
        return float(distances.mean()) if alive.any() else np.inf

    def differs(self, one: Setup, other: Setup) -> bool:
        """Whether they give other pixels. Of square images, a squash and a full crop do not."""
        first, second = (self._decoded(each.preprocessing, 0)[0] for each in (one, other))
        return not np.array_equal(first, second)

    def levels(self, preprocessing: Preprocessing) -> tuple[list[float], list[float]]:
        """The images' own mean and deviation, which many scripts normalize by."""
        values = self._decoded(preprocessing, 0)[0].reshape(-1, preprocessing.channels)[::7] / 255
        return values.mean(axis=0).round(3).tolist(), values.std(axis=0).round(3).tolist()

    def _observed(self, setup: Setup, start: int) -> list[Observation] | None:
        if (setup, start) not in self._seen:
            pixels, _ = self._decoded(setup.preprocessing, start)
            source = self._source.switched(*setup.switches)
            batches = (pixels[at : at + _BATCH] for at in range(0, len(pixels), _BATCH))
            try:
                seen = [source.observe(normalized(b, setup.preprocessing)) for b in batches]
                finite = all(np.isfinite(batch.outputs).all() for batch in seen)
                self._seen[setup, start] = seen if finite else None
            except Exception:  # a model may refuse a size in any way it likes
                self._seen[setup, start] = None
        return self._seen[setup, start]

    def _decoded(self, preprocessing: Preprocessing, start: int) -> tuple[Array, Array]:
        """The pixels and labels of a block's readable images."""
        if preprocessing.fit != "pad":  # otherwise the pixels do not depend on these
            ones = (1.0,) * preprocessing.channels
            same = {"mean": ones, "std": ones, "bgr": False}
            preprocessing = preprocessing.model_copy(update=same)
        if (preprocessing, start) not in self._pixels:
            positions = self.positions[start : start + BLOCK]
            paths, read = [self._paths[at] for at in positions], partial(_read, preprocessing)
            images = list(threaded_map(read, paths, min(_BATCH, os.cpu_count() or 1)))
            self._pixels[preprocessing, start] = (
                np.array([image for image in images if image is not None], np.uint8),
                self._labels[positions[[image is not None for image in images]]],
            )
        return self._pixels[preprocessing, start]


def _read(preprocessing: Preprocessing, path: Path) -> Array | None:
    try:
        return decode(path, preprocessing)
    except ImageError:
        return None  # listed later, with the other unreadable images


def _as_logits(outputs: Array) -> Array:
    """Undo a final softmax or sigmoid, and turn a single output into two classes."""
    outputs = outputs.reshape(len(outputs), -1)
    if outputs.min() >= 0 and outputs.max() <= 1:
        sums_to_one = outputs.shape[1] > 1 and np.allclose(outputs.sum(axis=1), 1, atol=0.01)
        outputs = np.log(outputs + 1e-30) if sums_to_one else logit(outputs.clip(1e-12, 1 - 1e-12))
    return np.hstack([-outputs, outputs]) / 2 if outputs.shape[1] == 1 else outputs
