"""The bundle being served, and its replacement while requests are in flight."""

import asyncio
import logging
from contextlib import suppress

from sircplus.backends.base import Backend
from sircplus.bundle.manifest import MANIFEST_FILE
from sircplus.bundle.reading import Bundle
from sircplus.classifier import SelectiveClassifier
from sircplus.errors import SircplusError
from sircplus_service.memory import release_freed_memory
from sircplus_service.observability.metrics import Metrics
from sircplus_service.settings import Settings

logger = logging.getLogger(__name__)


class ServedBundle:
    """Holds the `classifier`. A reload swaps it whole, so model and threshold always match."""

    def __init__(self, settings: Settings, backend: Backend, metrics: Metrics) -> None:
        self._settings = settings
        self._backend = backend
        self._metrics = metrics
        self._requested = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._seen = self._fingerprint()
        self._serve(self._load())

    def request_reload(self) -> None:
        """Ask `watch` to reload. A signal handler may call it, also before `watch` starts."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._requested.set)
        else:
            self._requested.set()

    async def watch(self) -> None:
        """Reload on request, and when the bundle's path comes to hold something else."""
        self._loop = asyncio.get_running_loop()
        previous = self._seen
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._requested.wait(), self._settings.reload_interval or None
                )
            current = await asyncio.to_thread(self._fingerprint)
            # A folder that is still being copied changes from one look to the next.
            settled, previous = current == previous, current
            if self._requested.is_set() or (settled and current != self._seen):
                self._requested.clear()
                self._seen = current
                await self._reload()

    async def _reload(self) -> None:
        try:
            classifier = await asyncio.to_thread(self._load)
        except Exception as error:
            logger.error(
                "The new bundle was refused, and the old one is still served: %s",
                error,
                exc_info=not isinstance(error, SircplusError),
                extra={"bundle_id": self.classifier.manifest.id},
            )
            self._metrics.reload_failed.set(1)
            self._metrics.reloads.labels("failure").inc()
        else:
            self._serve(classifier)
            self._metrics.reload_failed.set(0)
            self._metrics.reloads.labels("success").inc()
        await asyncio.to_thread(release_freed_memory)

    def _load(self) -> SelectiveClassifier:
        bundle = Bundle.open(self._settings.bundle)
        return SelectiveClassifier.from_bundle(bundle, self._backend, self._settings.precision)

    def _serve(self, classifier: SelectiveClassifier) -> None:
        self.classifier = classifier
        self._metrics.serving(classifier)
        logger.info(
            "Loaded the bundle",
            extra={
                "bundle_id": classifier.manifest.id,
                "device": self._backend.name,
                "index": self._backend.index,
                "precision": classifier.precision,
                "threads": self._backend.threads,
            },
        )

    def _fingerprint(self) -> object:
        folder = self._settings.bundle
        try:
            statuses = [path.stat() for path in (folder / MANIFEST_FILE, *sorted(folder.iterdir()))]
        except OSError:
            return None
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]
