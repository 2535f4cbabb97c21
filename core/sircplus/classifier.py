"""The path from an image to a decision."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, Self

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Backend, Precision
from sircplus.backends.choice import DeviceChoice, open_backend
from sircplus.bundle.manifest import Provenance
from sircplus.bundle.reading import Bundle
from sircplus.decision import Rule, reasons
from sircplus.errors import BundleError, ImageError, InferenceError, NonFiniteError, SircplusError
from sircplus.images.decoding import ImageSource, decode
from sircplus.parallel import batched
from sircplus.percentiles import Percentiles
from sircplus.prediction import ClassProbability, Prediction, Reason
from sircplus.stage import LoadedStage

logger = logging.getLogger(__name__)

PrecisionChoice = Literal["auto", "fp32", "fp16", "int8"]
Outcome = Prediction | SircplusError
Timer = Callable[[str, float], None]

TOP_K = 5
MAX_RECALL_SHIFT = 0.01


class SelectiveClassifier:
    """Classifies images, and rejects those that it should not answer. Safe to share among threads.

    classifier = SelectiveClassifier.load("bundle")
    answer = classifier.predict("photo.jpg")
    print(answer.prediction.label if answer.accepted else answer.reason)
    """

    def __init__(self, bundle: Bundle, precision: Precision, backend: Backend) -> None:
        _check_safe(bundle.manifest.provenance, precision, backend)
        self.bundle = bundle
        self.manifest = bundle.manifest
        self.precision = precision
        self.backend = backend
        self.point = self.manifest.operating_points[precision]
        self._rule = Rule.of(self.point)
        self.stages = [
            LoadedStage(bundle, variant, backend) for variant in self.manifest.variants(self.point)
        ]
        self.rows = bundle.rows()
        self.percentiles = Percentiles(self.stages, self.rows, self.point)
        self._probes = bundle.probes()
        self.replay_probes()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: DeviceChoice = "auto",
        precision: PrecisionChoice = "auto",
        threads: int | None = None,
    ) -> Self:
        """Open a bundle with the fastest variant that passes its probes on this machine."""
        return cls.from_bundle(Bundle.open(path), open_backend(device, threads), precision)

    @classmethod
    def from_bundle(
        cls, bundle: Bundle, backend: Backend, precision: PrecisionChoice = "auto"
    ) -> Self:
        """Like `load`, for a bundle and a back end that are already open."""
        available = bundle.manifest.operating_points
        wanted = backend.precisions if precision == "auto" else (precision,)
        if precision != "auto" and precision not in available:
            raise BundleError(
                f"The bundle has no {precision} variant, only {', '.join(available)}."
            )
        if wanted[0] not in available and bundle.manifest.provenance.device != backend.name:
            logger.warning(
                "The bundle was made for another kind of device. For %s's speed here, calibrate "
                "on this kind, or anywhere with --precision %s.",
                *[wanted[0]] * 2,
            )
        failures: list[str] = []
        for candidate in (name for name in wanted if name in available):
            try:
                classifier = cls(bundle, candidate, backend)
            except (BundleError, InferenceError) as error:
                failures.append(f"{candidate}: {error}")
                continue
            for failure in failures:
                logger.warning("Using %s, since a faster variant failed. %s", candidate, failure)
            return classifier
        raise BundleError(
            f"No variant of the bundle passes its probes on this {backend.name} device. "
            f"{' '.join(failures)} Calibrate on this kind of hardware."
        )

    def predict(self, image: ImageSource) -> Prediction:
        """The answer for a path, a file's bytes, a Pillow image or an RGB or grey array."""
        (outcome,) = self.predict_batch([image])
        if isinstance(outcome, SircplusError):
            raise outcome
        return outcome

    def predict_many(self, images: Iterable[ImageSource]) -> Iterator[Outcome]:
        """An answer or an error for each image, in order, on all cores and in bounded memory."""
        batches = batched(images, self.backend.batch_size)
        for outcomes in self.backend.map(self.predict_batch, batches):
            yield from outcomes

    def predict_batch(self, images: Sequence[ImageSource]) -> list[Outcome]:
        """An answer or an error for each image, in one batch on the calling thread."""
        outcomes: dict[int, Outcome] = {}
        pixels: dict[int, Array] = {}
        for index, image in enumerate(images):
            try:
                pixels[index] = decode(image, self.manifest.preprocessing)
            except ImageError as error:
                outcomes[index] = error
        if pixels:
            answers = self.classify(np.stack(list(pixels.values())))
            outcomes.update(zip(pixels, answers, strict=True))
        return [outcomes[index] for index in range(len(images))]

    def classify(
        self, pixels: Array, *, timer: Timer = lambda step, seconds: None
    ) -> list[Outcome]:
        """Answers for decoded images. Each stage sees only what the one before has passed on."""
        outcomes: dict[int, Outcome] = {}
        waiting = np.arange(len(pixels))
        for index, stage in enumerate(self.stages):
            last = index == len(self.stages) - 1
            if not len(waiting) or (not last and self.point.exit_confidence is None):
                continue
            started = time.perf_counter()
            outputs = stage.engine.run(pixels[waiting])
            inferred = time.perf_counter()
            columns = stage.score(outputs)
            answered = np.ones(len(waiting), bool)
            if not last:
                answered = self._rule.exits_early(columns)
            if answered.any():
                answers = self._answers(index, {name: c[answered] for name, c in columns.items()})
                outcomes.update(zip(waiting[answered].tolist(), answers, strict=True))
            waiting = waiting[~answered]
            timer("inference", inferred - started)
            timer("scoring", time.perf_counter() - inferred)
        return [outcomes[index] for index in range(len(pixels))]

    def replay_probes(self) -> None:
        """Raise unless this machine reproduces the confidences that the threshold was fitted on."""
        thresholds = (self.point.exit_confidence, self.point.threshold)[-len(self.stages) :]
        for stage, threshold in zip(self.stages, thresholds, strict=True):
            correct = self.rows.correct(stage.stored.validation["predicted"])
            shift = stage.recall_shift(self._probes, correct, threshold)
            if shift >= MAX_RECALL_SHIFT:
                raise BundleError(
                    f"The outputs on the probes differ enough to move recall by {100 * shift:.1f} "
                    "points."
                )

    def _answers(self, stage: int, columns: Tensors) -> list[Outcome]:
        columns = columns | {"predicted": columns["probabilities"].argmax(axis=1)}
        decisions = self._rule.decide_at(stage, columns, last=stage == len(self.stages) - 1)
        names = list(self.percentiles.scores[stage])
        scores = zip(*(columns[name].tolist() for name in names), strict=True)
        rows = zip(
            decisions.confidence.tolist(),
            decisions.threshold.tolist(),
            reasons(decisions, self.stages[stage].variant, columns).tolist(),
            (dict(zip(names, values, strict=True)) for values in scores),
            self._likeliest(columns["probabilities"]),
            strict=True,
        )
        return [self._answer(stage, *row) for row in rows]

    def _answer(
        self,
        stage: int,
        confidence: float,
        threshold: float,
        reason: Reason | Literal[""],
        scores: dict[str, float],
        top_k: list[ClassProbability],
    ) -> Outcome:
        if math.isnan(confidence):
            return NonFiniteError("The network's output for this image is NaN or infinite.")
        rankings = self.percentiles.scores[stage]
        percentiles = {name: rankings[name].share_below(value) for name, value in scores.items()}
        return Prediction(
            decision="reject" if reason else "accept",
            reason=reason or None,
            prediction=top_k[0],
            confidence=confidence,
            threshold=threshold,
            percentile=self.percentiles.correct_confidence.share_below(confidence),
            scores=scores,
            percentiles={"confidence": self.percentiles.confidence.share_below(confidence)}
            | percentiles,
            top_k=top_k,
            stage=stage,
            bundle_id=self.manifest.id,
        )

    def _likeliest(self, probabilities: Array) -> list[list[ClassProbability]]:
        """By repeated argmax, which is quicker than a sort and gives a tie to the first class."""
        left, rows, labels = (
            probabilities.copy(),
            np.arange(len(probabilities)),
            self.manifest.classes,
        )
        order = np.empty((len(rows), min(TOP_K, len(labels))), int)
        for column in order.T:
            left[rows, left.argmax(axis=1, out=column)] = -1
        values = probabilities[rows[:, None], order]
        return [
            [
                ClassProbability(label=labels[index], class_index=index, probability=probability)
                for index, probability in zip(*row, strict=True)
            ]
            for row in zip(order.tolist(), values.tolist(), strict=True)
        ]


def _check_safe(provenance: Provenance, precision: Precision, backend: Backend) -> None:
    """A CPU computes an fp16 graph in fp32, so calibrating there does not show an overflow."""
    untried = provenance.device == "cpu" and not provenance.half_range_checked
    if untried and precision == "fp16" and precision in backend.precisions:
        raise BundleError("It was never checked for overflow, so calibrate again.")
