"""Whether this worker can answer at all. Overload does not count against it."""

import asyncio

from sircplus_service.errors import EngineDownError
from sircplus_service.inference.predictor import Predictor
from sircplus_service.inference.served_bundle import ServedBundle
from sircplus_service.observability.metrics import Metrics
from sircplus_service.settings import Settings

_FAILURES_TO_BE_DOWN = 3
_STUCK_BATCH_SECONDS, _STUCK_DECODE_SECONDS = 120, 30
_RECHECK_SECONDS = 2


class Health:
    def __init__(
        self, settings: Settings, predictor: Predictor, bundle: ServedBundle, metrics: Metrics
    ) -> None:
        self._batch_seconds = max(_STUCK_BATCH_SECONDS, settings.request_timeout)
        self._decode_seconds = max(_STUCK_DECODE_SECONDS, settings.request_timeout)
        self._batcher, self._decoders = predictor.batcher, predictor.decoders
        self._bundle = bundle
        self._metrics = metrics
        self.checks_passed = 0  # it stands still while the event loop does, too

    def check(self) -> None:
        """Raise while the engine keeps failing, or it or the decoders are stuck."""
        if problem := self._problem():
            raise EngineDownError(problem)

    async def watch(self) -> None:
        """Update the gauges, and retry a failing engine on the probes, as it gets no traffic."""
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            if self._batcher.failures_in_a_row:
                await asyncio.to_thread(
                    self._batcher.attempt, self._bundle.classifier.replay_probes
                )
            is_down = self._problem() is not None
            self.checks_passed += not is_down
            self._metrics.engine_down.set(is_down)
            self._metrics.decoders_stuck.set(self._decoders.stuck(self._decode_seconds))

    def _problem(self) -> str | None:
        failing = self._batcher.failures_in_a_row >= _FAILURES_TO_BE_DOWN
        if failing or self._batcher.is_stuck(self._batch_seconds):
            return "The engine cannot run. The service's log has the cause."
        if self._decoders.are_blocked(self._decode_seconds):
            return f"The decoders have been stuck for over {self._decode_seconds:g} seconds."
        return None
