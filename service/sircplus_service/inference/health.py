"""Whether this worker can answer at all. Overload does not count against it."""

import asyncio

from sircplus_service.errors import EngineDownError
from sircplus_service.inference.predictor import Predictor
from sircplus_service.inference.served_bundle import ServedBundle
from sircplus_service.observability.metrics import Metrics
from sircplus_service.settings import Settings

_FAILURES_TO_BE_DOWN = 3
_STUCK_SECONDS = 120
_RECHECK_SECONDS = 2


class Health:
    def __init__(
        self, settings: Settings, predictor: Predictor, bundle: ServedBundle, metrics: Metrics
    ) -> None:
        self._stuck_seconds = max(_STUCK_SECONDS, settings.request_timeout)
        self._batcher = predictor.batcher
        self._bundle = bundle
        self._metrics = metrics

    def check(self) -> None:
        """Raise while the engine keeps failing or is stuck."""
        if self._is_down():
            raise EngineDownError("The engine cannot run. The service's log has the cause.")

    async def watch(self) -> None:
        """Tries a failing engine on the probes: traffic stops coming once readiness is red."""
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            if self._batcher.failures_in_a_row:
                await asyncio.to_thread(
                    self._batcher.attempt, self._bundle.classifier.replay_probes
                )
            self._metrics.engine_down.set(self._is_down())

    def _is_down(self) -> bool:
        failing = self._batcher.failures_in_a_row >= _FAILURES_TO_BE_DOWN
        return failing or self._batcher.is_stuck(self._stuck_seconds)
