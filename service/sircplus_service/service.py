"""The parts of one worker process."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from sircplus.backends.base import Backend
from sircplus.process import private_memory
from sircplus_service import memory
from sircplus_service.http.bodies import Bodies
from sircplus_service.inference.health import Health
from sircplus_service.inference.predictor import Predictor
from sircplus_service.inference.served_bundle import ServedBundle
from sircplus_service.memory import Budget, Ledger
from sircplus_service.observability.metrics import Metrics
from sircplus_service.review.queue import ReviewQueue
from sircplus_service.settings import MEGABYTE, Settings

logger = logging.getLogger(__name__)


class Service:
    def __init__(
        self, settings: Settings, backend: Backend, ledger: Ledger | None = None, worker: int = 0
    ) -> None:
        self.settings = settings
        self.metrics = Metrics()
        before = private_memory()
        self.bundle = ServedBundle(settings, backend, self.metrics)
        memory.release_freed_memory()
        used = private_memory()
        image = sum(math.prod(view.shape) for view in self.bundle.classifier.manifest.views)
        self.shares = shares = memory.share_out(settings, used, used - before, image)
        ledger = ledger or Ledger()  # a limit that the user has set is one worker's own
        decodes = Budget(shares.decodes, None if settings.max_decode_mb else ledger.decodes, worker)
        uploads = Budget(shares.uploads, None if settings.max_upload_mb else ledger.uploads, worker)
        limits = {"max_decode_mb": decodes.capacity, "max_upload_mb": uploads.capacity}
        logger.info("Memory limits", extra={name: n // MEGABYTE for name, n in limits.items()})
        self.review = None
        if folder := settings.review_folder:
            backlog = shares.review_backlog
            self.review = ReviewQueue(folder, settings, backlog, self.bundle, self.metrics)
        self.bodies = Bodies(settings.max_body_mb, uploads)
        self.predictor = Predictor(settings, self.bundle, decodes, self.metrics)
        self.health = Health(settings, self.predictor, self.bundle, self.metrics)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Watch the bundle, engine, uploads and labels, and stop the threads afterwards."""
        watched = (self.bundle, self.health, self.bodies)
        tasks = [asyncio.create_task(part.watch()) for part in watched]
        if self.review:
            self.review.start()
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self.predictor.close()
            if self.review:
                self.review.close()


def service_of(request: Request) -> Service:
    """The service behind the application that took this request."""
    service: Service = request.app.state.service
    return service
