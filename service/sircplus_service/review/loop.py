"""The parts that a review folder adds to a worker."""

from pathlib import Path

from sircplus_service.inference.served_bundle import ServedBundle
from sircplus_service.observability.metrics import Metrics
from sircplus_service.review.desk import Desk
from sircplus_service.review.labels import Labels
from sircplus_service.review.sampling import Sampler
from sircplus_service.settings import Settings


class ReviewLoop:
    """Images go in through `sampler`, labels through `labels`, and `desk` reads both."""

    def __init__(
        self, folder: Path, settings: Settings, backlog: int, bundle: ServedBundle, metrics: Metrics
    ) -> None:
        self.sampler = Sampler(folder, settings, backlog, metrics)
        bundle.on_serving(self.sampler.serving)
        self.labels = Labels(folder, settings.review_max_mb)
        self.desk = Desk(folder, self.labels, bundle, metrics)
