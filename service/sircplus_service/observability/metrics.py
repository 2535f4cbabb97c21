"""Prometheus metrics. Only counters, histograms and plain gauges, so that workers add up."""

import os
from collections import Counter as Tally
from functools import partial
from typing import get_args

import numpy as np
import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, multiprocess

from sircplus.classifier import SelectiveClassifier
from sircplus.prediction import Prediction, Reason
from sircplus_service.errors import error_codes

MULTIPROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
MAX_CLASS_LABELS = 30
OTHER_CLASSES = "(other)"
STEPS = ("read", "decode", "queue", "second_opinion", "inference", "scoring", "total")

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_PERCENTILES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_CONFIDENCES = (-50, -20, -10, -5, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 2, 3, 5, 10, 20, 50)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)

prometheus_client.disable_created_metrics()


class Metrics:
    """The series of one worker. Their names and meanings are listed in docs/monitoring.md."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self._registry)
        counter = partial(Counter, namespace="sircplus", registry=self._registry)
        histogram = partial(Histogram, namespace="sircplus", registry=self._registry)
        gauge = partial(Gauge, namespace="sircplus", registry=self._registry)
        # How a gauge combines over workers. Each reads the same review folder.
        highest = partial(gauge, multiprocess_mode="livemax")
        summed = partial(gauge, multiprocess_mode="livesum")
        newest = partial(gauge, multiprocess_mode="livemostrecent")

        decisions = counter("decisions", "Answers given.", ["decision", "reason"])
        self._stages = counter("stage_answers", "Answers, by the cascade's stage.", ["stage"])
        self._classes = counter("predictions", "Answers, by predicted class.", ["label"])
        self.errors = counter("errors", "Failed requests and batch items.", ["code"])
        self.requests = counter("requests", "Prediction requests.", ["route", "status"])
        self._expected_rejections = counter(
            "expected_rejections",
            "Each answer adds the ends of its bundle's expected band, so bands add up like counts.",
            ["kind", "bound"],
        )
        self.reloads = counter("reloads", "Attempts to load a new bundle.", ["result"])
        self.review = counter("review_images", "Images sampled for review.", ["result"])
        self.feedback = counter("feedback", "Labels that callers sent.", ["result"])
        self._expected_errors = counter(
            "expected_errors", "Each accepted answer adds 1 - chance_right."
        )

        self._confidence = histogram(
            "confidence", "Confidence of each answer.", buckets=_CONFIDENCES
        )
        self._percentiles = histogram(
            "score_percentile",
            "Each score's percentile among the validation images; uniform without drift.",
            ["score"],
            buckets=_PERCENTILES,
        )
        self.batch_size = histogram("batch_size", "Images in each inference.", buckets=_BATCH_SIZES)
        seconds = histogram("stage_seconds", "Time in each stage.", ["stage"], buckets=_SECONDS)

        self.queue = summed("queue_images", "Images admitted and not yet answered.")
        self.queue_capacity = summed(
            "queue_capacity", "The limit on those, for singles and for batches."
        )
        self.reload_failed = highest("reload_failed", "1 while the last reload has failed.")
        self.engine_down = highest("engine_down", "1 while the engine cannot run.")
        self.decoders_stuck = summed(
            "decoders_stuck", "Threads that have spent too long on one image."
        )
        self._gpu_missing = highest("gpu_missing", "1 if there is a GPU that cannot be used.")
        self._threshold = highest("threshold", "The confidence from which images are accepted.")
        self._expected = {
            (rate, bound): highest(
                f"expected_{rate}{'' if bound == 'value' else '_' + bound}",
                f"The {rate.replace('_', ' ')} on the validation images"
                + ("." if bound == "value" else f": the {bound} end of its 95% interval."),
            )
            for rate in ("rejection_rate", "unfamiliar_rate")
            for bound in ("value", "low", "high")
        }
        self._expected_classes = highest(
            "expected_class_share", "Each class's share of the validation predictions.", ["label"]
        )
        self._info = highest(
            "bundle_info",
            "1 for what is served now.",
            ["bundle_id", "model", "device", "precision"],
        )
        self.accepted_error = newest(
            "accepted_error", "What the labels say of the served bundle.", ["figure"]
        )
        self.labels_waiting = newest(
            "labels_waiting", "Stored images not yet reviewed.", ["decision"]
        )
        self._validation_images = highest(
            "validation_images", "How many images the expected shares come from."
        )
        self._served: list[Gauge] = []
        # Finding a series by its labels takes longer than counting in it, so it is done once.
        self._by_reason = {
            reason: decisions.labels("reject", reason) for reason in get_args(Reason)
        }
        self._by_reason[None] = decisions.labels("accept", "none")
        self._by_step = {step: seconds.labels(step) for step in STEPS}
        self._by_class: dict[str, Counter] = {}
        self._by_stage: dict[int, Counter] = {}
        self._by_score: dict[str, Histogram] = {}
        self._band: list[tuple[Counter, float]] = []
        self._start_at_zero()

    def render(self) -> bytes:
        if MULTIPROCESS_VARIABLE not in os.environ:
            return prometheus_client.generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        return prometheus_client.generate_latest(registry)

    def serving(self, classifier: SelectiveClassifier) -> None:
        """Set the gauges that describe a bundle, before its first answer."""
        manifest, backend, point = classifier.manifest, classifier.backend, classifier.point
        # Several workers cannot remove a series, so one that is out of date is set to zero.
        for series in self._served:
            series.set(0)
        model = manifest.stages[-1].model
        self._served = [self._info.labels(manifest.id, model, backend.name, classifier.precision)]
        self._served[0].set(1)
        shares = _class_shares(classifier)
        for label, share in shares.items():
            self._served.append(self._expected_classes.labels(label))
            self._served[-1].set(share)
        self._by_class = {label: self._classes.labels(label) for label in shares}
        self._validation_images.set(len(classifier.percentiles.decisions.predicted))
        self._threshold.set(point.threshold)
        self._gpu_missing.set(backend.gpu_problem is not None)
        for (rate, bound), gauge in self._expected.items():
            gauge.set(getattr(getattr(point.expected, rate), bound))
        rates = {"all": point.expected.rejection_rate, "unfamiliar": point.expected.unfamiliar_rate}
        # The band leaves room for the unknown images that the target expects to be rejected too.
        unknown = manifest.target.unknown_share or 0
        self._band = [
            (self._expected_rejections.labels(kind, bound), end)
            for kind, rate in rates.items()
            for bound, end in (("low", rate.low), ("high", rate.high + unknown * (1 - rate.high)))
        ]
        for stage, rankings in enumerate(classifier.percentiles.scores):
            self._by_stage[stage] = self._stages.labels(stage)
            for name in ("confidence", *rankings):
                self._by_score[name] = self._percentiles.labels(name)

    def answered(self, answer: Prediction) -> None:
        self._by_reason[answer.reason].inc()
        for counter, share in self._band:
            counter.inc(share)
        if answer.reason is None and answer.chance_right is not None:
            self._expected_errors.inc(1 - answer.chance_right)
        self._by_stage[answer.stage].inc()
        self._by_class.get(answer.prediction.label, self._by_class[OTHER_CLASSES]).inc()
        self._confidence.observe(answer.confidence)
        for name, percentile in answer.percentiles.items():
            self._by_score[name].observe(percentile)

    def time(self, step: str, seconds: float) -> None:
        self._by_step[step].observe(seconds)

    def _start_at_zero(self) -> None:
        """Create each series at 0, since Prometheus misses the increase with which one appears."""
        for code in error_codes():
            self.errors.labels(code)
        for result in ("success", "failure"):
            self.reloads.labels(result)
        for result in ("stored", "full", "behind", "failed"):
            self.review.labels(result)
        for result in ("with_image", "without_image", "only_counted"):
            self.feedback.labels(result)


def _class_shares(classifier: SelectiveClassifier) -> dict[str, float]:
    """The commonest classes' shares of the validation predictions, and the rest as one."""
    classes, predicted = classifier.manifest.classes, classifier.percentiles.decisions.predicted
    tally = Tally(dict.fromkeys(classes, 0))
    tally.update(np.array(classes, dtype=object)[predicted])
    shares = {label: count / len(predicted) for label, count in tally.most_common(MAX_CLASS_LABELS)}
    return shares | {OTHER_CLASSES: max(0.0, 1 - sum(shares.values()))}
