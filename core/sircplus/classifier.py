"""The path from an image to a decision."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Literal, Self

import numpy as np

from sircplus.answers import Answerer
from sircplus.arrays import Array
from sircplus.backends.base import Backend, Precision
from sircplus.backends.choice import DeviceChoice, open_backend
from sircplus.bundle.manifest import Provenance
from sircplus.bundle.reading import Bundle
from sircplus.errors import BundleError, ImageError, InferenceError, SircplusError
from sircplus.images.decoding import MAX_PIXELS, ImageSource, Reserve, decode_views
from sircplus.images.files import each_image
from sircplus.parallel import batched
from sircplus.prediction import Prediction
from sircplus.stage import LoadedOpinion, LoadedStage

logger = logging.getLogger(__name__)

PrecisionChoice = Literal["auto", "fp32", "fp16", "int8"]
Outcome = Prediction | SircplusError
Timer = Callable[[str, float], None]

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
        variants = self.manifest.variants(self.point)
        files = variants[-1].opinion
        self.opinion = LoadedOpinion(bundle, files, backend) if files else None
        self.stages = [LoadedStage(bundle, variant, backend, self.opinion) for variant in variants]
        self.rows = bundle.rows()
        self._answerer = Answerer(self.manifest, self.point, self.stages, self.rows)
        self.percentiles = self._answerer.percentiles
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
            f"{' '.join(failures)} Calibrate on this kind of hardware, with the versions of "
            "Pillow and ONNX Runtime that serve."
        )

    def predict(self, image: ImageSource) -> Prediction:
        """The answer for a path, a file's bytes, a Pillow image, an array or a tensor."""
        (outcome,) = self.predict_batch([image])
        if isinstance(outcome, SircplusError):
            raise outcome
        return outcome

    def predict_many(self, images: Iterable[ImageSource] | ImageSource) -> Iterator[Outcome]:
        """An answer or an error for each image, in order, on all cores and in bounded memory.

        A folder stands for the images below it, in the order of `walk_images`.
        """
        images = each_image(images, self.manifest.preprocessing.channels)
        batches = batched(images, self.backend.batch_size)
        for outcomes in self.backend.map(self.predict_batch, batches):
            yield from outcomes

    def predict_batch(self, images: Sequence[ImageSource]) -> list[Outcome]:
        """An answer or an error for each image, in one batch on the calling thread."""
        outcomes: dict[int, Outcome] = {}
        views: dict[int, list[Array]] = {}
        for index, image in enumerate(images):
            try:
                views[index] = self.decode(image)
            except ImageError as error:
                outcomes[index] = error
        if views:
            answers = self.classify(list(views.values()))
            outcomes.update(zip(views, answers, strict=True))
        return [outcomes[index] for index in range(len(images))]

    def decode(
        self, image: ImageSource, *, max_pixels: int = MAX_PIXELS, reserve: Reserve = nullcontext
    ) -> list[Array]:
        """What `classify` needs of one image: the pixels of each of the manifest's `views`."""
        return decode_views(image, self.manifest.views, max_pixels=max_pixels, reserve=reserve)

    def classify(
        self, images: Sequence[Sequence[Array]], *, timer: Timer = lambda step, seconds: None
    ) -> list[Outcome]:
        """Answers for decoded images. Each stage sees only what the one before has passed on."""
        outcomes: dict[int, Outcome] = {}
        pixels, *second_view = map(np.stack, zip(*images, strict=True))
        embeddings = None
        if self.opinion:
            started = time.perf_counter()
            embeddings = self.opinion.embed(*second_view)
            timer("second_opinion", time.perf_counter() - started)
        waiting = np.arange(len(pixels))
        for index, stage in enumerate(self.stages):
            last = index == len(self.stages) - 1
            if not len(waiting) or (not last and self.point.exit_confidence is None):
                continue
            started = time.perf_counter()
            outputs = stage.engine.run(pixels[waiting])
            inferred = time.perf_counter()
            columns = stage.score(outputs, None if embeddings is None else embeddings[waiting])
            answered = np.ones(len(waiting), bool)
            if not last:
                answered = self._answerer.rule.exits_early(columns)
            if answered.any():
                theirs = {name: column[answered] for name, column in columns.items()}
                answers = self._answerer.answers(index, theirs)
                outcomes.update(zip(waiting[answered].tolist(), answers, strict=True))
            waiting = waiting[~answered]
            timer("inference", inferred - started)
            timer("scoring", time.perf_counter() - inferred)
        return [outcomes[index] for index in range(len(pixels))]

    def replay_probes(self) -> None:
        """Raise unless this machine reproduces the confidences that the threshold was fitted on."""
        thresholds = (self.point.exit_confidence, self.point.threshold)[-len(self.stages) :]
        embeddings = None
        if self.opinion:
            embeddings = np.vstack([self.opinion.embed(p[None]) for p in self._probes[1]])
        for stage, threshold in zip(self.stages, thresholds, strict=True):
            correct = self.rows.correct(stage.stored.validation["predicted"])
            shift = stage.recall_shift(self._probes[0], embeddings, correct, threshold)
            if shift >= MAX_RECALL_SHIFT:
                raise BundleError(
                    f"The outputs on the probes differ enough to move recall by {100 * shift:.1f} "
                    "points."
                )


def _check_safe(provenance: Provenance, precision: Precision, backend: Backend) -> None:
    """A CPU computes an fp16 graph in fp32, so calibrating there does not show an overflow."""
    untried = provenance.device == "cpu" and not provenance.half_range_checked
    if untried and precision == "fp16" and precision in backend.precisions:
        raise BundleError("It was never checked for overflow, so calibrate again.")
