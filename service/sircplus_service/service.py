"""The parts of one worker process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from sircplus.backends.base import Backend
from sircplus_service.http.bodies import Bodies
from sircplus_service.inference.health import Health
from sircplus_service.inference.predictor import Predictor
from sircplus_service.inference.served_bundle import ServedBundle
from sircplus_service.observability.metrics import Metrics
from sircplus_service.observability.review import ReviewFolder
from sircplus_service.settings import Settings


class Service:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.bundle = ServedBundle(settings, backend, self.metrics)
        folder = settings.review_folder
        self.review = ReviewFolder(folder, settings, self.metrics) if folder else None
        self.bodies = Bodies(settings)
        self.predictor = Predictor(settings, self.bundle, self.metrics)
        self.health = Health(settings, self.predictor, self.bundle, self.metrics)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Watches the bundle and the engine meanwhile, and stops the threads afterwards."""
        tasks = [asyncio.create_task(part.watch()) for part in (self.bundle, self.health)]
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
